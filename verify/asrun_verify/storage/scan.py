"""Makes one pass over files' bytes, on all cores, for their digests and what their tensors hold."""

import hashlib
import os
import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import msgspec

from asrun_schema.manifest import Chunk
from asrun_verify.errors import Unreadable
from asrun_verify.readers.tensors.safetensors import Tensor, read_header
from asrun_verify.readers.tensors.torch_files import read_state
from asrun_verify.storage.quick import LEFT_UNREAD
from asrun_verify.storage.span_checksums import Span, SpanChecksums, joined
from asrun_verify.storage.tensor_bytes import NUMPY_PAYS, finite_and_zero
from asrun_verify.storage.tree import Tree

CHUNK = 32 << 20
BLOCK = 1 << 19  # Small enough to stay in cache between the hash and the tensor scan.
SMALL = 1 << 20
"""The size up to which a file is read in one call."""
MOST_THREADS = 32
LATENT_THREADS = 8
Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all, from any thread."""

CHANGED = "it changed while it was being read"
SCRIPT_WEIGHTS = r"((final[_-]|best[_-])?(model|weights)|ckpt|checkpoint|best|last|final)\.pth?"
"""What scripts call the file of their trained model."""
_PICKLED_WEIGHTS = rf"(.*/)?(pytorch_model[^/]*\.bin|adapter_model\.bin|{SCRIPT_WEIGHTS})"


class TensorScan(msgspec.Struct):
    """Says what one tensor holds."""

    tensor: Tensor
    path: str
    finite: bool = True
    zero: bool = True
    """Whether every element is zero. The sign of a zero is ignored."""
    digest: str = ""
    """Equal for tensors with equal bytes: see `tensor_digest`."""


class FileScan(msgspec.Struct, gc=False):
    """Holds what one pass over a file found."""

    sha256: str | None = None
    """Taken only when it was configured, or the file is one chunk."""
    chunks: list[Chunk] = []
    tensors: list[TensorScan] = []
    problem: str | None = None
    """Why its bytes could not be read, or cannot be trusted."""
    skipped: bool = False
    checksums: dict[Span, int] = {}
    """Those of its tensors, by where their bytes begin and end, if they were taken in this pass."""


def tensor_digest(chunk_digests: Sequence[str]) -> str:
    """Return a tensor's digest, from those of its successive `CHUNK`s of bytes: the SHA-256, if it has just
    one.
    """
    if len(chunk_digests) == 1:
        return chunk_digests[0]
    return hashlib.sha256("".join(chunk_digests).encode()).hexdigest()


class _Job:
    """Reads one large or tensor-bearing file, in pieces that threads take in any order."""

    def __init__(self, tree: Tree, path: str, ends: Sequence[int] | None, whole: bool) -> None:
        self.tree, self.path, self.version = tree, path, tree.version(path)
        tensors = _tensors(tree, path) if shares_the_pass(path) else []
        self.result = FileScan(tensors=[TensorScan(tensor, path) for tensor in tensors])
        self.by_span = {(scan.tensor.start, scan.tensor.end): scan for scan in self.result.tensors}
        self.filled = [scan for (start, end), scan in sorted(self.by_span.items()) if end > start]
        self.is_little = False
        self.tensor_ends = [scan.tensor.end for scan in self.filled]
        own = _cuts(tree.sizes[path], [scan.tensor for scan in self.filled])
        self.ends = list(ends or own)
        self.aligned = self.ends == own
        self.whole = whole and len(self.ends) > 1
        self.digests = [""] * len(self.ends)
        self.summed: list[Span] = []
        """The tensors whose checksums are taken, in the order of their bytes."""
        self._checksums: list[tuple[Span, int]] = []

    def take_checksums(self) -> None:
        """Have the pass take the tensors' checksums too, whatever the script called their file."""
        tensors = [scan.tensor for scan in self.filled]
        if not tensors and self.path.endswith((".pt", ".pth", ".pth.tar", ".ckpt")):
            tensors = _tensors(self.tree, self.path)
        self.summed = sorted(
            {(each.start, each.end) for each in tensors if each.start < each.end <= self.ends[-1]}
        )

    def pieces(self) -> Iterator[range]:
        """Split the file into runs of chunks, each worth a task. The whole-file digest cannot be split."""
        first = 0
        for index, end in enumerate(self.ends):
            if index + 1 == len(self.ends) or (not self.whole and end - self._start(first) >= CHUNK):
                yield range(first, index + 1)
                first = index + 1

    def _start(self, index: int) -> int:
        return self.ends[index - 1] if index else 0

    def read(self, piece: range, buffer: memoryview, advance: Callable[[int], None]) -> None:
        whole, sums = hashlib.sha256() if self.whole else None, SpanChecksums(self.summed)
        try:
            position = self._start(piece[0])
            with self.tree.span(self.path, position, self.ends[piece[-1]]) as file:
                for index in piece:
                    digest = hashlib.sha256()
                    while position < self.ends[index]:
                        block = self._block(file, buffer, position, self.ends[index])
                        digest.update(block)
                        if whole:
                            whole.update(block)
                        sums.add(block, position)
                        position += len(block)
                        advance(len(block))
                    self.digests[index] = digest.hexdigest()
        except (Unreadable, OSError) as error:
            self.result.problem = str(error)
        if whole:
            self.result.sha256 = whole.hexdigest()
        self._checksums.extend(sums.parts())

    def _block(self, file: Any, buffer: memoryview, position: int, end: int) -> memoryview:
        """Read the next block, which never straddles a tensor's edge, and scan it."""
        index = bisect_right(self.tensor_ends, position)
        scan = self.filled[index] if index < len(self.filled) else None
        if scan:
            end = min(end, scan.tensor.start if position < scan.tensor.start else scan.tensor.end)
        block = buffer[: min(BLOCK, end - position)]
        if file.readinto(block) != len(block):
            raise Unreadable(CHANGED)
        if scan and position >= scan.tensor.start:
            inspect_block(scan, block, self.is_little)
        return block

    def finish(self) -> FileScan:
        result = self.result
        if self.tree.changed(self.path, self.version):
            result.problem = CHANGED
        result.chunks = [Chunk(*chunk) for chunk in zip(self.ends, self.digests, strict=True)]
        if len(self.ends) == 1:
            result.sha256 = self.digests[0] or None
        result.checksums = joined(self._checksums)
        for scan in result.tensors:
            span = scan.tensor.start, scan.tensor.end
            scan.finite, scan.zero = self.by_span[span].finite, self.by_span[span].zero  # Tied weights.
            if self.aligned:
                first, last = (bisect_right(self.ends, edge) for edge in span)
                scan.digest = tensor_digest(self.digests[first:last])
        return result


