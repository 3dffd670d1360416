"""Notes which environment variables the processes of a trial read."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from asrun.ablate.messages import VARIABLES
from asrun.recorder.user_code import OWN_PACKAGES, is_users_file

_PASSING_ON = ("os", "collections.abc", "_collections_abc", "posixpath", __name__)
_SETTINGS_LIBRARIES = ("pydantic", "pydantic_settings", "dynaconf", "environs")
"""These go through the whole environment to fill in the user's own settings."""


def watch(folder: str) -> None:
    """Append a line to the trial's file for each first use: who used the variable, and its name."""
    kind: Any = type(os.environ)
    get, assign, iterate = kind.__getitem__, kind.__setitem__, kind.__iter__
    path, noted = Path(folder, VARIABLES), set[str]()
    copying: list[tuple[int, Any]] = [(0, None)]
    """The library's frame that last went through all variables, as one does to start another program."""

    def note(who: str, name: object) -> None:
        if isinstance(name, str) and (line := f"{who} {name}\n") not in noted:
            noted.add(line)
            with suppress(OSError, ValueError), open(path, "a") as file:
                file.write(line)

    def reading(environment: Any, name: Any) -> Any:
        frame = _asker()
        if copying[0] != (id(frame), frame.f_code) and _package(frame) not in OWN_PACKAGES:
            note("own" if _is_users(frame) else "library", name)
        return get(environment, name)

    def assigning(environment: Any, name: Any, value: Any) -> None:
        note("assigned", name)
        assign(environment, name, value)

    def iterating(environment: Any) -> Iterator[Any]:
        frame = _asker()
        copying[0] = id(frame), frame.f_code
        if _is_users(frame) or _package(frame) in _SETTINGS_LIBRARIES:
            note("all", "")
        names: Iterator[Any] = iterate(environment)
        return names

    kind.__getitem__, kind.__setitem__, kind.__iter__ = reading, assigning, iterating


def _asker() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _PASSING_ON:
        frame = frame.f_back
    return frame


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename)
