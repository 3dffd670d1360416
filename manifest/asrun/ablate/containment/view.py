"""Contains a trial in a copy-on-write view of the whole machine.

Every path is as it was, and no write reaches the real file.
"""

import os
import re
import shutil
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asrun.ablate.containment import kernel
from asrun.ablate.messages import HostSite, Order

_SHARED = ("/proc", "/sys", "/dev")
_READ_ONLY = ("/run", "/snap", "/boot")
_MOST_ENTRIES = 500
_LARGEST_COPY = 1 << 20


class View:
    """One host's view. Each `enter` starts from the real files again."""

    def __init__(self, site: HostSite) -> None:
        self._site = site
        kernel.leave_the_machine()
        self._real = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        self._layers: list[tuple[str, int]] = []
        """Each overlaid folder, and a descriptor of where its writes go."""
        self._copies: dict[str, int] = {}

    def path(self, real: str) -> str:
        return real

    def real(self, text: str) -> str:
        return text

    def enter(self, order: Order) -> None:
        """Move this process into a fresh view. The trial's own folder stays real, and holds the layers."""
        folder = Path(order.folder)
        kernel.copy_of_mounts(self._real)
        self._layers, self._copies, self._mounts = [], {}, _mount_points()
        self._disk, self._memory, root = folder / "layers", folder / "memory", folder / "root"
        for each in (self._disk, self._memory, root):
            each.mkdir()
        kernel.mount("tmpfs", str(self._memory), "tmpfs")
        kernel.mount("tmpfs", str(root), "tmpfs")
        self._rebuild("/", str(root))
        if os.path.isdir("/dev/shm") and not self._overlay("/dev/shm", f"{root}/dev/shm", self._memory):
            kernel.mount("tmpfs", f"{root}/dev/shm", "tmpfs")
        kernel.mount(str(folder), f"{root}{folder}", flags=kernel.BIND & ~0x4000)
        self._name_the_loopback(f"{root}/etc/hosts")
        os.chroot(root)
        os.chdir(self._site.cwd)

    def _show(self, real: str, shown: str) -> None:
        """Put a real folder into the view. The kernel overlays no folder that has another mount below it."""
        if real in _SHARED:
            kernel.mount(real, shown, flags=kernel.BIND)
            return
        if real in _READ_ONLY and not self._is_needed(real):
            is_shown = False
        elif any(point.startswith(f"{real}/") for point in self._mounts):
            is_shown = self._is_needed(real) or _is_small(real)
            if is_shown:
                self._rebuild(real, shown)
        else:
            is_shown = self._overlay(real, shown, self._disk) or self._overlay(real, shown, self._memory)
        if not is_shown:
            _bind_read_only(real, shown)

    def _is_needed(self, real: str) -> bool:
        return any(f"{root}/".startswith(f"{real}/") for root in [*self._site.roots, self._site.folder])

    def _rebuild(self, real: str, shown: str) -> None:
        """Put a folder into the view entry by entry."""
        self._layers.append((real, -1))
        for entry in os.scandir(real):
            target = os.path.join(shown, entry.name)
            with suppress(PermissionError, FileNotFoundError):
                if entry.is_symlink():
                    os.symlink(os.readlink(entry), target)
                elif entry.is_dir():
                    os.mkdir(target)
                    self._show(entry.path, target)
                elif entry.is_file() and entry.stat().st_size <= _LARGEST_COPY:
                    shutil.copy2(entry, target)
                    self._copies[entry.path] = entry.stat().st_mtime_ns
                else:
                    Path(target).touch()
                    _bind_read_only(entry.path, target)

    def _overlay(self, real: str, shown: str, store: Path) -> bool:
        """Overlay a folder so that its writes go to `store`, and return whether that worked.

        A disk that is itself an overlay, or is remote, cannot take the writes. Memory can.
        """
        upper, work = (store / f"{len(self._layers)}.{name}" for name in ("upper", "work"))
        try:
            for each in (upper, work):
                each.mkdir(exist_ok=True)
            self._open_the_way(real, upper)
            lower, *places = (re.sub(r"([\\,:])", r"\\\1", str(each)) for each in (real, upper, work))
            options = "lowerdir={},upperdir={},workdir={},userxattr".format(lower, *places)
            kernel.mount("overlay", shown, "overlay", options=options)
        except OSError:
            shutil.rmtree(upper, ignore_errors=True)
            return False
        self._layers.append((real, os.open(upper, os.O_RDONLY)))
        return True

    def _open_the_way(self, real: str, upper: Path) -> None:
        """Make the folders above those that a trial writes into, in the upper layer.

        To write a file, the kernel copies the folders above it, which it cannot if they are another user's.
        """
        for root in map(Path, [*self._site.roots, str(Path.home()), self._site.folder]):
            if root.is_relative_to(real):
                nearest = next(each for each in [root, *root.parents] if os.path.isdir(each))
                (upper / nearest.relative_to(real)).mkdir(parents=True, exist_ok=True)

    def _name_the_loopback(self, hosts: str) -> None:
        """Give the loopback the machine's name, by which ranks look each other up."""
        with suppress(OSError):
            own = self._memory / "hosts"
            own.write_text(f"127.0.0.1 localhost {socket.gethostname()}\n{Path('/etc/hosts').read_text()}")
            kernel.mount(str(own), hosts, flags=kernel.BIND)

    def written(self) -> Iterator[str]:
        for real, upper in self._layers:
            if upper < 0:
                files = (each for each in os.scandir(real) if each.is_file() and not each.is_symlink())
                small = (each for each in files if each.path in self._copies or os.access(each, os.W_OK))
                yield from (e.path for e in small if e.stat().st_mtime_ns != self._copies.get(e.path))
                continue
            for folder, _, names, opened in os.fwalk(dir_fd=upper):
                for name in names:
                    if stat.S_ISREG(os.lstat(name, dir_fd=opened).st_mode):
                        yield os.path.normpath(os.path.join(real, folder, name))


def _mount_points() -> list[str]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    unescaped = (re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), line.split()[4]) for line in lines)
    return list(map(os.fsdecode, unescaped))


def _is_small(folder: str) -> bool:
    return os.access(folder, os.R_OK) and len(os.listdir(folder)) <= _MOST_ENTRIES


def _bind_read_only(real: str, shown: str) -> None:
    kernel.mount(real, shown, flags=kernel.BIND)
    try:
        kernel.make_read_only(shown)
    except OSError as error:
        raise RuntimeError(f"{real} could not be made read-only: {error.strerror}") from None