def shares_the_pass(path: str) -> bool:
    """Tell whether a file of this name has its tensors scanned while it is hashed."""
    is_pickled = path.endswith((".bin", ".pt", ".pth")) and re.fullmatch(_PICKLED_WEIGHTS, path)
    return bool(is_pickled) or path.endswith(".safetensors")


def _tensors(tree: Tree, path: str) -> list[Tensor]:
    """List the tensors of a file that are to be scanned.

    A header that cannot be read is for the weights' reader to report; the bytes are still hashed.
    """
    try:
        with tree.open(path) as file:
            tensors = (read_header if path.endswith(".safetensors") else read_state)(file, tree.sizes[path])
    except (Unreadable, OSError):
        return []
    spans = sorted({(tensor.start, tensor.end) for tensor in tensors if tensor.end > tensor.start})
    return tensors if all(one[1] <= following[0] for one, following in pairwise(spans)) else []


def _cuts(size: int, tensors: list[Tensor]) -> list[int]:
    """Choose where a file's chunks end.

    Chunks end where tensors do, so that damage is located down to the tensor.
    """
    edges = sorted({0, size, *(edge for tensor in tensors for edge in (tensor.start, tensor.end))})
    return [cut for start, end in pairwise(edges) for cut in (*range(start + CHUNK, end, CHUNK), end)] or [0]


