"""Says who this process is: its rank, and an identity that a reused pid does not share."""

import hashlib
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from asrun_schema.evidence import Stamp

_forked = False
"""Whether this process is a fork. It is not on the session, because a fork may come before there is one."""


def _note_fork() -> None:
    global _forked
    _forked = True


def forget_fork() -> None:
    """Count this forked process as a program of its own from now on, and not as a worker."""
    global _forked
    _forked = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def opaque(*parts: object) -> str:
    """Make a short id that is equal for equal parts, and does not show them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def take_stamp() -> Stamp:
    rank, world_size = rank_and_world_size()
    names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
    rendezvous = opaque(world_size, *map(os.environ.get, names)) if world_size > 1 else None
    pid, own = os.getpid(), f"r{rank}-{os.urandom(4).hex()}"
    return Stamp(
        own, pid, time.time(), rank, world_size, is_worker(), host_id(), start_ticks(pid), rendezvous
    )


def rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    with suppress(Exception):
        if distributed and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
    with suppress(KeyError, ValueError):
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if 0 <= rank < world_size:
            return rank, world_size
    return 0, 1


def _pool_modules() -> list[object]:
    return [sys.modules.get(name) for name in ("multiprocessing.process", "multiprocess.process")]


def is_worker() -> bool:
    return _forked or any(getattr(module, "_parent_process", None) for module in _pool_modules())


def is_replaying_main() -> bool:
    """Tell whether a spawned worker is importing the parent's script, which repeats its top-level calls."""
    return any(
        getattr(getattr(module, "_current_process", None), "_inheriting", False) for module in _pool_modules()
    )


def host_id() -> str:
    """Make an id that processes share if they can see each other by pid."""
    try:
        return opaque(Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid"))
    except OSError:
        import socket

        return opaque(socket.gethostname())


def start_ticks(pid: int) -> int | None:
    """Return when a process started, in clock ticks. None where there is no /proc, or no such process."""
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
    except (OSError, IndexError, ValueError):
        return None


def is_alive(stamp: Stamp) -> bool | None:
    """Tell whether the stamped process still runs. None if it cannot be seen from here.

    A later process with the same pid does not count.
    """
    if stamp.host != host_id() or os.name != "posix":
        return None
    if stamp.ticks is not None:
        return start_ticks(stamp.pid) == stamp.ticks and not _is_zombie(stamp.pid)
    try:
        os.kill(stamp.pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _is_zombie(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"Z", b"X")
    except (OSError, IndexError):
        return True
