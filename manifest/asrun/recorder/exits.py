"""Records how a process that trained came to its end, which a shell script may hide from the launcher.

Such a process leaves small files in the spool, named after it: `.trains` at its first step, `.ended` as it
exits, with the cause if it failed, and `.status`. One that is gone and left no `.ended` was killed,
which is a death unless its training had finished.
"""

import atexit
import dis
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from asrun.recorder.spool import PART_VARIABLE, SpoolFolder
from asrun.recorder.stamps import host_id, is_alive, is_worker, opaque, start_ticks
from asrun_schema.evidence import Stamp

_TASK_LOOPS = (
    "multiprocessing.pool",
    "multiprocess.pool",
    "concurrent.futures.process",
    "joblib.externals",
    "loky.",
    "ray._private.worker",
    "distributed.worker",
    "ipykernel.",
)
"""These modules run a training as a task, in a process that is routinely killed when it is idle."""


@dataclass
class _Process:
    """Holds what this process has done that decides how it ends."""

    is_watched: bool = False
    earlier_error: object = None
    """An error that a test runner or a debugger left in `sys.last_value` before the run began."""
    exit_status: object = None
    """The status that `sys.exit` was last given."""
    exit_frame: FrameType | None = None
    """The outermost frame at that call."""
    training_thread: threading.Thread | None = None
    thread_error: str | None = None
    before_exit_at_once: list[Callable[[], None]] = field(default_factory=list)


_PROCESS = _Process()
"""It is not on the session, because a script that only calls `asrun.start` has its exit watched too."""


def before_exit_at_once(call: Callable[[], None]) -> None:
    """Make the call before `os._exit`, which runs no exit hooks."""
    _PROCESS.before_exit_at_once.append(call)


def watch() -> None:
    """Watch how this process ends from now on. Exit hooks that were registered earlier run after this one."""
    _PROCESS.earlier_error = getattr(sys, "last_value", None)
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if not _PROCESS.is_watched:
        _PROCESS.is_watched = True
        _before(sys, "exit", _exiting)
        _before(os, "_exit", _exiting_at_once)
        _before(threading, "excepthook", _thread_failed)


def _before(module: Any, name: str, note: Any) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def noted(*args: Any, **kwargs: Any) -> Any:
        with suppress(Exception):
            note(*args, **kwargs)
        return original(*args, **kwargs)

    noted.__module__, noted.__qualname__ = module.__name__, name  # It is pickled by these.
    setattr(module, name, noted)


def stack(innermost: FrameType | None = None) -> Iterator[FrameType]:
    frame: FrameType | None = innermost or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


Calls = dict[tuple[int, CodeType], int]
"""The line of each running call, by the address of its frame and its code. It keeps no frame alive."""


def running_calls() -> Calls:
    return {(id(frame), frame.f_code): frame.f_lineno for frame in stack()}


def _exiting(status: object = None) -> None:
    if threading.current_thread() is threading.main_thread():
        _PROCESS.exit_status, _PROCESS.exit_frame = status, list(stack())[-1]


def _exiting_at_once(status: int) -> None:
    for call in _PROCESS.before_exit_at_once:
        call()
    _leave_ending(_of_status(status) or _PROCESS.thread_error)


def _thread_failed(arguments: Any) -> None:
    if arguments.thread is _PROCESS.training_thread and arguments.exc_type is not SystemExit:
        _PROCESS.thread_error = f"died of {arguments.exc_type.__name__} in the thread that trained"


def _of_status(status: object) -> str | None:
    return None if status in (None, 0) else f"exited with status {status if type(status) is int else 1}"


def failure() -> str | None:
    """Say why this process is ending, if that is a failure. It is for exit hooks to call."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell or hasattr(sys, "ps1"):  # An error in some cell long ago is no failure of the run.
        return None
    if (error := getattr(sys, "last_value", None)) and error is not _PROCESS.earlier_error:
        return _of_status(error.code) if isinstance(error, SystemExit) else f"died of {type(error).__name__}"
    if _PROCESS.exit_frame and _was_unwound(_PROCESS.exit_frame):
        return _of_status(_PROCESS.exit_status) or _PROCESS.thread_error
    return _PROCESS.thread_error


def _was_unwound(outermost: FrameType) -> bool:
    """Tell whether `SystemExit` ended the script. One that caught it is running, or has run to its end."""
    last = dis.opname[outermost.f_code.co_code[outermost.f_lasti]]
    return outermost not in stack() and not last.startswith("RETURN")


def _name(pid: int) -> str:
    return opaque(host_id(), pid, start_ticks(pid))


def note_training(spool_folder: Path) -> bool:
    """Leave the `.trains` file, and return whether the exit hooks will run unless the process is killed.

    In a pool's worker the file names the parent, to which a task's failure goes.
    """
    _PROCESS.training_thread, _PROCESS.thread_error = threading.current_thread(), None
    watch()
    # A variable that held this call's own frame would keep its callers' objects until a garbage collection.
    modules = [
        str(frame.f_globals.get("__name__"))
        for frame in (*stack(), *stack(sys._current_frames().get(threading.main_thread().ident or 0)))
    ]
    is_task = any(name.startswith(_TASK_LOOPS) for name in modules)
    with suppress(OSError):
        (spool_folder / f"{_name(os.getpid())}.trains").write_text(_name(os.getppid()) if is_task else "")
    return not is_task and not is_worker()


def _leave_ending(cause: str | None) -> Path | None:
    if spool_folder := os.environ.get(PART_VARIABLE):
        path = Path(spool_folder, f"{_name(os.getpid())}.ended")
        if cause or path.with_suffix(".trains").exists():
            path.write_text(cause or "")
            return path
    return None


def _at_exit() -> None:
    with suppress(Exception):
        path, spool_folder = _leave_ending(failure()), SpoolFolder.inherited()
        if path and spool_folder and spool_folder.launcher.stamp.pid != os.getpid():
            _leave_status(path.with_suffix(".status"))


def _leave_status(path: Path) -> None:
    """Have glibc write the exit status to the file. Python tells no hook of a `raise SystemExit(1)`."""
    import ctypes

    libc = ctypes.CDLL(None)
    on_exit, libc.fopen.restype = libc.on_exit, ctypes.c_void_p
    if file := libc.fopen(os.fsencode(path), b"wb"):
        on_exit(libc.fputc, ctypes.c_void_p(file))


def death_of(stamp: Stamp, spool_folder: SpoolFolder, has_finished: bool) -> str | None:
    """Say how a process died, in words that follow "the process". None if it ended well, or still may."""
    own = spool_folder.path / opaque(stamp.host, stamp.pid, stamp.ticks)
    parent = _read(own, ".trains")
    if parent is None:
        return None
    if parent:
        cause = _cause(spool_folder.path / parent.decode())
        return cause and f"was a worker of one that {cause}"
    alive, is_over = is_alive(stamp), spool_folder.launcher.exit_code is not None
    if _read(own, ".ended") is not None:
        return _cause(own)
    if has_finished:  # A driver may kill a worker that waits for more work, or leave it waiting.
        return None
    if alive:
        return "was still running when the command ended" if is_over else None
    return "was killed, or crashed" if is_over or alive is False else None


def _cause(process: Path) -> str | None:
    status = _read(process, ".status") or b"\0"
    return (_read(process, ".ended") or b"").decode() or _of_status(status[0])


def _read(process: Path, suffix: str) -> bytes | None:
    try:
        return process.with_suffix(suffix).read_bytes()
    except OSError:
        return None
