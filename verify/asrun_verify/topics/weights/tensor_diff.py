"""Measures how far a saved model, or an adapter once it is merged, is from a base model."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from asrun_verify.readers.tensors.elements import EPSILON
from asrun_verify.tensors.adapted import with_adapter
from asrun_verify.tensors.difference import compare
from asrun_verify.tensors.leftovers import is_tied
from asrun_verify.tensors.model_comparison import Model
from asrun_verify.tensors.names import Names
from asrun_verify.tensors.source import TensorSource


class TensorChange(NamedTuple):
    """The measured difference between a saved tensor and its counterpart in the base model."""

    elements: int
    moved: int
    """The number of elements that differ."""
    relative: float
    """The norm of the change, divided by the norm of the base tensor."""
    matrix: bool

    @property
    def share(self) -> float:
        return self.moved / self.elements


def of_adapter(adapter: Model, base: Model) -> dict[str, TensorChange]:
    """Measure what merging the adapter into the base model would change."""
    expected = with_adapter(base.tensors, adapter.tensors, adapter.config, is_tied=is_tied(base.config))
    pairs = ((name, expected.tensors[name], before) for name, before in expected.before.items())
    return {name: _change(new, old) for name, new, old in pairs if old and _are_comparable(new, old)}


def of_model(model: Model, base: Model) -> dict[str, TensorChange]:
    """Measure each saved tensor against the base model's of the same name."""
    return {name: _change(new, old) for name, new, old in _counterparts(model.tensors, base.tensors)}


def _counterparts(
    ours: Mapping[str, TensorSource], theirs: Mapping[str, TensorSource]
) -> Iterator[tuple[str, TensorSource, TensorSource]]:
    names = Names({name: tensor.shape for name, tensor in theirs.items()})
    for name, new in ours.items():
        own = name if name in theirs else next(iter(names.same(name, new.shape)), None)
        if own and _are_comparable(new, theirs[own]):
            yield name, new, theirs[own]


def _are_comparable(new: TensorSource, old: TensorSource) -> bool:
    return new.shape == old.shape and new.size > 0 and {old.dtype, new.dtype} <= EPSILON.keys()


def _change(new: TensorSource, old: TensorSource) -> TensorChange:
    """Measure one tensor. A cast, when the model was loaded or when it was saved, is no movement."""
    before = old.loaded_as(new.dtype)
    difference, is_matrix = compare(new, before, before), len(new.shape) > 1
    if difference.through:
        return TensorChange(new.size, 0, 0.0, is_matrix)
    relative = (
        math.sqrt(difference.error / difference.norm) if difference.norm else float(difference.error > 0)
    )
    moved = max(difference.moved, difference.wrong)
    return TensorChange(new.size, moved, math.nan if difference.not_finite else relative, is_matrix)
