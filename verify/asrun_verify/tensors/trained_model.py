"""The model that a launch trained, and how a saved model relates to it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from asrun_schema.probe_evidence.merges import MergeInTraining
from asrun_schema.probe_evidence.weights import (
    MergedValues,
    OtherMatrix,
    OtherNetworks,
    OutputFiles,
    Parameter,
    SaveCall,
    Weights,
    WeightTrail,
)
from asrun_verify.artifacts.saved_models import SavedModel, SavedTensor
from asrun_verify.record.evidence import LaunchRecord, typed
from asrun_verify.tensors.merged_in_training import merge_of
from asrun_verify.tensors.names import Names

_FEWEST_VALUES = 24
_LEAST_CORRELATION = 0.6
"""Unrelated weights have a correlation of about 0 ± 1/√n over n values, and a step's neighbours about 1."""
_NEAR = 0.75
"""A state is near a step if it is within this share of that step's distance from the start."""
_EARLIEST = 0.25
"""Before this share of the way only a step itself counts: an average that lags so far is barely trained."""
_LEAST_SHARE_AT_START = 0.4
"""A new LoRA adapter has half of its tensors, the zeros, in common with the one that began the training."""
_ROUNDING = {"BF16": 2.0**-8, "F16": 2.0**-11}


class Relation(IntEnum):
    """What a saved model is to the trained one, from the least telling to the most."""

    OTHER = 0
    UNRELATED = 1
    UNTRAINED = 2
    SIMILAR = 3
    ON_PATH = 4
    """An earlier state, an average or a rounded copy of the trained weights, which this launch saved."""
    MERGED = 5
    FINAL = 6


class TrainedModel(NamedTuple):
    """What the probes saw of the model that a launch trained, and of the calls that saved it."""

    parameters: list[Parameter]
    trail: list[WeightTrail]
    merged: dict[str, tuple[list[float], list[float]]]
    """By LoRA layer, a few values of its base matrix, and the same values with the adapter added. Only
    records that sampled their merges have them."""
    saves: list[SaveCall]
    """The save calls of the whole command, which may save its best trial after the last."""
    has_others: bool
    files: OutputFiles
    others: list[OtherMatrix]
    """The matrices that changed in the networks that were trained beside this one."""
    merged_into: frozenset[str] = frozenset()
    """The files that were found, when they were sealed, to hold the base plus its adapter."""

    @property
    def changed(self) -> list[Parameter]:
        return [each for each in self.parameters if each.before != each.after]

    def continues(self, earlier: "TrainedModel") -> bool:
        """Tell whether it went on training what the earlier one had trained."""
        return not {each.before for each in self.changed}.isdisjoint(each.after for each in earlier.changed)

    def builds_on(self, earlier: "TrainedModel") -> bool:
        """Tell whether it began with what the earlier one had trained, frozen or not."""
        return not {each.before for each in self.parameters}.isdisjoint(
            each.after for each in earlier.changed
        )

    def wrote(self, saved: SavedModel) -> bool:
        """Tell whether one of its calls saved this very content."""
        written = {sample for save in self.saves for sample in save.samples}
        return bool(written & saved.samples - {each.before for each in self.parameters})

    def is_stranger_to(self, saved: SavedModel) -> bool:
        """Tell whether it neither saved this model, nor began or ended with any of its matrices."""
        own = {sample for p in self.parameters if len(p.shape) > 1 for sample in (p.before, p.after)}
        is_known = any(tensor.samples & own for tensor in saved.tensors if any(tensor.values))
        return bool(saved.tensors) and not (is_known or self.saved_to(saved) or self.wrote(saved))

    def others_in(self, samples: set[str]) -> list[OtherMatrix]:
        """List the other networks' matrices whose trained values are among these samples."""
        return [each for each in self.others if ({each.at_save, each.after} - {each.before}) & samples]

    def saved_to(self, saved: SavedModel) -> bool:
        """Tell whether one of its calls saved to this path, whatever the file holds now."""
        return saved.path in self.files.written


