"""Decodes the tensors of a GGUF file, with llama.cpp's own `gguf` package."""

import gguf
import numpy as np

from asrun_verify.artifacts.gguf_files import GgufEntry, GgufModel
from asrun_verify.errors import Unobserved, Unreadable
from asrun_verify.readers.tensors.elements import Values, decoded, is_numeric
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.source import TensorSource


class GgufSource(TensorSource):
    """A tensor in a GGUF file."""

    def __init__(self, files: Files, name: str, entry: GgufEntry) -> None:
        super().__init__(name, entry.tensor.shape, entry.tensor.type.name)
        self._files, self._entry = files, entry
        self.block_size = entry.tensor.type.block

    def rows(self, first: int, stop: int) -> Values:
        return self.values(first * self.width, stop * self.width).reshape(stop - first, self.width)

    def values(self, start: int, stop: int) -> Values:
        skipped = start % self.block_size
        data = self.packed(start - skipped, stop + -stop % self.block_size)
        if is_numeric(self.dtype):
            return decoded(data, self.dtype)
        try:
            with np.errstate(all="ignore"):
                values: Values = gguf.dequantize(
                    np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType[self.dtype]
                )
        except NotImplementedError:
            raise self._undecodable() from None
        return values[skipped : skipped + stop - start]

    def packed(self, start: int, stop: int) -> bytes:
        """Return the bytes that store a range of whole blocks."""
        path, (_, kind, offset) = self._entry
        if not kind.block_bytes:
            raise self._undecodable()
        begin, end = (offset + each // kind.block * kind.block_bytes for each in (start, stop))
        try:
            with self._files.tree.span(path, begin, end) as file:
                data = file.read(end - begin)
        except (Unreadable, OSError) as error:
            raise Unobserved(f"{path} cannot be read: {error}") from None
        if len(data) != end - begin:
            raise Unobserved(f"{path} changed while it was being read")
        return data

    def is_copy_of(self, other: TensorSource) -> bool:
        """Tell whether another GGUF tensor has the very same bytes. This needs no decoding."""
        if not isinstance(other, GgufSource) or (other.dtype, other.shape) != (self.dtype, self.shape):
            return False
        return all(self.packed(*each) == other.packed(*each) for each in self.ranges())

    def _undecodable(self) -> Unobserved:
        return Unobserved(f"the installed `gguf` package cannot decode {self.dtype}")


def tensors_of_gguf(model: GgufModel) -> dict[str, GgufSource]:
    return {name: GgufSource(model.files, name, entry) for name, entry in model.tensors.items()}
