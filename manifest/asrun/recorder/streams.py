"""Keeps output that nobody reads any more, as after `| head`, from changing an exit status."""

import io
import os
import sys
from contextlib import suppress
from typing import Any, TextIO


class _Pipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def forgiving(stream: TextIO | None) -> TextIO:
    """Return a standard stream that drops what cannot be delivered, or Python would try again at exit."""
    if stream is None:
        return open(os.devnull, "w", encoding="utf-8")
    if id(stream) not in (id(sys.__stdout__), id(sys.__stderr__)):
        return stream
    with suppress(BrokenPipeError):
        stream.flush()
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, "backslashreplace", line_buffering=True)
