"""The recorder's one audit hook, which calls listeners just before Python touches a file.

Listen here only to act before an access happens. To learn what was accessed, use `file_log.py`. There is one
hook for all, because each hook costs a call at every audited event, such as `id()`.
"""

import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Literal

from asrun.instrument.evidence import record_failure
from asrun.instrument.patch import package_of
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun_schema.probe_evidence.base import FILES
from asrun_schema.probe_evidence.chain import Input

Event = Literal["read", "write", "rename", "copy", "list", "take_folder", "run", "set_variable"]
"""`take_folder` is the copying, moving or deleting of a whole folder, `run` is the start of a program, and
`set_variable` is a change of the environment."""
Listener = Callable[[Event, tuple[Any, ...], FrameType | None], None]
"""A listener is given the event, Python's arguments for it, which begin with the paths, and the frame that
caused it. It must name nothing of torch, so that Dynamo passes over it instead of tracing it."""
PATH_TYPES = (str, bytes, os.PathLike)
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
    "os.putenv": "set_variable",
}
_WRITING = os.O_WRONLY | os.O_RDWR


class FileEvents(Watcher):
    """Holds the listeners, and keeps their errors from the script."""

    def __init__(self) -> None:
        self.listeners: dict[Event, list[Listener]] = {}
        self._failed: set[object] = set()

    def hooks(self) -> Sequence[Hook]:
        return [Hook("torch._dynamo.eval_frame", lambda module: module.skip_code(_audit.__code__), [Input])]

    def note_error(self, culprit: object, error: Exception) -> None:
        """Record the first failure of a listener, or of a reader of the file log.

        An `OSError` or a `ValueError` is no failure: the script's own call is about to fail on that path.
        """
        if not isinstance(error, (OSError, ValueError)) and culprit not in self._failed:
            self._failed.add(culprit)  # Recording the failure may open files too.
            record_failure([FILES], error)


def listen(listener: Listener, *events: Event) -> None:
    """Call the listener just before each event of these kinds, in this process and in its forks."""
    listeners = SESSION.watcher(FileEvents).listeners
    if not listeners:
        sys.addaudithook(_audit)
    for event in events:
        listeners.setdefault(event, []).append(listener)


def _audit(name: str, args: tuple[Any, ...]) -> None:
    """Pass on the events that concern us. It is no method, since Python calls a function faster."""
    if name in _EVENTS:
        try:  # noqa: SIM105 (`suppress` would slow every `open`)
            _tell("write" if name == "open" and args[2] & _WRITING else _EVENTS[name], args)
        except Exception:  # Anyone may raise an event of that name, with other arguments.
            pass


def _tell(event: Event, args: tuple[Any, ...]) -> None:
    if event == "read" and type(args[0]) is str and args[0].endswith(".pyc"):
        return  # Importing the training libraries reads thousands of these, and none is an input.
    if args[0] is None:  # As in `os.listdir()`.
        args = (os.curdir, *args[1:])
    if isinstance(args[0], PATH_TYPES):  # A descriptor was first opened by its path.
        events, frame = SESSION.watcher(FileEvents), sys._getframe(1).f_back
        while event == "run" and frame and package_of(frame) == "subprocess":
            frame = frame.f_back
        for listener in events.listeners.get(event, ()):
            try:
                listener(event, args, frame)
            except Exception as error:
                events.note_error(listener, error)
