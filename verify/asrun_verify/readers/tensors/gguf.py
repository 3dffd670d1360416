"""Reads a GGUF file's header, and the first values of a tensor."""

import math
import struct
from typing import Any, BinaryIO, NamedTuple

from asrun_verify.errors import Damaged, Unreadable

HEAD = 32
"""How many values of a matrix stand for it: one block of the simplest quantised types."""
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_TEXT, _ARRAY = 8, 9
_MOST_ITEMS, _LONGEST_TEXT, _MOST_AXES = 5_000_000, 1 << 26, 8
# By llama.cpp's number for a type: its name, and the values and bytes of a block.
_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
}


class GgufTensor(NamedTuple):
    shape: tuple[int, ...]
    """In torch's order."""
    type: str
    start: int
    block: int
    block_bytes: int


class GgufHeader(NamedTuple):
    values: dict[str, Any]
    """Without the arrays, such as the vocabulary."""
    tensors: dict[str, GgufTensor]


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def take(self, count: int) -> bytes:
        if count > _LONGEST_TEXT or len(data := self._file.read(count)) != count:
            raise Damaged("its header is cut short, or malformed")
        return data

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, code: str = "Q", most: int = _MOST_ITEMS) -> int:
        if (count := int(self.number(code))) > most:
            raise Damaged(f"its header counts {count:,} of something, which is over the limit")
        return count

    def value(self, kind: int, is_item: bool = False) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _TEXT:
            return self.take(self.number("Q")).decode("utf-8", "replace")
        if kind != _ARRAY or is_item:
            raise Unreadable("its header has a kind of value that asrun does not know")
        inner, count = self.number("I"), self.count()
        if inner in _SCALARS:
            self.take(count * struct.calcsize(_SCALARS[inner]))
        for _ in range(0 if inner in _SCALARS else count):
            self.value(inner, is_item=True)
        return None


def read_header(file: BinaryIO, size: int) -> GgufHeader:
    reader = _Reader(file)
    if reader.take(4) != b"GGUF":
        raise Damaged("it does not begin as a GGUF file does")
    if (version := reader.number("I")) not in (2, 3):
        raise Unreadable(f"asrun reads little-endian GGUF of versions 2 and 3, and this says {version}")
    tensors, keys = reader.count(), reader.count()
    values = {reader.value(_TEXT): reader.value(reader.number("I")) for _ in range(keys)}
    rows = []
    for _ in range(tensors):
        name = reader.value(_TEXT)
        shape = tuple(reader.number("Q") for _ in range(reader.count("I", _MOST_AXES)))[::-1]
        rows.append((name, shape, reader.number("I"), reader.number("Q")))
    alignment = values.get("general.alignment")
    start = file.tell() + -file.tell() % (alignment if type(alignment) is int and alignment > 0 else 32)
    header = GgufHeader(values, {})
    for name, shape, kind, offset in rows:
        title, block, block_bytes = _TYPES.get(kind, (f"type {kind}", 1, 0))
        header.tensors[name] = GgufTensor(shape, title, start + offset, block, block_bytes)
        if start + offset + math.prod(shape) // block * block_bytes > size:
            raise Damaged(f"it is cut short, before the end of {name}")
    return header


def head_of(file: BinaryIO, tensor: GgufTensor) -> list[float]:
    """Return a tensor's first values. There are none for a quantised type, unless llama.cpp's `gguf` package
    is installed to decode it.
    """
    import numpy as np

    file.seek(tensor.start)
    data = file.read(-(-min(HEAD, math.prod(tensor.shape)) // tensor.block) * tensor.block_bytes)
    values: Any
    if tensor.type == "BF16":
        values = (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    elif tensor.type in ("F32", "F16"):
        values = np.frombuffer(data, f"<f{tensor.block_bytes}")
    elif tensor.type == "Q8_0" and len(data) == tensor.block_bytes:
        values = np.frombuffer(data[2:], "i1") * float(np.frombuffer(data[:2], "<f2")[0])
    else:
        try:
            import gguf

            values = gguf.dequantize(np.frombuffer(data, "u1"), gguf.GGMLQuantizationType[tensor.type])
        except (ImportError, KeyError, NotImplementedError, ValueError):
            return []
    return [float(each) for each in values[:HEAD]]
