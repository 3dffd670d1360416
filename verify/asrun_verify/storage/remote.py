"""Reads object storage through fsspec, with many ranged reads at once and no local copy."""

import io
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar

from asrun_verify.errors import CannotJudge
from asrun_verify.storage.tree import MOST_FILES, Absent, Denied, Tree, is_part
from asrun_verify.values.secrets import redact

Result = TypeVar("Result")
PAUSES = (0.2, 0.8, 3.0)
"""Seconds before each further try."""
FIRST_RANGE = 1 << 20
LARGEST_RANGE = 8 << 20
RANGES_AHEAD = 4
MOST_LISTINGS = 16
_LARGEST_GAP = 64 << 10
_MOST_KEPT = 64 << 20
_LASTING = (FileNotFoundError, PermissionError, NotImplementedError, ValueError, TypeError)


class Storage:
    """Wraps one URL's file system. Any lasting failure is `CannotJudge`, never a fault of a file."""

    def __init__(self, url: str) -> None:
        self.name = redact(url)
        try:
            import fsspec
        except ImportError:
            raise CannotJudge(f"{self.name}: a URL needs fsspec: install asrun's `remote` extra") from None
        self.fs, root = self.retried("", lambda: fsspec.core.url_to_fs(url))
        self.root: str = root.rstrip("/")
        self.retried("", self.fs.invalidate_cache)

    def retried(self, path: str, call: Callable[[], Result]) -> Result:
        pauses = iter(PAUSES)
        while True:
            try:
                return call()
            except Exception as error:  # Each back end raises its own client's exceptions.
                lasting = isinstance(error, (*_LASTING, ImportError)) or "Credentials" in type(error).__name__
                if lasting or (pause := next(pauses, None)) is None:
                    raise self._translated(path, error) from None
            time.sleep(pause)

    def _translated(self, path: str, error: Exception) -> CannotJudge:
        if isinstance(error, FileNotFoundError) and not path:
            return Absent(f"{self.name}: no such directory")
        place = f"{self.name.rstrip('/')}/{path}" if path else self.name
        kind = Denied if isinstance(error, PermissionError) and not path else CannotJudge
        return kind(f"{place}: the storage failed: {type(error).__name__}: {redact(str(error))}")

    def full(self, path: str) -> str:
        return f"{self.root}/{path}" if path else self.root

    def entries(self, folder: str) -> dict[str, int | None]:
        """List a folder: each file's size, or None for a folder, by name. Listing a file gives its size under
        "".
        """
        # fsspec's own `find` and `walk` leave out a folder that fails to list.
        listing = self.retried(folder, lambda: self.fs.ls(self.full(folder), detail=True))
        prefix = self.full(folder).lstrip("/")
        found: dict[str, int | None] = {}
        for entry in listing:
            name = entry["name"].lstrip("/").removeprefix(prefix)
            if entry["type"] == "directory" and name.strip("/"):
                found[name.strip("/").rpartition("/")[2]] = None
            elif entry["type"] != "directory" and not name.endswith("/"):  # Consoles mark folders so.
                found.setdefault(name.rpartition("/")[2], self._size(entry))
        return found

    def _size(self, entry: dict[str, Any]) -> int:
        size = entry.get("size")
        return self.retried("", lambda: int(self.fs.size(entry["name"]))) if size is None else int(size)

    def fetch(self, path: str, start: int, end: int) -> bytes:
        def call() -> bytes:
            data: bytes = self.fs.cat_file(self.full(path), start=start, end=end)
            if len(data) != end - start:
                raise OSError(f"{len(data):,} bytes came for a range of {end - start:,}")
            return data

        return self.retried(path or ".", call) if end > start else b""

    def put(self, path: str, data: bytes) -> None:
        def call() -> None:
            if not self.fs.async_impl:  # Object stores have no folders, and would make a bucket.
                self.fs.makedirs(self.full(path).rpartition("/")[0], exist_ok=True)
            self.fs.pipe_file(self.full(path), data)

        self.retried(path or ".", call)


