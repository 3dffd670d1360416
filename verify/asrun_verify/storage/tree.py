"""Defines the one read-only way to a directory's files."""

import io
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from asrun_schema.manifest import PROVENANCE
from asrun_verify.errors import CannotJudge, Unreadable
from asrun_verify.storage.quick import LimitedReader

MOST_FILES = 2_000_000
LARGEST_DOCUMENT = 512 << 20
LARGE = 16 << 20
"""The size in bytes above which `--quick` leaves a file's content unread."""
# A file may have been swapped for a FIFO since it was listed.
_READING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_URL = re.compile(r"[A-Za-z][\w+.-]+://")
# Tools keep their own state here, and rewrite it without touching the model.
_NOT_PART = frozenset({".git", ".cache", ".ipynb_checkpoints", "__pycache__", ".DS_Store"})
_TRACKER_LINK = re.compile(r"debug(-\w+)?\.log|latest-run")
"""W&B's shortcuts. One leads into its cache, and the others may break when the folder is moved."""


class Absent(CannotJudge):
    """Nothing is at this location."""


class Denied(CannotJudge):
    """The credentials do not reach this URL."""


def is_part(name: str) -> bool:
    """Tell whether a file or folder of this name counts as part of an artifact."""
    return name not in _NOT_PART and not name.endswith(".asrun")


class Tree(ABC):
    """Presents the regular files under a root, by relative POSIX path.

    Nothing else can be opened through it.
    """

    latent = False
    """Whether a read is mostly waiting, so that more threads than cores pay off."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.location = name
        """Where it is, in full and with any credential. `name` is for people."""
        self.only: str | None = None
        """The file's name, when the tree is a single file. Known once `sizes` is."""
        self.left_out: list[str] = []
        """Tools' own folders and files, which are no part of the artifact. Filled by `sizes`."""
        self.quick = False
        """Whether to leave the content of large files unread."""
        self.failure: CannotJudge | None = None
        """Set when the storage failed, in case a reader took that for a fault of the file."""
        self.refused: dict[str, str] = {}
        """Entries that are there and will not be read, with the reason. Filled by `sizes`."""

    @abstractmethod
    def _list(self) -> dict[str, int]: ...

    @abstractmethod
    def _open(self, path: str) -> BinaryIO: ...

    def version(self, path: str) -> object:
        """Return a token that changes when the file is written to."""
        return None

    def changed(self, path: str, version: object) -> bool:
        """Tell whether the file was written to since it was listed, or since it had this version."""
        return self.version(path) != version

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Return every file's size, in path order, as of the first call."""
        sizes = self._list()
        return {path: sizes[path] for path in sorted(sizes)}

    def open(self, path: str) -> BinaryIO:
        """Open a file as a seekable stream of its own, so that threads can read one file at once."""
        if path not in self.sizes:
            raise Unreadable(self.refused.get(path, "no such file"))
        return io.BufferedReader(LimitedReader(self._open(path))) if self.skips(path) else self._open(path)

    def skips(self, path: str) -> bool:
        return self.quick and self.sizes[path] > LARGE and not path.startswith(PROVENANCE + "/")

    def ranges(self, path: str, wanted: Iterable[tuple[int, int]]) -> list[bytes]:
        """Read just these ranges, with no buffer: that of a network file system would be
        megabytes for each.
        """
        parts = []
        with self.open(path) as file:
            unbuffered: Any = getattr(file, "raw", file)
            for start, end in wanted:
                unbuffered.seek(start)
                parts.append(b"")
                while len(parts[-1]) < end - start and (
                    data := unbuffered.read(end - start - len(parts[-1]))
                ):
                    parts[-1] += data
        return parts

    def span(self, path: str, start: int, end: int) -> BinaryIO:
        """Open a stream at `start`, for a reader that will go straight on to `end`."""
        file = self.open(path)
        file.seek(start)
        return file

    def head(self, path: str, count: int) -> bytes:
        """Read at most this many bytes from the start of a small file."""
        with self.open(path) as file:
            return file.read(count)

    def read(self, path: str, limit: int = LARGEST_DOCUMENT) -> bytes:
        if self.sizes.get(path, 0) > limit:
            raise Unreadable(f"{self.sizes[path]:,} bytes is over the limit of {limit:,} for such a file")
        with self.open(path) as file:
            return file.read(self.sizes[path])


