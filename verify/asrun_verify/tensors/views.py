"""Presents tensors in another arrangement, without reading them: cut, joined, reordered or transposed."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from asrun_verify.readers.tensors.elements import Values
from asrun_verify.tensors.source import Block, Positions, TensorSource

_BAND_ELEMENTS = 1 << 23
"""How much of a transposed matrix is held at a time. Each such band costs one reading of the matrix."""


class Stretch(TensorSource):
    """The elements of a tensor from `offset` on, in another shape: one expert of a stack, or a reshape."""

    def __init__(self, inner: TensorSource, shape: Iterable[int], offset: int = 0) -> None:
        super().__init__(inner.name, shape, inner.dtype)
        self._inner, self._offset = inner, offset

    def rows(self, first: int, stop: int) -> Values:
        return self.values(first * self.width, stop * self.width).reshape(stop - first, self.width)

    def values(self, start: int, stop: int) -> Values:
        return self._inner.values(self._offset + start, self._offset + stop)

    def block(self, start: int, stop: int) -> Block:
        return self._inner.block(self._offset + start, self._offset + stop)

    def rounding(self, start: int, values: Values) -> Values:
        return self._inner.rounding(self._offset + start, values)

    def stored_bytes(self, start: int, stop: int) -> bytes | None:
        return self._inner.stored_bytes(self._offset + start, self._offset + stop)

    def loaded_as(self, dtype: str) -> TensorSource:
        return Stretch(self._inner.loaded_as(dtype), self.shape, self._offset)


def slice_of(tensor: TensorSource, first: int, stop: int) -> TensorSource:
    """Return `tensor[first:stop]`."""
    each = tensor.size // max(tensor.shape[0], 1)
    return Stretch(tensor, (stop - first, *tensor.shape[1:]), first * each)


def item_of(stack: TensorSource, index: int) -> TensorSource:
    """Return `stack[index]`, such as one expert's matrix."""
    return Stretch(stack, stack.shape[1:], index * (stack.size // stack.shape[0]))


class Joined(TensorSource):
    """The elements of several tensors, one tensor after another, in the given shape."""

    def __init__(self, name: str, parts: Sequence[TensorSource], shape: Iterable[int]) -> None:
        super().__init__(name, shape, parts[0].dtype)
        self._parts, self._starts = parts, [0, *accumulate(part.size for part in parts)]

    def rows(self, first: int, stop: int) -> Values:
        pieces = [part.values(*span) for part, span in self._spans(first * self.width, stop * self.width)]
        return np.concatenate([np.zeros(0, np.float32), *pieces]).reshape(stop - first, self.width)

    def block(self, start: int, stop: int) -> Block:
        blocks = [part.block(*span) for part, span in self._spans(start, stop)]
        if len(blocks) == 1:
            return blocks[0]
        values = np.concatenate([each.values for each in blocks])
        if all(each.base is None for each in blocks):
            return Block(values)

        def operands(places: Positions) -> Values:
            sizes = (
                each.operands(np.arange(len(each.values))) if each.operands else np.zeros_like(each.values)
                for each in blocks
            )
            return np.concatenate(list(sizes))[places]

        base = np.concatenate([each.values if each.base is None else each.base for each in blocks])
        return Block(values, base, operands, max(each.epsilon for each in blocks))

    def _spans(self, start: int, stop: int) -> Iterator[tuple[TensorSource, tuple[int, int]]]:
        """Yield the parts that a range of elements runs through, each with its own range."""
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            offset, until = self._starts[index], min(stop, self._starts[index + 1])
            yield self._parts[index], (start - offset, until - offset)
            start = until

    def loaded_as(self, dtype: str) -> TensorSource:
        return Joined(self.name, [part.loaded_as(dtype) for part in self._parts], self.shape)


def stacked(name: str, parts: Sequence[TensorSource]) -> TensorSource:
    """Stack tensors of one shape along a new first axis, as experts are."""
    return Joined(name, parts, (len(parts), *parts[0].shape))


class Reordered(TensorSource):
    """A tensor whose row `i` is the row `order[i]` of another. Rows that are neighbours should stay near."""

    def __init__(self, inner: TensorSource, order: Positions) -> None:
        super().__init__(inner.name, inner.shape, inner.dtype)
        self._inner, self._order = inner, order

    def rows(self, first: int, stop: int) -> Values:
        wanted = self._order[first:stop]
        lowest = int(wanted.min())
        return self._inner.rows(lowest, int(wanted.max()) + 1)[wanted - lowest]


class Mapped(TensorSource):
    """A tensor with a function applied to each of its elements, such as a norm's weight plus one."""

    def __init__(self, inner: TensorSource, function: Callable[[Values], Values]) -> None:
        super().__init__(inner.name, inner.shape, "F32")
        self._inner, self._function = inner, function

    def rows(self, first: int, stop: int) -> Values:
        return self._function(self._inner.rows(first, stop))


class _TransposedMatrix(TensorSource):
    def __init__(self, inner: TensorSource) -> None:
        super().__init__(inner.name, inner.shape[::-1], inner.dtype)
        self._inner = inner
        self._band: tuple[int, Values] | None = None

    def rows(self, first: int, stop: int) -> Values:
        start, band = self._band or (0, np.zeros((0, self.width), np.float32))
        if not start <= first <= stop <= start + len(band):
            end = min(self.height, max(stop, first + _BAND_ELEMENTS // self.width))
            start, band = first, self._columns(first, end)
        self._band = (start, band) if stop < self.height else None
        return band[first - start : stop - start]

    def _columns(self, first: int, stop: int) -> Values:
        band, width = np.empty((stop - first, self.width), np.float32), self._inner.width
        for start, end in self._inner.ranges():
            top, bottom = start // width, end // width
            band[:, top:bottom] = self._inner.rows(top, bottom)[:, first:stop].T
        return band

    def loaded_as(self, dtype: str) -> TensorSource:
        return _TransposedMatrix(self._inner.loaded_as(dtype))


def transposed(tensor: TensorSource) -> TensorSource:
    """Swap the last two axes of a matrix, or of each matrix in a stack."""
    if len(tensor.shape) == 2:
        return _TransposedMatrix(tensor)
    return stacked(tensor.name, [transposed(item_of(tensor, index)) for index in range(tensor.shape[0])])
