"""Reads a GGUF file's header, and the arrays that it holds."""

import math
import struct
from functools import cache
from typing import Any, BinaryIO, NamedTuple

from asrun_verify.errors import Damaged, Unreadable

_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_TEXT, _ARRAY = 8, 9
_MOST_ITEMS, _LONGEST_TEXT, _MOST_AXES = 5_000_000, 1 << 26, 8


class GgufType(NamedTuple):
    """A type in which llama.cpp stores a tensor. For one that is unknown, a block has no bytes."""

    name: str
    block: int = 1
    """How many values are stored together."""
    block_bytes: int = 0


@cache
def known_types() -> dict[int, GgufType]:
    """Return the types that llama.cpp's `gguf` package knows, by their numbers."""
    try:
        import gguf
    except ImportError:
        raise Unreadable("llama.cpp's `gguf` package is not installed") from None
    return {kind.value: GgufType(kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}


class GgufTensor(NamedTuple):
    shape: tuple[int, ...]
    """In torch's order."""
    type: GgufType
    start: int


class GgufArray(NamedTuple):
    """Says where the items of an array lie, such as the vocabulary. `read_array` reads them."""

    kind: int
    length: int
    start: int


class GgufHeader(NamedTuple):
    values: dict[str, Any]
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
        array = GgufArray(self.number("I"), self.count(), self._file.tell())
        self.items(array)
        return array

    def items(self, array: GgufArray) -> list[Any]:
        if array.kind in _SCALARS:
            layout = f"<{array.length}{_SCALARS[array.kind]}"
            return list(struct.unpack(layout, self.take(struct.calcsize(layout))))
        return [self.value(array.kind, is_item=True) for _ in range(array.length)]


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
        stored = known_types().get(kind, GgufType(f"type {kind}"))
        if name in header.tensors:
            raise Damaged(f"it lists {name} twice")
        if (shape[-1] if shape else 1) % stored.block:
            raise Damaged(f"the rows of {name} do not divide into blocks of {stored.name}")
        header.tensors[name] = GgufTensor(shape, stored, start + offset)
        if start + offset + math.prod(shape) // stored.block * stored.block_bytes > size:
            raise Damaged(f"it is cut short, before the end of {name}")
    return header


def read_array(file: BinaryIO, array: GgufArray) -> list[Any]:
    file.seek(array.start)
    return _Reader(file).items(array)
