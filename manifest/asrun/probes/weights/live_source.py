"""Presents a tensor of the live model as a source, to compare it with a file a block at a time."""

from typing import Any

import torch

from asrun_verify.readers.tensors.elements import Values
from asrun_verify.tensors.source import TensorSource

STORED_AS = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


class LiveSource(TensorSource):
    """A whole tensor of plain floats, on any device. Only the rows that are asked for are copied."""

    def __init__(self, name: str, tensor: Any) -> None:
        super().__init__(name, tensor.shape, STORED_AS.get(tensor.dtype, "F32"))
        self._rows = tensor.detach().reshape(self.height, self.width)

    def rows(self, first: int, stop: int) -> Values:
        values: Values = self._rows[first:stop].to("cpu", torch.float32, copy=True).numpy()
        return values
