"""Contains one trial, waits until it has seen enough, ends its processes, and writes the result."""

import os
import select
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from asrun.ablate.containment import kernel
from asrun.ablate.containment.copies import Copies
from asrun.ablate.containment.view import View
from asrun.ablate.messages import EXITING, VARIABLES, Order, Row, TrialResult
from asrun.ablate.running.written import describe
from asrun.recorder.spool import TRIAL_VARIABLE

_POLL = 0.01
_GRACE, _GRACE_AFTER_FAILURE = 15, 1
_LONGEST_OUTPUT = 4 << 20
_ROWS = msgspec.json.Decoder(Row)


def supervise(place: View | Copies, folder: Path, lifeline: int, outside: int) -> Order:
    """Fork a trial, see it to its end, and exit. Returns only in the trial's process."""
    try:
        order = msgspec.json.decode((folder / "order.json").read_bytes(), type=Order)
        os.close(outside)
        place.enter(order)
        _arrange(order, place)
        began = _files_clock(folder)
        kernel.adopt_orphans()
        if (trial := os.fork()) == 0:
            return _become_the_trial(place, order, lifeline)
        result = _watch(trial, order, lifeline)
        _collect(result, place, order, began)
    except Exception as error:
        result = TrialResult(1, error=f"the trial could not be set up: {error}")
    with suppress(OSError):
        (folder / "result.json").write_bytes(msgspec.json.encode(result))
    os._exit(0)


def _files_clock(folder: Path) -> int:
    """Return a time that is not before that of any file so far. Their clock is coarser than Python's."""
    (folder / "arranged").touch()
    time.sleep(_POLL)
    return (folder / "arranged").stat().st_mtime_ns


def _arrange(order: Order, place: View | Copies) -> None:
    """Hide and change the trial's own files as the order says."""
    for hidden in _inside(order.hidden, place):
        with suppress(OSError):
            (os.rmdir if os.path.isdir(hidden) else os.remove)(hidden)
    files = dict(order.files)
    if isinstance(place, Copies):
        for real in filter(_is_a_config, [order.config or "", *order.command]):
            files.setdefault(os.path.realpath(place.real(os.path.abspath(real))), Path(real).read_bytes())
    for real, data in files.items():
        if not _inside([real], place):
            if real in order.files:
                raise RuntimeError(f"{real} is outside the working directory, and cannot be changed")
            continue
        path, text = Path(place.path(real)), place.path(data.decode("latin-1")).encode("latin-1")
        if not path.exists() or text != path.read_bytes():
            path.unlink(missing_ok=True)
            path.write_bytes(text)


def _inside(paths: list[str], place: View | Copies) -> list[str]:
    """List the trial's own files of these names. A copy may be a link to the user's, or lie under one."""
    if isinstance(place, View):
        return paths
    folders = {path: os.path.realpath(os.path.dirname(place.path(path))) for path in paths}
    return [place.path(path) for path, folder in folders.items() if place.real(folder) != folder]


def _is_a_config(argument: str) -> bool:
    return argument.endswith((".yaml", ".yml", ".json", ".toml")) and os.path.isfile(argument)


def _become_the_trial(place: View | Copies, order: Order, lifeline: int) -> Order:
    os.close(lifeline)
    os.setsid()
    if isinstance(place, View):
        kernel.give_up_privileges()
    output = os.open(f"{order.folder}/output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ[TRIAL_VARIABLE] = f"{os.getpid()}:{order.folder}"
    moved = place.path(msgspec.json.encode(msgspec.structs.replace(order, files={})).decode())
    moved_order = msgspec.json.decode(moved, type=Order)
    moved_order.command[0], moved_order.folder = order.command[0], order.folder
    moved_order.reference = order.reference
    Path(order.folder, "order.json").write_bytes(msgspec.json.encode(moved_order))
    return moved_order


def _watch(trial: int, order: Order, lifeline: int) -> TrialResult:
    began, result = time.monotonic(), TrialResult(None)
    try:
        while not _has_stopped(Path(order.folder)):
            ended, status = os.waitpid(trial, os.WNOHANG)
            if ended:
                result.status = os.waitstatus_to_exitcode(status)
                break
            if (stuck := _status_if_stuck(Path(order.folder, EXITING))) is not None:
                result.status = stuck
                break
            if select.select([lifeline], [], [], _POLL)[0]:
                raise InterruptedError("it was interrupted")
            if order.seconds and time.monotonic() - began > order.seconds:
                result.status, result.error = 1, f"it had not ended after {order.seconds:.0f} s"
                break
    finally:
        result.seconds = time.monotonic() - began
        kernel.end_descendants(trial)
    return result


def _status_if_stuck(path: Path) -> int | None:
    """Return the status of a program that has ended while its process has not, once its grace is over.

    One that succeeded gets longer, since it may still be saving.
    """
    with suppress(OSError):
        found = path.stat()
        if time.time() - found.st_mtime > (_GRACE_AFTER_FAILURE if found.st_size else _GRACE):
            return int(bool(found.st_size))
    return None


def _has_stopped(folder: Path) -> bool:
    """Tell whether enough ranks have stopped. Each leaves a file, named after how many are enough."""
    names = [name for name in os.listdir(folder) if name.startswith("stopped.")]
    return any(int(name.split(".")[1]) <= len(names) for name in names)


def _collect(result: TrialResult, place: View | Copies, order: Order, began: int) -> None:
    """Add the trial's traces, output and files to its result."""
    folder = Path(order.folder)
    for trace in folder.glob("trace.*"):
        lines = place.real(trace.read_text("utf-8")).split("\n")[:-1]
        result.traces[int(trace.suffix[1:])] = [_ROWS.decode(line) for line in lines]
    with open(folder / "output", "rb") as output:
        output.seek(max(0, os.fstat(output.fileno()).st_size - _LONGEST_OUTPUT))
        result.output = place.real(output.read().decode("utf-8", "replace"))
        with suppress(OSError, ValueError):  # It took no step.
            output.seek(0)
            early = output.read(min(int((folder / "training").read_text()), _LONGEST_OUTPUT))
            result.before_training = place.real(early.decode("utf-8", "replace"))
    with suppress(OSError):
        result.variables = (folder / VARIABLES).read_text(errors="replace").splitlines()
    trained = (folder / "training").stat().st_mtime_ns if (folder / "training").exists() else began
    for path in sorted(place.written()) if not result.status else ():
        with suppress(OSError):
            if os.stat(path).st_mtime_ns > began and (written := describe(path, trained)):
                written.path, written.text = place.real(path), written.text and place.real(written.text)
                result.written.append(written)
