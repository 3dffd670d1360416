"""One audit hook for all that watch files. Each hook costs a call at every audited event, such as `id()`."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, Literal

from asrun.instrument.evidence import record_failure
from asrun.instrument.registry import Hook
from asrun_schema.probe_evidence.base import FILES
from asrun_schema.probe_evidence.chain import Input

Event = Literal["read", "write", "rename", "copy", "list", "take_folder", "run"]
"""`take_folder` is the copying, moving or deleting of a whole folder, and `run` the start of a program."""
Listener = Callable[[Event, tuple[Any, ...], FrameType | None], None]
"""Given the event, its arguments, which begin with the paths, and the frame that caused it. A listener
names nothing of torch, so that Dynamo passes over it instead of tracing it."""
_EVENTS: dict[str, Event] = {
    "open": "read",
    "os.rename": "rename",
    "shutil.copyfile": "copy",
    "os.listdir": "list",
    "os.scandir": "list",
    "shutil.copytree": "take_folder",
    "shutil.move": "take_folder",
    "shutil.rmtree": "take_folder",
    "subprocess.Popen": "run",
    "os.system": "run",
}
_listeners: dict[Event, list[Listener]] = {}
_failed: set[Listener] = set()


def listen(listener: Listener, *events: Event) -> None:
    """Call the listener just before each event of these kinds, in this process and in its forks."""
    if not _listeners:
        sys.addaudithook(_audit)
    for event in events:
        _listeners.setdefault(event, []).append(listener)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        with suppress(Exception):  # Anyone may raise such an event, with other arguments.
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
            if args[0] is None:  # As in `os.listdir()`.
                args = (os.curdir, *args[1:])
            if isinstance(args[0], (str, bytes, os.PathLike)):  # A descriptor was first opened by its path.
                _tell("write" if writes else _EVENTS[event], args, sys._getframe().f_back)


def _tell(event: Event, args: tuple[Any, ...], frame: FrameType | None) -> None:
    for listener in _listeners.get(event, ()):
        try:
            listener(event, args, frame)
        except (OSError, ValueError):  # The path is one that the script's own call is about to fail on.
            continue
        except Exception as error:
            if listener not in _failed:  # Recording the failure may open files too.
                _failed.add(listener)
                record_failure([FILES], error)


HOOKS = [Hook("torch._dynamo.eval_frame", lambda module: module.skip_code(_audit.__code__), [Input])]
