"""Runs a command under the recorder, passes its signals on, and copies its output to a log."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from asrun.recorder.spool import PART_VARIABLE, STOP, SpoolFolder
from asrun_verify.errors import CannotJudge
from asrun_verify.record.launch_logs import marker

BOOT = Path(__file__).parent.parent / "boot"
_FOR_OTHER_HOSTS = "PYTHON_ASRUN_PART"
"""`deepspeed --hostfile` passes on only variables with certain prefixes, and this is one."""
_FORWARDED = ("SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_BLOCK = 1 << 16
_GRACE = 10.0
"""Seconds that the ranks get to stop by themselves after --fail-fast, and then after SIGTERM."""


def environment_of(spool_folder: SpoolFolder) -> dict[str, str]:
    """Return the variables that make every Python process of a command record into this spool folder."""
    others = [
        entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry and entry != str(BOOT)
    ]
    names = dict.fromkeys([PART_VARIABLE, _FOR_OTHER_HOSTS], str(spool_folder.path))
    return names | {"PYTHONPATH": os.pathsep.join([str(BOOT), *others])}


def require_program(command: Sequence[str]) -> None:
    if shutil.which(command[0]) is None:
        raise CannotJudge(f"{command[0]}: no such program, or it is not executable")


def open_log(path: Path) -> IO[bytes]:
    """Open the log of one launch. An earlier one becomes FILE.1, then FILE.2, and none is deleted."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() and path.stat().st_size:
            names = (path.with_name(f"{path.name}.{index}") for index in range(1, sys.maxsize))
            path.rename(next(name for name in names if not name.exists()))
        return open(path, "ab", buffering=0)
    except OSError as error:
        raise CannotJudge(f"log {path}: {error.strerror}") from None


def execute(command: Sequence[str], spool_folder: SpoolFolder, log: IO[bytes] | None) -> int:
    """Run the command and return its status as a shell would. It shares our terminal and process group."""
    line = marker(spool_folder.path.name) + "\n"
    sys.stderr.write(line)
    sys.stderr.flush()
    piped = subprocess.PIPE if log else None
    if log:
        with suppress(OSError):
            log.write(line.encode())
    environment = os.environ | environment_of(spool_folder) | ({"PYTHONUNBUFFERED": "1"} if log else {})
    try:
        child = subprocess.Popen(command, env=environment, stdout=piped, stderr=piped, close_fds=False)
    except OSError as error:
        raise CannotJudge(f"{command[0]}: {error.strerror}") from None
    streams = [(child.stdout, 1), (child.stderr, 2)] if log else []
    copiers = [threading.Thread(target=_copy, args=(*stream, log), daemon=True) for stream in streams]
    for copier in copiers:
        copier.start()
    with _forwarding(child):
        status = _wait(child, spool_folder)
    for copier in copiers:
        copier.join(5)  # A daemon that the command left behind may hold the pipe open for ever.
    if status and (spool_folder.path / STOP).exists():
        return 1  # A scheduler would take the signal that ended a slow rank for a preemption, and try again.
    return status if status >= 0 else 128 - status


def _copy(source: IO[bytes], shown: int, log: IO[bytes]) -> None:
    """Copy one of the child's streams to our own and to the log.

    A full disk or a closed terminal must not block the child on its pipe. The log gets whole lines, so that
    the two streams do not break into each other's.
    """
    held = b""
    while data := os.read(source.fileno(), _BLOCK):
        held += data
        end = len(held) if len(held) > _BLOCK else max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
        with suppress(OSError, ValueError):
            log.write(held[:end])
        held = held[end:]
        with suppress(OSError):
            while data:
                data = data[os.write(shown, data) :]
    with suppress(OSError, ValueError):
        log.write(held)


def _wait(child: "subprocess.Popen[bytes]", spool_folder: SpoolFolder) -> int:
    """Wait for the child, and end it if it outlasts a stop by --fail-fast.

    A rank may be stuck in a collective with one that has stopped.
    """
    while spool_folder.launcher.fail_fast and not (spool_folder.path / STOP).exists():
        with suppress(subprocess.TimeoutExpired):
            return child.wait(0.5)
    for insist in (child.terminate, child.kill) if spool_folder.launcher.fail_fast else ():
        with suppress(subprocess.TimeoutExpired):
            return child.wait(_GRACE)
        insist()
    return child.wait()


@contextmanager
def _forwarding(child: "subprocess.Popen[bytes]") -> Iterator[None]:
    """Pass the signals that this process gets on to the child."""

    def forward(number: int, _frame: Any) -> None:
        from_keys = signal.Signals(number).name in ("SIGINT", "SIGQUIT") and _has_the_terminal()
        if not from_keys:  # The terminal has sent that one to the child as well.
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    earlier = {n: signal.signal(n, forward) for n in numbers if signal.getsignal(n) is not signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _has_the_terminal() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
