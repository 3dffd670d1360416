"""Lists the ways in which llama.cpp's converter arranges a tensor, as far as they give a wanted shape."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from asrun_schema.probe_evidence.exports import Change
from asrun_verify.readers.tensors.elements import Values, half_step
from asrun_verify.tensors.source import BLOCK_ELEMENTS, Block, InMemory, Positions, TensorSource
from asrun_verify.tensors.views import Joined, Mapped, Reordered, Stretch, item_of, slice_of, transposed


class Layout(NamedTuple):
    """What a GGUF tensor would hold if it was made in one way."""

    values: TensorSource
    changes: tuple[Change, ...] = ()
    part: tuple[int, int] = (0, 0)
    """For one part of a tensor that was split: the number of groups that were cut, and where in each."""


class Wanted(NamedTuple):
    """What is known of a GGUF tensor before its values are read."""

    shape: tuple[int, ...]
    head_sizes: Sequence[int] = ()
    heads: int = 1
    tokens: int | None = None
    """If it has a row for each token, the number of rows that are no padding."""


class Computed(TensorSource):
    """A tensor that another library computes too, and so gets with other rounding errors."""

    def __init__(self, inner: TensorSource, dtype: str = "F32") -> None:
        """`dtype` is the coarsest type in which that library may have computed it."""
        super().__init__(inner.name, inner.shape, dtype)
        self._inner = inner

    def rows(self, first: int, stop: int) -> Values:
        return self._inner.rows(first, stop)

    def block(self, start: int, stop: int) -> Block:
        values = np.ascontiguousarray(self.values(start, stop))
        sizes = np.maximum(np.abs(values), half_step(values, self.dtype) * np.float32(2**10))
        return Block(values, operands=lambda places: sizes[places])


class _Picked(TensorSource):
    """Some of the rows of a tensor, in rising order."""

    def __init__(self, inner: TensorSource, picked: Positions) -> None:
        super().__init__(inner.name, (len(picked), inner.width), inner.dtype)
        self._inner, self._picked = inner, picked

    def rows(self, first: int, stop: int) -> Values:
        wanted, pieces = self._picked[first:stop], []
        for near in np.split(wanted, np.flatnonzero(np.diff(wanted) * self.width > BLOCK_ELEMENTS) + 1):
            lowest = int(near.min())
            pieces.append(self._inner.rows(lowest, int(near.max()) + 1)[near - lowest])
        return np.concatenate(pieces)


def _axes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1) or (1,)


def _swapped(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def layouts_of(source: TensorSource, wanted: Wanted) -> Iterator[Layout]:
    """Yield the layouts of one tensor that have the wanted shape, the commonest first."""
    have, shape = _axes(source.shape), _axes(wanted.shape)
    plain = source if source.shape == have else Stretch(source, have)
    if have == shape:
        yield Layout(source)
        yield from _reordered(plain, wanted)
    if len(have) in (2, 3) and _swapped(have) == shape:
        yield Layout(transposed(plain), ("transposed",))
    if have != shape and source.size == np.prod(shape):
        yield Layout(source, ("reshaped",))
    if len(have) == 1 and have == shape:
        yield Layout(Mapped(source, lambda values: values + np.float32(1)), ("plus one",))
    if have == shape and source.size <= BLOCK_ELEMENTS * 2:
        yield Layout(Computed(Mapped(source, _minus_exponential)), ("exponent",))
    if wanted.tokens is None:
        yield from _parts(plain, shape, wanted.heads)
    elif have != shape and have[1:] == shape[1:] and shape[0] >= min(wanted.tokens, have[0]):
        yield Layout(_resized(plain, shape), ("resized",))


def _minus_exponential(values: Values) -> Values:
    with np.errstate(over="ignore"):
        return -np.exp(values)


def _reordered(source: TensorSource, wanted: Wanted) -> Iterator[Layout]:
    """Yield the orders of rows within and between attention heads."""
    rows = np.arange(source.height)
    for size in wanted.head_sizes if len(source.shape) <= 2 else ():
        if size > 2 and size % 2 == 0 and source.height % size == 0:
            yield Layout(
                Reordered(source, rows.reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()), ("paired",)
            )
        if source.height > 3 * size and source.height % (3 * size) == 0:
            # Each head's query, key and value become all the queries, all the keys and all the values.
            thirds = [_Picked(source, rows.reshape(-1, 3, size)[:, third].ravel()) for third in range(3)]
            yield Layout(Joined(source.name, thirds, source.shape), ("regrouped",))


def _resized(source: TensorSource, shape: tuple[int, ...]) -> TensorSource:
    if shape[0] < source.shape[0]:
        return slice_of(source, 0, shape[0])
    zeros = np.zeros((shape[0] - source.shape[0], *shape[1:]), np.float32)
    return Joined(source.name, [source, InMemory(source.name, zeros)], shape)


def _parts(source: TensorSource, shape: tuple[int, ...], heads: int) -> Iterator[Layout]:
    """Yield the parts into which a fused tensor is split, with either of them transposed or not."""
    if not np.prod(shape) < source.size <= 64 * np.prod(shape):
        return
    yield from _cuts(source, shape, heads, ("split",), lambda part: part)
    if len(source.shape) == 3:
        yield from _cuts(transposed(source), shape, heads, ("split", "transposed"), lambda part: part)
    elif len(shape) == 3:
        yield from _cuts(source, _swapped(shape), heads, ("split", "transposed"), transposed)


def _cuts(
    source: TensorSource,
    shape: tuple[int, ...],
    heads: int,
    changes: tuple[Change, ...],
    finish: Callable[[TensorSource], TensorSource],
) -> Iterator[Layout]:
    """Cut the same rows out of each group: the whole tensor, an expert, a head, or a pair of rows."""
    if source.width != (shape[-1] if len(shape) > 1 else 1):
        return
    height = int(np.prod(shape)) // source.width
    for groups in dict.fromkeys([1, shape[0] if len(shape) == 3 else 1, heads, height]):
        if height % groups or source.height % groups:
            continue
        each, taken = source.height // groups, height // groups
        for offset in dict.fromkeys([0, each - taken, each - 2 * taken, taken]):
            if 0 <= offset <= each - taken:
                picked = np.arange(source.height).reshape(groups, each)[:, offset : offset + taken].ravel()
                yield Layout(finish(Stretch(_Picked(source, picked), shape)), changes, (groups, offset))


def fused(parts: Sequence[TensorSource], wanted: Wanted) -> Iterator[Layout]:
    """Yield the rows of several tensors one after another. In stacks, that is done within each expert."""
    if sum(part.size for part in parts) != np.prod(wanted.shape):
        return
    if len({(part.width, part.shape[:-2]) for part in parts}) == 1:
        if len(parts[0].shape) == 3:
            parts = [item_of(part, index) for index in range(parts[0].shape[0]) for part in parts]
        yield Layout(Joined(parts[0].name, parts, wanted.shape), ("fused",))
