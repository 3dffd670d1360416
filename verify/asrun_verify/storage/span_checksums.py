"""Takes the checksums of a file's tensors from the blocks that a pass over it reads anyway."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter

from asrun_verify.storage.checksum import Checksum

Span = tuple[int, int]
"""Where a tensor's bytes begin and end in its file."""


class SpanChecksums:
    """Adds up the tensors in one run of blocks. Each thread has its own, and `joined` adds them together."""

    def __init__(self, spans: list[Span]) -> None:
        """Take the spans in the order of their bytes. They must not overlap."""
        self._spans = spans
        self._open: dict[Span, Checksum] = {}
        self._done: list[tuple[Span, int]] = []

    def add(self, block: memoryview, position: int) -> None:
        index, end = bisect_right(self._spans, position, key=itemgetter(1)), position + len(block)
        while index < len(self._spans) and (span := self._spans[index])[0] < end:
            first, checksum = max(span[0], position), self._open.setdefault(span, Checksum())
            checksum.add(block[first - position : span[1] - position], first - span[0])
            if span[1] <= end:
                self._done.append((span, self._open.pop(span).value))
            index += 1

    def parts(self) -> list[tuple[Span, int]]:
        """Return what the blocks add to the checksum of each tensor."""
        return self._done + [(span, checksum.value) for span, checksum in self._open.items()]


def joined(parts: Iterable[tuple[Span, int]]) -> dict[Span, int]:
    checksums: dict[Span, int] = {}
    for span, part in parts:
        checksums[span] = checksums.get(span, 0) ^ part
    return checksums
