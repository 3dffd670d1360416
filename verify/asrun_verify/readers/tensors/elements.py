"""Reads a stored tensor's elements as numbers, a block at a time."""

from collections.abc import Iterator
from functools import cache
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from asrun_verify.errors import Unreadable
from asrun_verify.readers.tensors.safetensors import ITEM_BYTES, Tensor

Values = NDArray[np.float32]
ELEMENTS = 1 << 18
EPSILON = {
    "F64": 2.0**-23,
    "F32": 2.0**-23,
    "F16": 2.0**-10,
    "BF16": 2.0**-7,
    "F8_E4M3": 2.0**-3,
    "F8_E5M2": 0.25,
}
"""The spacing of values just above 1, for each dtype that can be read. F64 is read as F32."""
_SMALLEST_NORMAL = {"F16": 2.0**-14, "F8_E4M3": 2.0**-6, "F8_E5M2": 2.0**-14}
_INTEGERS = {
    "BOOL": "u1",
    **{f"{sign.upper()}{8 * size}": f"<{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)},
}


def blocks(file: BinaryIO, tensor: Tensor, elements: int = ELEMENTS) -> Iterator[Values]:
    size = elements * ITEM_BYTES[tensor.dtype]
    for start in range(tensor.start, tensor.end, size):
        file.seek(start)
        data = file.read(min(size, tensor.end - start))
        if len(data) != min(size, tensor.end - start):
            raise Unreadable("it changed while it was being read")
        yield decoded(data, tensor.dtype)


def whole(file: BinaryIO, tensor: Tensor) -> Values:
    return np.concatenate([np.zeros(0, np.float32), *blocks(file, tensor)]).reshape(tensor.shape)


def is_numeric(dtype: str) -> bool:
    """Tell whether elements of this dtype can be read as numbers."""
    return dtype in EPSILON or dtype in _INTEGERS


def decoded(data: bytes, dtype: str) -> Values:
    """Return stored elements as float32."""
    if dtype == "BF16":
        # Each is the upper half of a float32. Widening them into words that begin two bytes late puts them
        # there in one pass, with zeros between.
        halves = np.empty(len(data) + 1, "<u2")
        halves[0] = 0
        halves[1:].view("<u4")[:] = np.frombuffer(data, "<u2")
        return halves[:-1].view("<f4")
    if dtype in _INTEGERS:
        return np.frombuffer(data, _INTEGERS[dtype]).astype(np.float32)
    if dtype.startswith("F8"):
        return _byte_values(dtype)[np.frombuffer(data, np.uint8)]
    return np.frombuffer(data, f"<f{ITEM_BYTES[dtype]}").astype(np.float32, copy=False)


@cache
def _byte_values(dtype: str) -> Values:
    codes = np.arange(256)
    if dtype == "F8_E5M2":  # The upper byte of a float16.
        return (codes << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    exponent, fraction = (codes >> 3) & 15, (codes & 7) / 8
    size = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    return np.where(codes & 127 == 127, np.nan, np.where(codes & 128, -size, size)).astype(np.float32)


def rounded(values: Values, dtype: str) -> Values:
    """Return what a cast to a 16-bit dtype leaves of the values. Other dtypes leave them as they are."""
    if dtype == "BF16":
        bits = values.view(np.uint32)
        return ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16 << 16).astype(np.uint32).view(np.float32)
    return values.astype(np.float16).astype(np.float32) if dtype == "F16" else values


def half_step(values: Values, dtype: str) -> Values:
    """Return the most by which rounding to a dtype can have moved each value: half the spacing there."""
    if dtype not in EPSILON:
        return np.zeros_like(values)
    powers = (values.view(np.uint32) & 0x7F800000).view(np.float32)
    if dtype in _SMALLEST_NORMAL:
        np.maximum(powers, np.float32(_SMALLEST_NORMAL[dtype]), out=powers)
    powers *= np.float32(EPSILON[dtype] / 2)
    return powers