def inspect_block(scan: TensorScan, block: memoryview, is_little: bool = False) -> None:
    """Note whether a block of a tensor is finite, and whether it is zero.

    Threads share a tensor, so each flag is only ever cleared.
    """
    finite, zero = finite_and_zero(scan.tensor.dtype, block, is_little)
    if not finite:
        scan.finite = False
    if not zero:
        scan.zero = False


def _read_small(tree: Tree, path: str, size: int) -> FileScan:
    try:
        data = tree.head(path, size + 1)
    except (Unreadable, OSError) as error:
        return FileScan(problem=str(error))
    if len(data) != size:
        return FileScan(problem=CHANGED)
    return FileScan(hashlib.sha256(data).hexdigest())


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Scanner:
    """Reads each file of a tree at most once, whoever asks."""

    def __init__(self, tree: Tree, progress: Progress | None = None) -> None:
        self.tree, self.progress = tree, progress
        self.done: dict[str, FileScan] = {}
        self.takes_checksums = False
        """Whether a pass also takes the tensors' checksums. Otherwise a check reads them again."""
        self._lock = threading.Lock()
        self._bytes = self._total = 0

    def scan(
        self, paths: Iterable[str], ends: dict[str, list[int]] | None = None, whole: bool = False
    ) -> dict[str, FileScan]:
        """Hash these files and scan their tensors, unless that was done before.

        `ends` gives a seal's own chunk ends, by path. `whole` also takes whole-file digests.
        """
        paths, ends, tree = list(paths), ends or {}, self.tree
        jobs, small = [], []
        for path in paths:
            if path in self.done and self._serves(path, ends.get(path), whole):
                continue
            if tree.quick and tree.skips(path):
                self.done[path] = FileScan(problem=LEFT_UNREAD, skipped=True)
            elif tree.sizes[path] > SMALL or path in ends or shares_the_pass(path):
                jobs.append(_Job(tree, path, ends.get(path), whole))
            else:
                small.append(path)
        is_little = sum(job.ends[-1] for job in jobs if job.filled) < NUMPY_PAYS
        for job in jobs:
            job.is_little = is_little
            if job.ends[-1] >= NUMPY_PAYS and self.takes_checksums and "checkpoint" not in job.path:
                job.take_checksums()
        self._total += sum(job.ends[-1] for job in jobs)
        self._run([(job, piece) for job in jobs for piece in job.pieces()], small)
        self.done.update((job.path, job.finish()) for job in jobs)
        return {path: self.done[path] for path in paths}

    def _serves(self, path: str, ends: list[int] | None, whole: bool) -> bool:
        """Tell whether the earlier pass answers this question too. One over a log's sealed part may not."""
        scan, size = self.done[path], self.tree.sizes[path]
        taken = [chunk.end for chunk in scan.chunks] or [size]
        if whole and not scan.sha256:
            return False
        if ends in (None, [size]) and scan.sha256:
            return taken[-1] == size
        return ends in (None, taken)

    def _run(self, pieces: list[tuple[_Job, range]], small: list[str]) -> None:
        queue, small_queue = iter(pieces), iter(small)
        failures: list[BaseException] = []

        def work(takes_small: bool) -> None:
            buffer = memoryview(bytearray(BLOCK))
            try:
                for path in small_queue if takes_small else ():
                    if not failures:
                        self.done[path] = _read_small(self.tree, path, self.tree.sizes[path])
                for job, piece in queue:
                    if not failures:
                        job.read(piece, buffer, self._advance)
            except BaseException as error:
                failures.append(error)

        # On a disk, threads only contend for the interpreter over small files, so one takes them all.
        latent = self.tree.latent
        tasks = len(pieces) + (len(small) if latent else bool(small))
        count = min(max(cores(), LATENT_THREADS * latent), MOST_THREADS, tasks)
        threads = [threading.Thread(target=work, args=(latent,)) for _ in range(count - 1)]
        for thread in threads:
            thread.start()
        work(True)
        for thread in threads:
            thread.join()
        if failures:
            raise failures[0]

    def _advance(self, count: int) -> None:
        if self.progress:
            with self._lock:
                self._bytes += count
                self.progress(self._bytes, self._total)
