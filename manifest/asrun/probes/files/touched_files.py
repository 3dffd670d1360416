"""The files that a process reads and writes before it trains. They stay in the spool, and give the chain."""

import os
from collections import Counter
from contextlib import suppress
from functools import cache
from types import FrameType, ModuleType
from typing import Any

import msgspec

from asrun.instrument import file_events
from asrun.instrument.patch import package_of, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION
from asrun.recorder.spool import PART_VARIABLE, TOUCHED
from asrun.recorder.stamps import host_id
from asrun.recorder.user_code import is_users_file
from asrun_schema.probe_evidence.chain import Input

_MOST, _MOST_IN_A_FOLDER = 2000, 200
_CODE = (".py", ".pyc", ".so", ".lock")
_OF_THE_MACHINE = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/")
_noted: set[tuple[str, bool]] = set()
_in_folder: Counter[str] = Counter()


def note(given: Any, written: bool = False) -> None:
    """Also for a library that opens files natively. Anything but a path is passed over."""
    if (
        len(_noted) >= _MOST
        or not isinstance(given, (str, os.PathLike))
        or (SESSION.latest and SESSION.latest.steps)
    ):
        return
    path, spool_folder = os.path.abspath(given), os.environ.get(PART_VARIABLE)
    if not spool_folder or path.endswith(_CODE) or path.startswith((*_OF_THE_MACHINE, spool_folder)):
        return
    folder = os.path.dirname(path)
    if (
        (path, written) not in _noted
        and _in_folder[folder] < _MOST_IN_A_FOLDER
        and is_users_file(folder + os.sep)
    ):
        _noted.add((path, written))
        _in_folder[folder] += 1
        with suppress(OSError, ValueError), open(_own_file(spool_folder), "ab", buffering=0) as file:
            file.write(msgspec.json.encode([path, written]) + b"\n")


@cache
def _own_file(spool_folder: str) -> str:
    return os.path.join(spool_folder, f"{TOUCHED}-{host_id()}")


def _follow(event: file_events.Event, args: tuple[Any, ...], frame: FrameType | None) -> None:
    if frame and not package_of(frame).startswith("asrun"):
        note(args[0], written=event == "write")


def _install_safetensors(module: ModuleType) -> None:
    wrap(module, "load_file", lambda filename, *_, **__: note(filename), Input)
    wrap(module, "save_file", lambda _tensors, filename, *_, **__: note(filename, written=True), Input)


HOOKS = [
    Hook("sys", lambda _sys: file_events.listen(_follow, "read", "write"), [Input]),
    Hook("safetensors.torch", _install_safetensors, [Input]),
    Hook("safetensors.numpy", _install_safetensors, [Input]),
]
