"""Reads the header of a safetensors file."""

from typing import Annotated, BinaryIO

import msgspec

from asrun_schema.manifest import Count
from asrun_verify.errors import Damaged, Unreadable
from asrun_verify.readers.text import refuse_pointer

LARGEST_HEADER = 100_000_000  # The limit of the format's own reader.
MOST_TENSORS = 250_000
ITEM_BYTES = {
    **dict.fromkeys(["F64", "I64", "U64", "C64"], 8),
    **dict.fromkeys(["F32", "I32", "U32"], 4),
    **dict.fromkeys(["F16", "BF16", "I16", "U16"], 2),
    **dict.fromkeys(["F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "I8", "U8", "BOOL"], 1),
}


class Tensor(msgspec.Struct, frozen=True):
    """Says where a tensor's bytes lie, from the start of its file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int
    strides: tuple[int, ...] = ()
    """In elements, for one that is not in row-major order."""

    def offset(self, position: int) -> int:
        """Return the offset of the element at this place in row-major order, in bytes from `start`."""
        if not self.strides:
            return position * ITEM_BYTES[self.dtype]
        elements = 0
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            position, index = divmod(position, length)
            elements += index * stride
        return elements * ITEM_BYTES[self.dtype]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[Count, Count]


def read_header(file: BinaryIO, size: int) -> list[Tensor]:
    """List the tensors, in the order of their bytes."""
    head = file.read(128)
    refuse_pointer(head)
    length = int.from_bytes(head[:8], "little")
    if LARGEST_HEADER < length <= size - 8:
        raise Unreadable(f"its header of {length:,} bytes is over the limit of {LARGEST_HEADER:,}")
    if length > size - 8:
        raise Damaged(f"truncated or not safetensors: a header of {length:,} bytes in a file of {size:,}")
    file.seek(8)
    try:
        raw = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        if len(raw) > MOST_TENSORS:
            raise Unreadable(f"its {len(raw):,} tensors are over the limit of {MOST_TENSORS:,}")
        tensors = [
            _tensor(name, msgspec.json.decode(entry, type=_Entry), 8 + length) for name, entry in raw.items()
        ]
    except (msgspec.DecodeError, RecursionError, ValueError) as error:
        raise Damaged(f"malformed safetensors header: {error}") from None
    tensors.sort(key=lambda tensor: (tensor.start, tensor.end))
    position = 8 + length
    for tensor in tensors:
        if tensor.start != position:
            raise Damaged(f"tensor {tensor.name} overlaps another or follows a gap")
        position = tensor.end
    if position != size:
        raise Damaged(f"truncated or padded: its tensors end at byte {position:,} of {size:,}")
    return tensors


def _tensor(name: str, entry: _Entry, base: int) -> Tensor:
    start, end = entry.data_offsets
    expected = 0 if 0 in entry.shape else ITEM_BYTES.get(entry.dtype, 0)
    for extent in entry.shape:
        expected = min(expected * extent, 2**64)
    if end < start or (entry.dtype in ITEM_BYTES and expected != end - start):
        raise Damaged(f"tensor {name} has {end - start:,} bytes, which does not fit its shape and dtype")
    return Tensor(name, entry.dtype, entry.shape, base + start, base + end)