def trained_model(record: LaunchRecord, siblings: Sequence[LaunchRecord] = ()) -> TrainedModel | None:
    """Return the model as the lowest rank saw it, or None if no weights or no trail of them was recorded."""
    if not (reports := record.seen.get(Weights.name)):
        return None

    def own(name: str) -> list[object]:
        return [one.value for one in record.seen.get(name, []) if one.stamp.id == reports[0].stamp.id]

    weights = typed(own(Weights.name)[-1], Weights)
    merged = typed(own(MergedValues.name)[-1:], list[MergedValues])
    others = typed(own(OtherNetworks.name)[-1:], list[OtherNetworks])
    files = record.seen.get(OutputFiles.name)
    if not (trail := typed(own(WeightTrail.name), list[WeightTrail])):
        return None
    return TrainedModel(
        weights.tensors,
        trail,
        merged[0].layers if merged else {},
        typed(
            [one.value for each in (record, *siblings) for one in each.seen.get(SaveCall.name, [])],
            list[SaveCall],
        ),
        weights.has_others,
        typed(files[-1].value, OutputFiles) if files else OutputFiles(),
        [matrix for each in others for matrix in each.matrices if matrix.before != matrix.after],
        frozenset(_merged_into(record)),
    )


def _merged_into(record: LaunchRecord) -> Iterator[str]:
    for seen in record.seen.get(MergeInTraining.name, []):
        paths = typed(seen.value, MergeInTraining).paths
        if paths and (merge := merge_of(record, paths[0])) and not (merge.fault or merge.gap):
            yield from paths


def is_later_stage(record: LaunchRecord, siblings: Sequence[LaunchRecord]) -> bool:
    """Tell whether the launch began with what another training of its command had trained."""
    own = trained_model(record) if siblings else None
    return own is not None and any(own.builds_on(other) for other in map(trained_model, siblings) if other)


class Counterparts:
    """Gives the saved tensors that have a parameter's name, with or without a prefix."""

    def __init__(self, tensors: Iterable[SavedTensor]) -> None:
        self._by_name: dict[str, list[SavedTensor]] = {}
        for tensor in tensors:
            self._by_name.setdefault(tensor.name, []).append(tensor)
        self._names = Names(dict.fromkeys(self._by_name, ()))

    def named(self, name: str) -> list[SavedTensor]:
        return [tensor for same in self._names.same(name) for tensor in self._by_name[same]]

    def of(self, parameter: Parameter) -> list[SavedTensor]:
        return [tensor for tensor in self.named(parameter.name) if list(tensor.shape) == parameter.shape]


def relation(model: TrainedModel, saved: SavedModel) -> Relation:
    """Work out what a saved model is to the trained one, from their samples and the trail of the weights."""
    if saved.path in model.merged_into:
        return Relation.MERGED
    counterparts, changed, samples = Counterparts(saved.tensors), model.changed, saved.samples
    named = [each for each in changed if counterparts.of(each)]
    watched = [
        each for each in model.parameters if each.name in model.trail[0].values and counterparts.of(each)
    ]
    # A checkpoint may hold the model and its average under two prefixes.
    copies = max((len(counterparts.of(each)) for each in watched), default=0)
    readings = [
        {p.name: counterparts.of(p)[copy % len(counterparts.of(p))].values for p in watched}
        for copy in range(copies)
    ]
    unrelated = bool(readings) and all(_is_unrelated(model.trail, values) for values in readings)
    if _lacks_adapter(model, counterparts):
        return _as_merged(model, counterparts)
    is_on_path = model.wrote(saved) and any(_is_near(model.trail, values) for values in readings)
    # In an average or a rounded copy, a few small tensors may equal the final ones by chance.
    final = sum(each.after in samples for each in changed)
    by_chance = is_on_path and 2 * final < len(named) and not any(each.after in samples for each in watched)
    if final and not unrelated and not by_chance:
        return Relation.FINAL
    if is_on_path:
        return Relation.ON_PATH
    at_start = sum(any(each.before in tensor.samples for tensor in counterparts.of(each)) for each in named)
    if (named and at_start >= _LEAST_SHARE_AT_START * len(named)) or _is_only_the_base(model, saved):
        return Relation.UNTRAINED
    if unrelated:
        return Relation.UNRELATED if len(named) >= 0.9 * len(changed) else Relation.OTHER
    return Relation.SIMILAR if named else Relation.OTHER


