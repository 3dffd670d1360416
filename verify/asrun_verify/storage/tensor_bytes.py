"""Tells whether a block of a tensor's bytes is all finite, and whether it is all zero."""

import sys
from functools import cache

NUMPY_PAYS = 32 << 20
"""The bytes of tensors above which numpy's speed makes up for the time that its import takes."""

# By dtype: the bytes of an item, and the least bit pattern, sign aside, that is not finite.
_NOT_FINITE = {
    "F64": (8, 0x7FF0 << 48),
    "F32": (4, 0x7F80 << 16),
    "BF16": (2, 0x7F80),
    "F16": (2, 0x7C00),
    "F8_E5M2": (1, 0x7C),
    "F8_E4M3": (1, 0x7F),
}


def finite_and_zero(dtype: str, block: memoryview, is_little: bool = False) -> tuple[bool, bool]:
    """Tell whether a block is all finite, and whether it is all zero.

    `is_little` says that all the blocks together are too few to import numpy for. A zero has any sign.
    """
    width, least = _NOT_FINITE.get(dtype, (1, 0))
    items = block[: len(block) - len(block) % width]
    if is_little and "numpy" not in sys.modules and (known := _by_top_bytes(bytes(items), width, least)):
        return known
    return _by_union(items, width, least) or _by_maxima(items, width, least)


def _by_top_bytes(items: bytes, width: int, least: int) -> tuple[bool, bool] | None:
    """Answer from each item's top byte. Return None where that does not settle it, which healthy weights
    never cause.
    """
    if items == bytes(len(items)):
        return True, True
    if not least:
        return True, False
    kinds = items[width - 1 :: width].translate(_kinds(least >> 8 * (width - 1)))
    return (True, False) if b"n" in kinds and b"!" not in kinds else None


@cache
def _kinds(least: int) -> bytes:
    """Make a table that translates each top byte as `0`, `n` for a number that is not zero, or `!` for what
    may not be finite.
    """
    return (b"0" + b"n" * (least - 1) + b"!" * (128 - least)) * 2


def _by_union(items: memoryview, width: int, least: int) -> tuple[bool, bool] | None:
    """Answer in one pass where the items' bits together spell a finite number, as when all are under 2.
    Otherwise return None.
    """
    import numpy as np

    whole = len(items) - len(items) % 8
    bits = int(np.bitwise_or.reduce(np.frombuffer(items[:whole], "<u8"))) | int.from_bytes(
        items[whole:], "little"
    )
    if not least:
        return True, not bits
    for half in (32, 16, 8):
        bits |= bits >> half if half >= 8 * width else 0
    bits &= (1 << (8 * width - 1)) - 1
    return (True, not bits) if bits < least else None


def _by_maxima(items: memoryview, width: int, least: int) -> tuple[bool, bool]:
    """Answer from two integer maxima, at a tenth of the cost of converting to floats."""
    import numpy as np

    positive = int(np.frombuffer(items, f"<i{width}").max())
    negative = int(np.frombuffer(items, f"<u{width}").max()) - (1 << (8 * width - 1))
    return max(positive, negative) < least, False
