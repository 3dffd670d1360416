"""Lines the model's results up with the rows and positions of its input."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from asrun.rehearse.trial.model_calls import Stream
from asrun.rehearse.trial.predictions import Prediction


@dataclass(frozen=True)
class Layout:
    """Says where the rows and the positions of a result lie."""

    grid: tuple[int, int]
    """The lengths of its two leading axes, even if it has them flattened into one."""
    time_axis: int
    shape: tuple[int, ...]
    class_axis: int

    @property
    def length(self) -> int:
        return self.grid[self.time_axis]

    def by_row(self, tensor: Any) -> Any:
        """Turn a tensor of the input's two axes into one of rows by positions, or back."""
        return tensor if self.time_axis else tensor.T

    def marks_in_result(self, marks: Any) -> Any:
        """Turn marks of rows by positions into marks that broadcast to the result."""
        leading = [size for axis, size in enumerate(self.shape) if axis != self.class_axis]
        return self.by_row(marks).reshape(leading).unsqueeze(self.class_axis)

    def per_position(self, values: Any) -> Any:
        """Turn what `changes` gives for the result into rows by positions."""
        return self.by_row(values.reshape(self.grid))

    def scored(self, prediction: Prediction) -> Any:
        return self.per_position(prediction.scored.any(-1))


def layouts(prediction: Prediction, stream: Stream, time_axis: int) -> Iterator[Layout]:
    """Yield the ways in which a result can have a vector for positions of this input."""
    shape, ids = prediction.shape, tuple(stream.ids.shape)
    rows, length = ids[1 - time_axis], ids[time_axis]
    if len(shape) == 3 and shape[1 - time_axis] == rows and shape[time_axis] > 1:
        yield Layout((shape[0], shape[1]), time_axis, shape, 2)
    elif len(shape) == 2 and shape[0] in (rows * length, rows * (length - 1)) and shape[0] > rows:
        positions = shape[0] // rows
        yield Layout((rows, positions) if time_axis else (positions, rows), time_axis, shape, 1)


def part_of_row(tensor: Any, size: tuple[int, int], row: int, positions: slice) -> Any:
    """Pick some positions of one row from a module's output, if its axes can be told from their lengths."""
    if tensor.ndim >= 3 and tensor.shape[:2] == size:
        return tensor[row, positions]
    if tensor.ndim >= 3 and tensor.shape[:2] == size[::-1]:
        return tensor[positions, row]
    if tensor.ndim == 3 and (tensor.shape[0], tensor.shape[2]) == size:
        return tensor[row, :, positions]
    if tensor.ndim == 2 and len(tensor) == size[0] * size[1]:
        return tensor.unflatten(0, size)[row, positions]
    return None


def marks(size: tuple[int, int], device: Any, row: int, positions: slice) -> Any:
    marked = torch.zeros(size, dtype=torch.bool, device=device)
    marked[row, positions] = True
    return marked
