"""Gives the values of any tensor, a range at a time, wherever it is stored and however it is computed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asrun_verify.artifacts.weights import Kind, paths_of
from asrun_verify.errors import Unobserved, Unreadable
from asrun_verify.readers.tensors.elements import Values, decoded, half_step, is_numeric, rounded
from asrun_verify.readers.tensors.safetensors import ITEM_BYTES, Tensor, read_header
from asrun_verify.readers.tensors.torch_files import read_whole_state
from asrun_verify.storage.parsed_files import Files

BLOCK_ELEMENTS = 1 << 18
"""How many elements are read at a time. Fewer cost more calls, and more do not fit in the cache."""
Positions = NDArray[np.intp]
# Once glibc has freed this much in one piece, it keeps smaller pieces for the next block. Otherwise it asks
# the kernel for each anew, which takes twice as long as all of the arithmetic.
np.empty(1 << 24, np.uint8)


class Block(NamedTuple):
    """Holds a range of a tensor's elements in row-major order, and what they were computed from."""

    values: Values
    base: Values | None = None
    """The same elements before an adapter was added to them."""
    operands: Callable[[Positions], Values] | None = None
    """Gives, for some places in the block, the size of the numbers that were rounded on the way to those
    values. Another program that does the same sum may differ by a few roundings of numbers of this size."""
    epsilon: float = 0.0
    """The spacing just above 1 of the coarsest type among those numbers."""