class RemoteTree(Tree):
    """Presents a prefix in a bucket or a repository, or one object taken as a folder that holds only it."""

    latent = True

    def __init__(self, url: str) -> None:
        self.storage = Storage(url)
        super().__init__(self.storage.name)
        self.location = url.rstrip("/")
        self._kept: dict[str, bytes] = {}
        self._kept_bytes = 0

    def _list(self) -> dict[str, int]:
        top = self.storage.entries("")
        if not top:
            raise Absent(f"{self.name}: no such directory")
        if list(top) == [""]:
            self.only = self.storage.root.rpartition("/")[2]
            return {self.only: top[""] or 0}
        sizes: dict[str, int] = {}
        folders = list(self._take("", top, sizes))
        with ThreadPoolExecutor(MOST_LISTINGS) as pool:
            while folders:
                listings = zip(folders, pool.map(self.storage.entries, folders), strict=True)
                folders = [inner for folder, found in listings for inner in self._take(folder, found, sizes)]
        return sizes

    def _take(self, folder: str, entries: dict[str, int | None], sizes: dict[str, int]) -> Iterator[str]:
        """Note the files of a listing, and yield its folders."""
        for name, size in entries.items():
            path = f"{folder}/{name}" if folder else name
            if name in ("", ".", ".."):
                continue
            if not is_part(name):
                self.left_out.append(path)
            elif size is None:
                yield path
            else:
                sizes[path] = size
        if len(sizes) > MOST_FILES:
            raise CannotJudge(f"{self.name}: more than {MOST_FILES:,} files; name one run's directory")

    def _fetch(self, path: str, start: int, end: int) -> bytes:
        try:
            return self.storage.fetch("" if self.only else path, start, end)
        except CannotJudge as error:
            self.failure = error
            raise

    def _first_range(self, path: str) -> bytes:
        """Fetch the start of a file, and keep it.

        Most files are small, and are wanted both for their digest and for what they say.
        """
        if (data := self._kept.get(path)) is None:
            data = self._fetch(path, 0, min(self.sizes[path], FIRST_RANGE))
            if self._kept_bytes < _MOST_KEPT:
                self._kept[path] = data
                self._kept_bytes += len(data)
        return data

    def _open(self, path: str) -> BinaryIO:
        return self.span(path, 0, 0)

    def ranges(self, path: str, wanted: Iterable[tuple[int, int]]) -> list[bytes]:
        """Fetch several ranges of a file.

        Ranges that lie close together share a request, and the requests go out many at once.
        """
        if self.sizes[path] <= FIRST_RANGE or self.skips(path):
            return super().ranges(path, wanted)
        wanted, joined = list(wanted), list[list[int]]()
        for start, end in sorted(wanted):
            if joined and start - joined[-1][1] <= _LARGEST_GAP:
                joined[-1][1] = max(end, joined[-1][1])
            else:
                joined.append([start, end])
        with ThreadPoolExecutor(MOST_LISTINGS) as pool:
            fetched = list(pool.map(lambda each: self._fetch(path, *each), joined))
        places = [bisect_right(joined, start, key=lambda each: each[0]) - 1 for start, _ in wanted]
        return [
            fetched[at][start - joined[at][0] : end - joined[at][0]]
            for at, (start, end) in zip(places, wanted, strict=True)
        ]

    def span(self, path: str, start: int, end: int) -> BinaryIO:
        size = self.sizes[path]
        if size <= FIRST_RANGE:
            file: BinaryIO = io.BytesIO(self._first_range(path))
            file.seek(start)
            return file

        def fetch(first: int, last: int) -> bytes:
            return (
                self._first_range(path)
                if (first, last) == (0, FIRST_RANGE)
                else self._fetch(path, first, last)
            )

        return io.BufferedReader(_Ranges(fetch, size, start, end))


class _Ranges(io.RawIOBase):
    """Reads a remote file as a seekable stream. Up to `promised`, ranges are fetched ahead of the reader,
    several at once.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, start: int, promised: int) -> None:
        self._fetch, self._size, self._position, self._promised = fetch, size, start, promised
        self._start, self._data = start, memoryview(b"")
        self._pool = ThreadPoolExecutor(RANGES_AHEAD)
        self._ahead: deque[Future[bytes]] = deque()
        self._asked = start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = max(0, offset + (0, self._position, self._size)[whence])
        if position != self._position:
            self._position, self._promised = position, 0
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not self._start <= self._position < self._start + len(self._data):
            self._data = memoryview(
                self._next_promised() if self._position < self._promised else self._next()
            )
            self._start = self._position
        part = self._data[self._position - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _next(self) -> bytes:
        """Fetch the next range.

        A reader that goes straight on gets ever larger ranges, and one that jumps a small one.
        """
        straight = self._position == self._start + len(self._data)
        length = min(max(FIRST_RANGE, 2 * len(self._data) * straight), LARGEST_RANGE)
        return self._fetch(self._position, min(self._position + length, self._size))

    def _next_promised(self) -> bytes:
        while len(self._ahead) < RANGES_AHEAD and self._asked < self._promised:
            end = min(self._asked + LARGEST_RANGE, self._promised)
            self._ahead.append(self._pool.submit(self._fetch, self._asked, end))
            self._asked = end
        return self._ahead.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        super().close()
