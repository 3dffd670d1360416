"""Makes the Linux system calls that containment needs, and that Python does not wrap. None needs root."""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
BIND, PRIVATE = 0x1000 | 0x4000, 0x40000 | 0x4000
"""The flags of a mount, both of them recursive."""
_MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 442, 444, 445, 446
_ADOPT_ORPHANS, _NO_NEW_PRIVILEGES = 36, 38
_SET_INTERFACE_FLAGS = 0x8914
_WRITING, _WRITING_SINCE = 0x7FF2, 3
"""Landlock's rights to write, remove, make, move and truncate, and the first version that has them all."""
_WRITING_A_FILE = 0x4002
_LIBC = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: Any) -> int:
    if sys.platform != "linux":
        raise OSError(0, "this is not Linux")
    converted = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := getattr(_LIBC, name)(*converted)) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return int(result)


def leave_the_machine() -> None:
    """Enter namespaces in which this user may mount, and whose only network is their own loopback."""
    user, group = os.geteuid(), os.getegid()
    if user == 0:  # Root keeps its access to other users' files, where it may do without a user namespace.
        with suppress(OSError):
            return _unshare(0)
    _unshare(_NEW_USER, setgroups="deny", uid_map=f"{user} {user} 1", gid_map=f"{group} {group} 1")
    return None


def _unshare(flags: int, **maps: str) -> None:
    _call("unshare", flags | NEW_MOUNTS | _NEW_NETWORK)
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    mount("none", "/", flags=PRIVATE)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sh22x", b"lo", 1))


def copy_of_mounts(namespace: int) -> None:
    """Go back to the mounts that this descriptor names, in a copy that ends with its last process."""
    _call("setns", namespace, NEW_MOUNTS)
    _call("unshare", NEW_MOUNTS)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), flags, os.fsencode(options))


def make_read_only(target: str) -> None:
    here, recursive = -100, 0x8000
    _call("syscall", _MOUNT_SETATTR, here, os.fsencode(target), recursive, struct.pack("4Q", 1, 0, 0, 0), 32)


def give_up_privileges() -> None:
    """Drop the capabilities that a forked trial would keep from the namespace's maker."""
    if os.geteuid():
        _call("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))


def can_restrict_writes() -> bool:
    try:
        return _call("syscall", _LANDLOCK_CREATE, None, 0, 1) >= _WRITING_SINCE
    except OSError:
        return False


def restrict_writes(paths: Iterable[str]) -> None:
    """Let this process and its children write only to these files, and under these folders, from now on."""
    rules = _call("syscall", _LANDLOCK_CREATE, struct.pack("Q", _WRITING), 8, 0)
    for path in paths:
        opened, rights = os.open(path, os.O_PATH), _WRITING if os.path.isdir(path) else _WRITING_A_FILE
        _call("syscall", _LANDLOCK_ADD, rules, 1, struct.pack("=Qi", rights, opened), 0)
        os.close(opened)
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("syscall", _LANDLOCK_RESTRICT, rules, 0)
    os.close(rules)


def adopt_orphans() -> None:
    with suppress(OSError):
        _call("prctl", _ADOPT_ORPHANS, 1, 0, 0, 0)


def end_descendants(leader: int) -> None:
    """Kill every process of a trial. Its group is not enough: torchrun gives each rank its own session."""
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            for child in _children():
                with suppress(OSError):
                    os.kill(child, signal.SIGKILL)
            os.wait()


def _children() -> Iterable[int]:
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(status.parent.name)
