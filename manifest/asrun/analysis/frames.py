"""Says where a running frame stands, in a form that outlives the frame."""

import itertools
import os
import sys
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType, SimpleNamespace
from typing import NamedTuple

from asrun.recorder.user_code import is_users_file


def place(path: str, line: int | None) -> str:
    """Name a line as messages show it: `train.py:12`."""
    return f"{os.path.basename(path)}:{line}"


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frame, and then each of its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def is_users_code(code: CodeType) -> bool:
    return is_users_file(code.co_filename)


class Instruction(NamedTuple):
    """The instruction that a frame was running. Unlike the frame, it keeps no variable alive."""

    code: CodeType
    offset: int
    line: int

    @classmethod
    def of(cls, frame: FrameType) -> "Instruction":
        return cls(frame.f_code, frame.f_lasti, frame.f_lineno)

    @property
    def place(self) -> str:
        return place(self.code.co_filename, self.line)

    def end_of_expression(self) -> tuple[int | None, int | None]:
        """Return the line and the column at which the expression ends that this instruction computes."""
        if sys.version_info >= (3, 11):
            positions = itertools.islice(self.code.co_positions(), self.offset // 2, None)
            _, line, _, column = next(positions, (None,) * 4)
        else:
            from executing import Source  # Python 3.10 keeps no columns.

            frame = SimpleNamespace(f_code=self.code, f_lasti=self.offset, f_lineno=self.line, f_globals={})
            with warnings.catch_warnings():  # It compiles the file again, which would repeat its warnings.
                warnings.simplefilter("ignore", SyntaxWarning)
                node = Source.executing(frame).node
            line, column = getattr(node, "end_lineno", None), getattr(node, "end_col_offset", None)
        return line, column
