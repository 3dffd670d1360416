"""Limits what `--quick` lets a reader have of a large file: enough for a header or an index, and no more."""

import io
from typing import Any, BinaryIO

from asrun_verify.errors import Unobserved, Unreadable

READ_LIMIT = 4 << 20
LEFT_UNREAD = "--quick left its content unread"


class Skipped(Unreadable, Unobserved):
    """Says that `--quick` left a file unread. Readers and checks both catch it, and give up as they would on
    a damaged file.
    """


class LimitedReader(io.RawIOBase):
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._left = file, READ_LIMIT

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        if len(buffer) > self._left:
            raise Skipped(LEFT_UNREAD)
        data = self._file.read(len(buffer))
        self._left -= len(data)
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()