class TensorSource(ABC):
    """A tensor whose values can be read as float32. A subclass defines `rows`.

    A row runs along the last axis, and all other axes count as one. A vector has one element in each row.
    Reading raises `Unobserved` if the values cannot be had.
    """

    def __init__(self, name: str, shape: Iterable[int], dtype: str) -> None:
        self.name, self.shape = name, tuple(shape)
        self.dtype = dtype
        """The stored type, as safetensors or GGUF spells it."""
        self.size = math.prod(self.shape)
        self.width = max(self.shape[-1], 1) if len(self.shape) > 1 else 1
        self.height = self.size // self.width

    @abstractmethod
    def rows(self, first: int, stop: int) -> Values:
        """Return these rows, as an array of `stop - first` by `width`, which the caller must not change."""

    def values(self, start: int, stop: int) -> Values:
        """Return a range of the elements, in row-major order."""
        first, skipped = divmod(start, self.width)
        return self.rows(first, -(-stop // self.width)).ravel()[skipped : skipped + stop - start]

    def block(self, start: int, stop: int) -> Block:
        """Return a range of the elements. A computed tensor adds what it was computed from."""
        return Block(self.values(start, stop))

    def whole(self) -> Values:
        """Return all of a tensor that is known to be small."""
        return self.values(0, self.size).reshape(self.shape)

    def ranges(self) -> Iterator[tuple[int, int]]:
        """Cut the elements into ranges of whole rows, each small enough to hold."""
        step = max(1, BLOCK_ELEMENTS // self.width) * self.width
        return ((start, min(start + step, self.size)) for start in range(0, self.size, step))

    def rounding(self, start: int, values: Values) -> Values:
        """Return, in a new array, how far storing may have moved each of these values, which begin at the
        element `start`. A quantised tensor overrides this."""
        return half_step(values, self.dtype)

    def stored_bytes(self, start: int, stop: int) -> bytes | None:
        """Return a range of the elements as they are stored, or None if they are computed or packed."""
        return None

    def loaded_as(self, dtype: str) -> "TensorSource":
        """Return the tensor as a program would have it that loaded the model in a 16-bit dtype."""
        return self if dtype == self.dtype else _Rounded(self, dtype)


class _Rounded(TensorSource):
    def __init__(self, inner: TensorSource, dtype: str) -> None:
        super().__init__(inner.name, inner.shape, dtype)
        self._inner = inner

    def rows(self, first: int, stop: int) -> Values:
        return rounded(np.ascontiguousarray(self._inner.rows(first, stop)), self.dtype)


class InMemory(TensorSource):
    """A tensor whose values are at hand."""

    def __init__(self, name: str, array: NDArray[np.generic], dtype: str = "F32") -> None:
        super().__init__(name, array.shape, dtype)
        self._rows = np.asarray(array, np.float32).reshape(self.height, self.width)

    def rows(self, first: int, stop: int) -> Values:
        return self._rows[first:stop]


class StoredTensor(TensorSource):
    """A tensor in a safetensors file, or in one that `torch.save` wrote."""

    def __init__(self, files: Files, path: str, tensor: Tensor, name: str | None = None) -> None:
        super().__init__(tensor.name if name is None else name, tensor.shape, tensor.dtype)
        self.files, self.path, self.tensor = files, path, tensor
        self._reordered: bytes | None = None

    def rows(self, first: int, stop: int) -> Values:
        return self.values(first * self.width, stop * self.width).reshape(stop - first, self.width)

    def values(self, start: int, stop: int) -> Values:
        if not is_numeric(self.dtype):
            raise Unobserved(f"{self.name} is stored as {self.dtype}, which asrun cannot read as numbers")
        return decoded(self.stored_bytes(start, stop) or b"", self.dtype)

    def stored_bytes(self, start: int, stop: int) -> bytes | None:
        if (width := ITEM_BYTES.get(self.dtype)) is None:
            return None
        if not self.tensor.strides:
            return self._read(self.tensor.start + start * width, self.tensor.start + stop * width)
        data = self._reordered or self._in_row_major_order(width)
        self._reordered = data if stop < self.size else None
        return data[start * width : stop * width]

    def _in_row_major_order(self, width: int) -> bytes:
        """Read all of a tensor that was saved transposed or channels-last. Its rows lie all over it."""
        items = np.frombuffer(self._read(self.tensor.start, self.tensor.end), f"<u{width}")
        if self.size > len(items):
            raise Unobserved(f"{self.name} is stored as a view that repeats its elements")
        strides = [stride * width for stride in self.tensor.strides]
        return np.lib.stride_tricks.as_strided(items, self.shape, strides, writeable=False).tobytes()

    def _read(self, start: int, end: int) -> bytes:
        if self.files.tree.skips(self.path):
            raise Unobserved(f"--quick left the content of {self.path} unread")
        try:
            with self.files.tree.span(self.path, start, end) as file:
                data = file.read(end - start)
        except (Unreadable, OSError) as error:
            raise Unobserved(f"{self.path} cannot be read: {error}") from None
        if len(data) != end - start:
            raise Unobserved(f"{self.path} changed while it was being read")
        return data


class _Unlocated(TensorSource):
    """A tensor that a file names, and whose shape and values cannot be read from it."""

    def rows(self, first: int, stop: int) -> Values:
        raise Unobserved(f"{self.name} is stored in a form that asrun cannot read")


UNKNOWN_TYPE = "unknown"
"""The dtype of a tensor of which only the name is known."""


def tensors_of_file(files: Files, path: str) -> dict[str, TensorSource]:
    """List every tensor of a safetensors or `torch.save` file. Raises `Unobserved` if it cannot be read."""
    if path.endswith(".safetensors"):
        return {each.name: StoredTensor(files, path, each) for each in files.stream(path, read_header)}
    found: dict[str, TensorSource] = {}
    for name, each in files.stream(path, read_whole_state).items():
        if isinstance(each, Tensor):
            found[name] = StoredTensor(files, path, each, name)
        else:
            found[name] = (
                _Unlocated(name, (), UNKNOWN_TYPE) if each is None else InMemory(name, np.array(each))
            )
    return found


def tensors_of(files: Files, folder: str = "", kind: Kind = "model") -> dict[str, TensorSource]:
    """List the tensors that a loader would take from a folder, over all of its shards."""
    paths = paths_of(files, folder, kind)
    return {name: each for path in paths for name, each in tensors_of_file(files, path).items()}
