"""Takes a checksum of a tensor's bytes that can be put together from those of its parts.

It is a cyclic redundancy check of 73 bits. The bytes, in row-major order, are read as a polynomial over the
bits, and the checksum is its remainders by two fixed polynomials. So every bit counts, and so does its place:
flipped signs and swapped rows change it. The checksum of a whole is the exclusive or of those of its parts,
each `shifted` to its place. That lets ranks take theirs apart, and lets stacked tensors be saved one by one.

Each of the two polynomials divides `x ** period - 1`. The data can therefore first be folded onto that many
words by exclusive or, which numpy and every accelerator do at the speed of memory. It guards against faults,
and not against a forger: that is the job of the seal's SHA-256.
"""

from functools import cache
from typing import Any

PERIODS = (2089, 2113)
"""The numbers of 64-bit words onto which the data is folded. Both are prime."""
WORD = 8
_DIVISORS = (0x22B65959, 0x1BDD54E5577B)
_LOW_BITS = _DIVISORS[0].bit_length() - 1
_SHORT = 1 << 14
"""Up to this many bytes are folded faster as a Python integer than by numpy."""


class Checksum:
    """Adds up the bytes of one tensor, in any order."""

    def __init__(self) -> None:
        self._short = 0
        self._folds: list[Any] = []

    def add(self, data: bytes | memoryview, offset: int) -> None:
        """Add the bytes that begin at this offset in the tensor."""
        if len(data) <= _SHORT:
            self._short ^= shifted(_remainders([int.from_bytes(data, "little")] * 2), offset)
            return
        import numpy as np

        if offset % WORD or len(data) % WORD:
            data = b"".join([bytes(offset % WORD), data, bytes(-(offset + len(data)) % WORD)])
        words = np.frombuffer(data, "<u8")
        for index, period in enumerate(PERIODS):
            whole = len(words) - len(words) % period
            folded = np.bitwise_xor.reduce(words[:whole].reshape(-1, period), axis=0)
            folded[: len(words) - whole] ^= words[whole:]
            self.add_folded(index, folded, offset // WORD)

    def add_folded(self, index: int, folded: Any, first_word: int) -> None:
        """Add words that were folded onto the period of that index, as on a device. Add both periods."""
        import numpy as np

        self._folds = self._folds or [np.zeros(period, "<u8") for period in PERIODS]
        fold, turn = self._folds[index], first_word % PERIODS[index]
        fold[turn:] ^= folded[: len(fold) - turn]
        fold[:turn] ^= folded[len(fold) - turn :]

    @property
    def value(self) -> int:
        if not self._folds:
            return self._short
        return self._short ^ _remainders([int.from_bytes(fold.tobytes(), "little") for fold in self._folds])


def checksum_of(data: bytes | memoryview) -> int:
    checksum = Checksum()
    checksum.add(data, 0)
    return checksum.value


def shifted(checksum: int, offset: int) -> int:
    """Return what some bytes add to the checksum of a tensor in which they begin at this offset."""
    if not offset:
        return checksum
    parts = checksum & ((1 << _LOW_BITS) - 1), checksum >> _LOW_BITS
    return _remainders([part << (8 * offset % period) for part, period in zip(parts, PERIODS, strict=True)])


def _remainders(polynomials: list[int]) -> int:
    low, high = map(_remainder, polynomials, PERIODS, _DIVISORS)
    return high << _LOW_BITS | low


def _remainder(bits: int, period: int, divisor: int) -> int:
    while bits >> period:
        half = -(-bits.bit_length() // (2 * period)) * period
        bits = (bits >> half) ^ (bits & ((1 << half) - 1))
    degree, table, remainder = divisor.bit_length() - 1, _multiples(divisor), 0
    for byte in bits.to_bytes(-(-bits.bit_length() // 8), "big"):
        remainder = remainder << 8 | byte
        remainder ^= table[remainder >> degree]
    return remainder


@cache
def _multiples(divisor: int) -> dict[int, int]:
    """Give, for each value of the eight bits above a remainder, the multiple of the divisor that has them."""
    multiples = [0]
    for bit in range(8):
        multiples += [each ^ (divisor << bit) for each in multiples]
    return {each >> (divisor.bit_length() - 1): each for each in multiples}
