"""Presents a base's tensor with an adapter's change to it, computed a few rows at a time."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from asrun_verify.errors import Unobserved
from asrun_verify.readers.tensors.elements import EPSILON, Values
from asrun_verify.tensors.source import Block, Positions, TensorSource

_ONE_THREAD = 1 << 18
"""The number of multiplications up to which OpenBLAS takes a product on the calling thread."""
_BAND = 32
"""The most rows in one such product."""


class Factors(NamedTuple):
    """A change to a matrix, as the product `left @ right`."""

    left: Values
    right: Values

    def transposed(self) -> "Factors":
        return Factors(self.right.T, self.left.T)


class Updated(TensorSource):
    """A tensor that is computed from a base's. Its dtype is the base's, and its values are not rounded."""

    def __init__(self, base: TensorSource, adapter_dtype: str) -> None:
        super().__init__(base.name, base.shape, base.dtype)
        self.base, self.adapter_dtype = base, adapter_dtype
        self._columns = base.size // base.shape[0] if base.size else 1

    def _of_slices(self, first: int, stop: int) -> Block:
        """Compute the elements of `tensor[first:stop]`."""
        raise NotImplementedError

    def _of_base(self, first: int, stop: int) -> Values:
        return self.base.values(first * self._columns, stop * self._columns)

    def rows(self, first: int, stop: int) -> Values:
        return self.block(first * self.width, stop * self.width).values.reshape(stop - first, self.width)

    def block(self, start: int, stop: int) -> Block:
        first, skipped = divmod(start, self._columns)
        values, base, operands, _ = self._of_slices(first, -(-stop // self._columns))
        assert base is not None and operands is not None
        part = slice(skipped, skipped + stop - start)
        epsilon = EPSILON.get(self.adapter_dtype, 0.0)
        return Block(values[part], base[part], lambda places: operands(places + skipped), epsilon)


class PlusProduct(Updated):
    """A base's tensor plus a product of two thin matrices, as LoRA merges it. Later axes count as one.

    `initial` gives the product that loading the adapter takes out of the base first, as with PiSSA.
    """

    def __init__(
        self,
        base: TensorSource,
        factors: Callable[[], Factors],
        adapter_dtype: str,
        initial: Callable[[Values], Factors] | None = None,
    ) -> None:
        super().__init__(base, adapter_dtype)
        self._factors, self._initial = factors, initial
        self._held: tuple[Factors, Values] | None = None
        self._taken_out: Factors | None = None

    def loaded_as(self, dtype: str) -> TensorSource:
        if dtype == self.dtype:
            return self
        return PlusProduct(self.base.loaded_as(dtype), self._factors, self.adapter_dtype, self._initial)

    def _load(self) -> tuple[Factors, Values]:
        """Return the factors, and for each row the size of the terms that add up to one of its elements."""
        left, right = self._factors()
        if self._initial:
            self._taken_out = taken = self._taken_out or self._initial(_finite(self.base))
            left, right = np.hstack([left, -taken.left]), np.vstack([right, taken.right])
        terms = np.linalg.norm(left * np.abs(right).max(axis=1), axis=1)
        return Factors(np.ascontiguousarray(left), np.ascontiguousarray(right)), terms

    def _of_slices(self, first: int, stop: int) -> Block:
        (left, right), terms = held = self._held or self._load()
        self._held = held if stop < self.shape[0] else None
        base, values = self._of_base(first, stop), _product(left[first:stop], right)
        values += base

        def operands(places: Positions) -> Values:
            sizes: Values = np.abs(values[places] - base[places]) + terms[first + places // self._columns]
            # What is left of the base is rounded once more, before the trained product is added.
            if self._initial:
                sizes += np.abs(base[places]) / 4
            return sizes

        return Block(values, base, operands)


def _product(left: Values, right: Values) -> Values:
    """Return the elements of `left @ right`, from products that are too small for OpenBLAS to share out.

    Its threads wait for each other by spinning, which on a busy machine took five times the work itself.
    """
    (rank, columns), height = right.shape, len(left)
    bands = -(-height // _BAND)
    rows = -(-height // bands)
    tile = _largest_divisor(columns, _ONE_THREAD // max(rows * rank, 1))
    values = np.empty((bands, rows, columns // tile, tile), np.float32)
    # `resize` fills the last band with rows that are dropped again.
    lefts, rights = np.resize(left, (bands, 1, rows, rank)), right.reshape(rank, -1, tile).swapaxes(0, 1)
    np.matmul(lefts, rights, out=values.swapaxes(1, 2))
    return values.ravel()[: height * columns]


@lru_cache(maxsize=256)
def _largest_divisor(number: int, most: int) -> int:
    """Return the largest divisor up to `most`, or the number itself if that one is too small to be fast."""
    return next((each for each in range(min(number, most), 7, -1) if number % each == 0), number)


def _finite(matrix: TensorSource) -> Values:
    if not np.isfinite(values := matrix.whole()).all():
        raise Unobserved(f"{matrix.name} of the base is not finite, and cannot be decomposed")
    return values


class Rescaled(Updated):
    """A tensor with each slice along its first or its second axis multiplied by a number of its own.

    `scales` gets the tensor, as DoRA needs its norms.
    """

    def __init__(
        self, inner: TensorSource, axis: int, scales: Callable[[TensorSource], Values], adapter_dtype: str
    ) -> None:
        super().__init__(inner, adapter_dtype)
        self._axis, self._scales = axis, scales
        self._held: Values | None = None

    def loaded_as(self, dtype: str) -> TensorSource:
        return Rescaled(self.base.loaded_as(dtype), self._axis, self._scales, dtype)

    def _of_slices(self, first: int, stop: int) -> Block:
        self._held = self._scales(self.base) if self._held is None else self._held
        inner = self.base.block(first * self._columns, stop * self._columns)
        own = self._held[None, :, None] if self._axis else self._held[first:stop, None, None]
        shape = (stop - first, own.shape[1], self._columns // own.shape[1])
        scales = np.broadcast_to(own, shape).ravel()
        values = inner.values * scales
        # Scales in 16 bits move a value by a few of its own roundings. In float32 only the norm's sum does.
        share = np.float32(1.0 if self.adapter_dtype in ("BF16", "F16") else 2.0**-7)

        def operands(places: Positions) -> Values:
            sizes: Values = share * np.abs(values[places])
            if inner.operands:
                sizes += np.abs(scales[places]) * inner.operands(places)
            return sizes

        return Block(values, inner.values if inner.base is None else inner.base, operands)


def norms(tensor: TensorSource, axis: int) -> Values:
    """Return the norm of each slice along the first axis, or of each column of a matrix."""
    columns, squares = tensor.size // tensor.shape[0], np.zeros(tensor.shape[axis])
    step = max(1, next(tensor.ranges())[1] // columns)
    for first in range(0, tensor.shape[0], step):
        stop = min(first + step, tensor.shape[0])
        part = np.square(
            tensor.values(first * columns, stop * columns).reshape(-1, columns), dtype=np.float64
        )
        squares[slice(None) if axis else slice(first, stop)] += part.sum(axis=1 - axis)
    return np.sqrt(squares).astype(np.float32)


class WithRows(Updated):
    """A matrix in which some rows are replaced, as those of trainable tokens are."""

    def __init__(self, base: TensorSource, indices: Sequence[int], rows: TensorSource) -> None:
        super().__init__(base, "F32")
        self._indices, self._rows = indices, rows

    def loaded_as(self, dtype: str) -> TensorSource:
        return WithRows(self.base.loaded_as(dtype), self._indices, self._rows.loaded_as(dtype))

    def _of_slices(self, first: int, stop: int) -> Block:
        base = self._of_base(first, stop)
        values = base.reshape(-1, self._columns).copy()
        for row, index in enumerate(self._indices):
            if first <= index < stop:
                values[index - first] = self._rows.rows(row, row + 1)
        return Block(values.ravel(), base, lambda places: np.zeros(len(places), np.float32))


class Replaced(Updated):
    """A tensor that an adapter holds whole, in place of a base's of the same shape."""

    def __init__(self, base: TensorSource, whole: TensorSource) -> None:
        super().__init__(base, "F32")
        self._whole = whole

    def loaded_as(self, dtype: str) -> TensorSource:
        return Replaced(self.base.loaded_as(dtype), self._whole.loaded_as(dtype))

    def _of_slices(self, first: int, stop: int) -> Block:
        values = self._whole.values(first * self._columns, stop * self._columns)
        return Block(values, self._of_base(first, stop), lambda places: np.zeros(len(places), np.float32))


def principal_part(matrix: Values, rank: int) -> Factors:
    """Return the best approximation of this rank, which PiSSA takes out of the base."""
    if matrix.shape[0] > matrix.shape[1]:
        return principal_part(matrix.T, rank).transposed()
    gram = np.zeros((len(matrix), len(matrix)))
    for first in range(0, matrix.shape[1], 1024):
        columns = matrix[:, first : first + 1024].astype(np.float64)
        gram += columns @ columns.T
    directions = np.linalg.eigh(gram)[1][:, -rank:].astype(np.float32)
    return Factors(directions, directions.T @ matrix)


def leading_part(matrix: Values, rank: int, scale: float) -> Factors:
    """Return the scaled start of the matrix's QR decomposition, which OLoRA takes out of the base."""
    directions = np.linalg.qr(matrix[:, :rank].astype(np.float64))[0].astype(np.float32)
    return Factors(directions * np.float32(scale), directions.T @ matrix)