def _is_only_the_base(model: TrainedModel, saved: SavedModel) -> bool:
    """Tell whether every saved matrix is one that the training began with, whatever it is named."""
    began = {each.before for each in model.parameters}
    matrices = [tensor for tensor in saved.tensors if len(tensor.shape) > 1]
    return bool(model.changed and matrices) and all(tensor.samples & began for tensor in matrices)


def _pooled(values: dict[str, list[float]], names: Iterable[str]) -> list[float]:
    return [value for name in names for value in values.get(name, [])]


def _distance(left: Sequence[float], right: Sequence[float]) -> float:
    return math.dist(left, right) if len(left) == len(right) else math.nan


def _is_near(trail: list[WeightTrail], saved: dict[str, list[float]]) -> bool:
    """Tell whether the saved values lie near a state that the training went through."""
    start, *points = (_pooled(point.values, saved) for point in trail)
    own = _pooled(saved, saved)
    whole = _distance(start, points[-1]) if points else 0.0
    return any(
        _distance(own, point) < (_NEAR if travelled >= _EARLIEST * whole else 0.01) * travelled
        for point in points
        if (travelled := _distance(start, point))
    )


def _is_unrelated(trail: list[WeightTrail], saved: dict[str, list[float]]) -> bool:
    """Tell whether the saved values resemble no state of the training. Matrices of zeros tell nothing."""
    saved = {name: values for name, values in saved.items() if any(values)}
    count = sum(map(len, saved.values()))

    def correlation(point: WeightTrail) -> float:
        return sum(len(own) * _cosine(own, point.values.get(name, [])) for name, own in saved.items()) / count

    return count >= _FEWEST_VALUES and all(correlation(point) < _LEAST_CORRELATION for point in trail)


def _cosine(left: Sequence[float], right: Sequence[float]) -> float:
    length = math.hypot(*left) * math.hypot(*right)
    return sum(a * b for a, b in zip(left, right, strict=False)) / length if length else 0.0


def is_lora(parameter: Parameter) -> bool:
    return ".lora_" in f".{parameter.name}"


def _lacks_adapter(model: TrainedModel, saved: Counterparts) -> bool:
    """Tell whether the file has the adapted layers themselves, and no LoRA tensors."""
    layers = (saved.named(f"{layer}.weight") for layer in model.merged)
    return any(layers) and not any(saved.of(each) for each in model.parameters if is_lora(each))


def _as_merged(model: TrainedModel, saved: Counterparts) -> Relation:
    """Tell whether a file with no adapter holds the merge or the bare base model.

    The two can be told apart only if the adapter's change stands out from the rounding of the file's dtype.
    """
    base: list[float] = []
    merged: list[float] = []
    found: list[float] = []
    noise = 0.0
    for layer, (before, after) in model.merged.items():
        if not (tensors := saved.named(f"{layer}.weight")) or len(after) not in (0, len(tensors[0].values)):
            return Relation.SIMILAR
        base, merged, found = base + before, merged + after, found + tensors[0].values[: len(after)]
        noise = math.hypot(noise, _ROUNDING.get(tensors[0].dtype, 2.0**-22) * math.hypot(*after) / 2)
    change = _distance(base, merged)
    if not change > 3 * noise:
        return Relation.SIMILAR
    if _distance(found, merged) <= 0.05 * change + noise:
        return Relation.MERGED
    return Relation.UNTRAINED if _distance(found, base) <= noise else Relation.SIMILAR
