"""Changes a part of the model's input, and measures whether another part of its results moves."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from asrun.rehearse.trial.model_calls import ModelCall
from asrun.rehearse.trial.module_calls import Place
from asrun.rehearse.trial.replays import Setup, first_to_differ, gradients_of, replay
from asrun.rehearse.trial.tensors import changes, noise_like, rounding_of
from asrun_schema.probe_evidence.rehearsal import Measure


class Region(NamedTuple):
    """Marks the elements of one result that must stay as they are, and those that may move."""

    kept: Any
    reached: Any


class Sizes(NamedTuple):
    """How far the results moved where they must not, by themselves, and where they may."""

    difference: float
    noise: float
    control: float

    def saying(self, held: str, broken: str) -> Measure:
        return Measure(held, broken, *self)


@dataclass
class Baseline:
    """The results of an unchanged replay."""

    call: ModelCall
    setup: Setup
    places: list[Place]

    @cached_property
    def results(self) -> dict[Place, Any]:
        return replay(self.call, self.setup, self.places)

    @cached_property
    def noise(self) -> float:
        """How far the results move when the call is only repeated."""
        again = replay(self.call, self.setup, self.places)
        moved = (changes(usual, again[place], True) for place, usual in self.results.items())
        return max((float(each.max()) for each in moved if each.numel()), default=0.0)


@dataclass
class Leak:
    """One change of the input, and the regions of the results to look at."""

    baseline: Baseline
    changed: Mapping[Place | int, Any]
    """Marks what is changed: among an embedding's ids, or in an input, by its place among the call's."""
    regions: Mapping[Place, Region]

    def under(self, **changes: Any) -> "Leak":
        """Return the same experiment, with something else switched off in both replays."""
        usual = self.baseline
        return Leak(
            Baseline(usual.call, usual.setup.but(**changes), usual.places), self.changed, self.regions
        )

    @property
    def setup(self) -> Setup:
        ids = {feed: _other_ids(marks) for feed, marks in self.changed.items() if isinstance(feed, Place)}
        inputs = {feed: _other_values(marks) for feed, marks in self.changed.items() if isinstance(feed, int)}
        return self.baseline.setup.but(ids=ids, inputs=inputs)

    @cached_property
    def moved(self) -> dict[Place, Region]:
        """How far each vector of each result moved, within each of its regions."""
        usual, found = self.baseline.results, replay(self.baseline.call, self.setup, self.regions)
        return {
            place: Region(*(changes(usual[place], found[place], marks) for marks in region))
            for place, region in self.regions.items()
            if place in usual and place in found and usual[place].shape == found[place].shape
            if _fits(region.kept, usual[place])
        }

    def sizes(self) -> Sizes:
        kept, reached = ([float(each[side].max()) for each in self.moved.values()] for side in (0, 1))
        return Sizes(max(kept, default=0.0), self.baseline.noise, max(reached, default=0.0))

    def by_gradient(self) -> Sizes:
        """Measure what share of the kept results' gradient lies on the changed part of the input."""
        read = {place: region.kept for place, region in self.regions.items()}
        gradients = gradients_of(self.baseline.call, self.baseline.setup, read, self.changed)
        inside = outside = 0.0
        for feed, gradient in gradients.items():
            marks = self.changed[feed]
            marks = marks[..., None] if isinstance(feed, Place) else marks
            inside += float((gradient * marks).square().sum())
            outside += float((gradient * ~marks).square().sum())
        total = max(inside + outside, 1e-60)
        return Sizes((inside / total) ** 0.5, rounding_in(self.baseline), (outside / total) ** 0.5)

    def first_module(self, part_of: Callable[[Any], Any]) -> Any:
        """Find the first module at which the part of its output that must stay has moved."""
        tolerance = max(1e-5, 5 * self.baseline.noise)
        return first_to_differ(self.baseline.call, (self.baseline.setup, self.setup), part_of, tolerance)


def rounding_in(baseline: Baseline) -> float:
    """Return the rounding error of the coarsest type that the call computes in."""
    casts = [torch.empty(0, dtype=dtype) for dtype in baseline.call.autocast.values() if dtype]
    return rounding_of(*baseline.results.values(), *casts)


def _fits(marks: Any, tensor: Any) -> bool:
    return marks.ndim == tensor.ndim and all(
        a in (1, b) for a, b in zip(marks.shape, tensor.shape, strict=True)
    )


def _other_ids(marks: Any) -> Callable[[Any], Any]:
    """Make an edit that puts another of the batch's ids in each marked place, which is sure to be valid."""

    def edit(ids: Any) -> Any:
        known = ids.unique()
        others = known[(torch.searchsorted(known, ids.contiguous()) + max(1, len(known) // 2)) % len(known)]
        return torch.where(marks, others, ids)

    return edit


def _other_values(marks: Any) -> Callable[[Any], Any]:
    """Make an edit that moves each marked value towards another of the tensor's, so that it stays in
    range."""

    def edit(values: Any) -> Any:
        others = values.flatten()[noise_like(values.flatten()).argsort()].view(values.shape)
        return torch.where(marks, (values + others) / 2, values)

    return edit


def with_running_statistics(model: Any) -> Iterable[Any]:
    """List the modules that keep statistics of what they have seen, as batch norm does."""
    leaves = (module for module in model.modules() if next(module.children(), None) is None)
    return [module for module in leaves if any(b.is_floating_point() for b in module.buffers(recurse=False))]