class LocalTree(Tree):
    """Presents a folder on a mounted file system, or a single file taken as a folder that holds only it."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        super().__init__(os.fspath(root))
        if not os.path.exists(root):
            raise Absent(f"{self.name}: no such directory")
        given = Path(os.path.abspath(root))
        self.only = None if given.is_dir() else given.name
        self.root = (given.parent if self.only else given).resolve()
        self.location = str(given)
        self._prefix = os.path.join(self.root, "")
        # A Hub cache snapshot is made of links into the `blobs` folder beside `snapshots`.
        caches = [parent.parent / "blobs" for parent in self.root.parents if parent.name == "snapshots"]
        self._link_targets = [self.root, *caches]

    def _list(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for path, size in self._walk():
            sizes[path] = size
            if len(sizes) > MOST_FILES:
                raise CannotJudge(f"{self.name}: more than {MOST_FILES:,} files; name one run's directory")
        return sizes

    def _walk(self) -> Iterator[tuple[str, int]]:
        folders = [""]
        while folders:
            folder = folders.pop()
            for entry in self._entries(folder):
                path = folder + entry.name
                if not path.isascii() and not _is_utf8(path):
                    self.refused[os.fsencode(path).decode("utf-8", "replace")] = "its name is not UTF-8"
                elif entry.is_dir(follow_symlinks=False):
                    folders.append(path + "/")
                elif (size := self._size(entry, path)) is not None:
                    yield path, size
                elif path in self.refused and entry.is_symlink() and _TRACKER_LINK.fullmatch(entry.name):
                    del self.refused[path]
                    self.left_out.append(path)

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self._prefix + folder) as listing:
                entries = [entry for entry in listing if self.only in (None, entry.name)]
        except OSError as error:
            if not folder:
                raise CannotJudge(f"{self.name}: {error.strerror}") from None
            self.refused[folder.rstrip("/")] = str(error.strerror)
            return []
        parts = entries if self.only else [entry for entry in entries if is_part(entry.name)]
        if len(parts) < len(entries):
            self.left_out += [folder + entry.name for entry in entries if not is_part(entry.name)]
        return parts

    def _size(self, entry: os.DirEntry[str], path: str) -> int | None:
        try:
            status = entry.stat()
        except OSError as error:
            self.refused[path] = (
                f"a broken link ({error.strerror})" if entry.is_symlink() else str(error.strerror)
            )
            return None
        if entry.is_symlink() and not self.only and not self._may_follow(entry.path):
            self.refused[path] = "a link that leaves the directory"
        elif stat.S_ISREG(status.st_mode):
            return status.st_size
        elif not stat.S_ISDIR(status.st_mode):  # A folder behind an inner link is listed under its own name.
            self.refused[path] = "not a regular file"
        return None

    def _may_follow(self, link: str) -> bool:
        target = Path(link).resolve()
        return any(target.is_relative_to(place) for place in self._link_targets)

    def _open(self, path: str) -> BinaryIO:
        try:
            file = open(self._prefix + path, "rb", opener=_without_blocking)  # noqa: SIM115
        except OSError as error:
            raise Unreadable(str(error.strerror)) from None
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.close()
            raise Unreadable("not a regular file")
        return file

    def head(self, path: str, count: int) -> bytes:
        """Read the start of a file through its descriptor.

        Over many small files, making a file object for each costs as much as hashing them.
        """
        size = self.sizes[path]
        try:
            descriptor = os.open(self._prefix + path, _READING)
        except OSError as error:
            raise Unreadable(str(error.strerror)) from None
        try:
            data = os.read(descriptor, count)
        finally:
            os.close(descriptor)
        return data if len(data) >= min(count, size) else super().head(path, count)  # FUSE may read short.

    def changed(self, path: str, version: object) -> bool:
        now = self.version(path)
        return now is None or now != version or now[1] != self.sizes[path]

    def version(self, path: str) -> tuple[int, int, int] | None:
        try:
            status = os.stat(self._prefix + path)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


def _without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | _READING)


def _is_utf8(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)


def is_url(location: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(location)))
