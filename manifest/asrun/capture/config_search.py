"""Finds a config by its opening, where the script puts its path together, as in `"configs/" + name`."""

import os
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

from asrun.instrument import file_events
from asrun.instrument.patch import package_of
from asrun.recorder.user_code import is_users_file

SUFFIXES = (".yaml", ".yml", ".toml", ".json")
"""Not `.py`: an import opens the source only while it has no cached bytecode."""
Pointer = tuple[str | None, str]
"""A flag, if any, and the word that it was given."""
_expected: dict[Pointer, Callable[[str], None]] = {}


def expect(pointer: Pointer, on_found: Callable[[str], None]) -> None:
    """`on_found` gets the first file to be read whose path ends with the word, or with it and a suffix."""
    _expected.setdefault(pointer, on_found)
    _listen()


@cache
def _listen() -> None:
    file_events.listen(_follow, "read")


def _follow(_event: file_events.Event, args: tuple[Any, ...], frame: FrameType | None) -> None:
    if not _expected or not frame or package_of(frame).startswith("asrun"):
        return
    path = os.path.abspath(os.fsdecode(args[0]))
    stem, suffix = os.path.splitext(path)
    if suffix.lower() in SUFFIXES and os.path.isfile(path) and is_users_file(path):
        for pointer in list(_expected):
            if path.endswith(end := os.sep + os.path.normpath(pointer[1])) or stem.endswith(end):
                _expected.pop(pointer)(path)
