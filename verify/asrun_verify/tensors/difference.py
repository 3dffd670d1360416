"""Compares every element of a tensor with the value that is expected, one block at a time.

An element is right if rounding explains its distance: that of the type in which it is stored, and that of
a 16-bit type in which the program that wrote it may have loaded the model.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np

from asrun_verify.errors import Unobserved
from asrun_verify.readers.tensors.elements import EPSILON, Values, half_step, rounded
from asrun_verify.tensors.source import Block, TensorSource

LOADING_TYPES = ("BF16", "F16")
_LEAST_EPSILON = EPSILON["F16"]
"""A GPU may multiply float32 matrices in TF32, which is as coarse as float16."""
_TINY = np.float32(2.0**-126)
"""Smaller numbers may be flushed to zero."""


@dataclass
class Difference:
    """Sums up how the found values differ from the expected ones, and from a base's where there is one."""

    elements: int = 0
    wrong: int = 0
    """The number of elements that are further from the expected value than rounding explains."""
    error: float = 0.0
    """The squared norm of found minus expected."""
    norm: float = 0.0
    """The squared norm of the expected values. It may leave out blocks that are equal."""
    update: float = 0.0
    """The squared norm of the update, which is expected minus base."""
    along: float = 0.0
    """The dot product of found minus base with the update."""
    moved: int = 0
    """The number of elements that differ from the base's."""
    not_finite: int = 0
    """The number of wrong elements that are, or should be, NaN or infinite. The norms leave them out."""
    through: str | None = None
    """The 16-bit type that the values went through, if only that explains them."""

    @property
    def survived(self) -> float | None:
        """Return the share of the update that the found values hold: 0 for the base, and 1 for all of it.

        This is a projection on the update, so rounding noise, which points elsewhere, does not count.
        """
        return self.along / self.update if self.update else None


def total(differences: Iterable[Difference]) -> Difference:
    """Add up the differences of several tensors."""
    each = list(differences)
    sums = {
        f.name: sum(getattr(one, f.name) for one in each) for f in fields(Difference) if f.name != "through"
    }
    return Difference(**sums, through=next((one.through for one in each if one.through), None))


def compare(found: TensorSource, expected: TensorSource, base: TensorSource | None = None) -> Difference:
    """Compare two tensors with as many elements, in row-major order. Raises `Unobserved`.

    With `base`, or if `expected` is a base plus an adapter, also measure how much of the update was kept.
    """
    if found.size != expected.size or (base is not None and base.size != found.size):
        raise Unobserved(f"{found.name} has the shape {list(found.shape)}, not {list(expected.shape)}")
    with np.errstate(all="ignore"):
        direct = _measure(found, expected, base, None)
        return (_after_loading(found, expected, base) if direct.wrong else None) or direct


def is_equal(found: TensorSource, expected: TensorSource) -> bool:
    """Tell whether rounding explains every element. This stops at the first block in which it does not."""
    return found.size == expected.size and not wrong_at_first(found, expected)


def wrong_at_first(found: TensorSource, expected: TensorSource) -> int:
    """Count the elements that rounding does not explain, in the first block that has any."""
    with np.errstate(all="ignore"):
        wrong = _measure(found, expected, None, None, stop_early=True).wrong
        return 0 if wrong and _after_loading(found, expected, None) else wrong


def _after_loading(
    found: TensorSource, expected: TensorSource, base: TensorSource | None
) -> Difference | None:
    """Measure against the expected values as a 16-bit type leaves them, if one explains every element."""
    for dtype in LOADING_TYPES if found.dtype in EPSILON else ():
        loaded = _measure(found, expected.loaded_as(dtype), base, dtype, stop_early=True)
        # Where loading cast nothing, coarser arithmetic may blur an update, and does not excuse its absence.
        is_the_base = loaded.update and not loaded.moved and dtype == expected.dtype
        if not loaded.wrong and not is_the_base:
            return loaded
    return None


def _measure(
    found: TensorSource,
    expected: TensorSource,
    base: TensorSource | None,
    through: str | None,
    stop_early: bool = False,
) -> Difference:
    result = Difference(found.size, through=through)
    same_type = base is None and found.dtype == expected.dtype
    for start, stop in found.ranges():
        if same_type and (theirs := expected.stored_bytes(start, stop)) is not None:
            ours = found.stored_bytes(start, stop)
            if ours == theirs:
                continue
            if ours is not None and found.dtype not in EPSILON:  # Integers do not all fit in float32.
                item = f"V{len(ours) // (stop - start)}"
                result.wrong += int(
                    np.count_nonzero(np.frombuffer(ours, item) != np.frombuffer(theirs, item))
                )
                continue
        block = expected.block(start, stop)
        if base is not None:
            before = block.values if base is expected else base.values(start, stop)
            block = block._replace(base=rounded(before, through) if through else before)
        values = np.ascontiguousarray(found.values(start, stop))
        if stop_early and block.base is None and np.array_equal(values, block.values):
            continue
        _add_block(result, found, start, values, block)
        if stop_early and result.wrong:
            break
    return result


def _add_block(result: Difference, found: TensorSource, start: int, values: Values, block: Block) -> None:
    error = values - block.values
    if not math.isfinite(squared := _dot(error, error)):
        values, block = _without_non_finite(result, values, block)
        error = values - block.values
        squared = _dot(error, error)
    result.error += squared
    result.norm += _dot(block.values, block.values)
    if block.base is not None:
        update = block.values - block.base
        size = _dot(update, update)
        result.update += size
        result.along += size + _dot(error, update)
        result.moved += int(np.count_nonzero(values != block.base))
    result.wrong += _count_wrong(found, start, values, np.abs(error, out=error), block, result.through)


def _without_non_finite(result: Difference, values: Values, block: Block) -> tuple[Values, Block]:
    """Count the infinities and NaNs that were not expected, and put zeros for all of them.

    A mask may hold infinities, and is right if it keeps them.
    """
    odd = ~(np.isfinite(values) & np.isfinite(block.values))
    kept = (values == block.values) | (np.isnan(values) & np.isnan(block.values))
    unexpected = int(np.count_nonzero(odd & ~kept))
    result.wrong += unexpected
    result.not_finite += unexpected
    zero = np.float32(0)
    base = None if block.base is None else np.where(odd | ~np.isfinite(block.base), zero, block.base)
    return np.where(odd, zero, values), block._replace(values=np.where(odd, zero, block.values), base=base)


def _count_wrong(
    found: TensorSource, start: int, values: Values, distance: Values, block: Block, through: str | None
) -> int:
    allowed = found.rounding(start, values)
    if through:
        # Values that went through a coarser type still lie on its grid, so no other value is explained by it.
        distance[np.abs(values - rounded(values, through)) > allowed] = np.inf
        if block.operands and through != found.dtype:
            allowed += half_step(values, through)
    beyond = np.flatnonzero(distance > allowed)
    if not len(beyond):
        return 0
    allowed = allowed[beyond] + _TINY
    if block.operands:
        types = (dtype for dtype in (through, found.dtype) if dtype in LOADING_TYPES)
        epsilon = max(_LEAST_EPSILON, block.epsilon, *(EPSILON[str(dtype)] for dtype in types))
        allowed += block.operands(beyond) * np.float32(2 * epsilon) + 4 * half_step(values[beyond], "F32")
    return int(np.count_nonzero(~(distance[beyond] <= allowed)))


def _dot(left: Values, right: Values) -> float:
    """Multiply in float32, and again in float64 if that overflows."""
    product = float(np.dot(left, right))
    return product if math.isfinite(product) else float(np.dot(left.astype("f8"), right.astype("f8")))
