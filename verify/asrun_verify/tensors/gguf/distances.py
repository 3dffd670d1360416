"""Measures a GGUF tensor against its source, and against the base that the source was trained from."""

import math
from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from asrun_schema.probe_evidence.exports import Distances, KeptUpdate
from asrun_verify.readers.tensors.elements import Values, is_numeric
from asrun_verify.tensors.difference import compare
from asrun_verify.tensors.gguf.stored import GgufSource
from asrun_verify.tensors.source import TensorSource

_SMALLEST_SCALE = 2.0**-24
"""A block's scale is a float16, so it cannot be finer than this, however small the block's values are."""
_TINY = np.float32(1e-30)
_FURTHEST = 1e9


def distances_of(found: GgufSource, expected: TensorSource) -> Distances:
    """Compare every element. Raises `Unobserved` if either tensor cannot be read."""
    wrong = 0
    if is_numeric(found.dtype) and not (wrong := compare(found, expected).wrong):
        return Distances()
    pairs = ((found.values(*each), expected.values(*each)) for each in found.ranges())
    return replace(block_distances(pairs, block_of(found), is_numeric(found.dtype)), wrong=wrong)


def block_of(tensor: GgufSource) -> int:
    """Return how many values are judged together. For plain numbers that is a row, or a whole vector."""
    if not is_numeric(tensor.dtype):
        return tensor.block_size
    return tensor.width if tensor.width > 1 else math.gcd(tensor.size, next(tensor.ranges())[1])


def block_distances(pairs: Iterable[tuple[Values, Values]], block: int, is_plain: bool = False) -> Distances:
    """Measure found values against expected ones, which come in ranges of whole blocks."""
    # A scale multiplies integers of up to 8 bits, or of 12 where parts of a block have scales of their own.
    floor = 0.0 if is_plain else _SMALLEST_SCALE * (128 if block <= 32 else 4096)
    error = norm = worst_block = worst_element = 0.0
    broken = 0
    with np.errstate(all="ignore"):
        for ours, theirs in pairs:
            found, expected = ours.reshape(-1, block), theirs.reshape(-1, block)
            apart = found - expected
            errors, norms = _dots(apart, apart), _dots(expected, expected)
            largest = _largest(expected)
            is_finite = np.isfinite(errors)
            is_blank = (_dots(found, found) == 0) & (largest > max(floor, 1e-15))
            broken += int(np.count_nonzero(~is_finite | is_blank))
            beyond = np.maximum(np.sqrt(errors) - floor * math.sqrt(block), 0)
            error += float(np.square(beyond).sum(where=is_finite, dtype="f8"))
            norm += float(norms.sum(where=is_finite, dtype="f8"))
            in_blocks = beyond / (np.sqrt(norms) + _TINY)
            in_elements = (_largest(apart) - floor) / (largest + _TINY)
            worst_block = max(worst_block, float(in_blocks.max(where=is_finite, initial=0)))
            worst_element = max(worst_element, float(in_elements.max(where=is_finite, initial=0)))
    whole = math.sqrt(error / norm) if norm else _FURTHEST * bool(error)
    whole, worst_block, worst_element = (
        _short(min(each, _FURTHEST)) for each in (whole, worst_block, worst_element)
    )
    return Distances(whole, worst_block, worst_element, broken)


def update_in(found: GgufSource, expected: TensorSource, base: TensorSource) -> KeptUpdate | None:
    """Project the file's distance from the base on the update. Return None if the tensor was not trained.

    Rounding errors point in other directions than the update, so over many values even an update that is far
    smaller than they are shows. The quantised base shows none of it.
    """
    sums = np.zeros(5)
    with np.errstate(all="ignore"):
        for start, stop in found.ranges():
            after, before = expected.values(start, stop), base.values(start, stop)
            if not np.array_equal(after, before):
                sums += _sums(found.values(start, stop), after, before, found.block_size)
    return KeptUpdate(*map(_short, sums)) if sums[0] > 0 and np.isfinite(sums).all() else None


def _sums(found: Values, after: Values, before: Values, block: int) -> list[float]:
    found, after, before = (each.reshape(-1, block) for each in (found, after, before))
    update, error = after - before, found - after
    if block == 1:  # Plain numbers are rounded in one known way, which leaves nothing to chance.
        along = _total(found - before, update)
        return [_total(update, update), along, 0.0, along, _total(error, error)]
    # A quantiser shrinks each block a little, so the part of the update that only scales it says nothing.
    update -= (_dots(update, before) / (_dots(before, before) + _TINY))[:, None] * before
    errors = _dots(error, error)
    # Values near zero all round to zero, so an update that lies mostly there is lost in a sound file too.
    step = np.sqrt(errors * np.float32(12 / block))[:, None] + np.float32(1e-12)
    plainly = (np.rint(after / step) - np.rint(before / step)) * step
    noise = (error * update).astype("f8")
    return [
        _total(update, update),
        _total(found - before, update),
        float(np.vdot(noise, noise)),
        _total(plainly, update),
        float(errors.sum(dtype="f8")),
    ]


def _dots(left: Values, right: Values) -> Values:
    products: Values = np.einsum("ij,ij->i", left, right)
    return products


def _largest(blocks: Values) -> Values:
    """Return each block's largest magnitude. numpy is slow along short rows, so they are made columns."""
    largest: Values = np.abs(blocks.T, order="C").max(axis=0)
    return largest


def _total(left: Values, right: Values) -> float:
    return float(np.vdot(left, right))


def _short(number: float) -> float:
    return float(f"{number:.3g}")
