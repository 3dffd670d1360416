"""Finds the predictions whose targets are tokens of the input, and how far into that input they see.

The tests of causality and of the labels' shift both read this one experiment.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from asrun.rehearse.results import DoesNotApply, differs
from asrun.rehearse.trial.leaks import Baseline, Leak, Region, Sizes
from asrun.rehearse.trial.model_calls import Stream
from asrun.rehearse.trial.predictions import Prediction, Scene
from asrun.rehearse.trial.replays import Setup
from asrun.rehearse.trial.run import Run
from asrun.rehearse.trial.sequences import Layout, layouts, marks

_FEWEST_TARGETS, _LEAST_MATCH = 6, 0.95
"""So many targets must be tokens of the input, at one offset. A masked language model leaves a tenth in
view."""
_FURTHEST_AHEAD = 8
_CUTS = 3


class Cut(NamedTuple):
    """What moved when one token of a row, and all after it, were changed."""

    row: int
    token: int
    leak: Leak
    sizes: Sizes
    first_moved: int | None
    """The first position of the row whose prediction moved, among the scored ones and those after them."""

    @property
    def leaks(self) -> bool:
        return differs("causal", self.sizes.saying("", ""))


@dataclass
class Head:
    """A prediction whose target at each position is the input's token at a fixed offset from there."""

    scene: Scene
    prediction: Prediction
    stream: Stream
    layout: Layout
    offset: int
    baseline: Baseline

    @property
    def size(self) -> tuple[int, int]:
        rows, length = self.layout.by_row(self.stream.ids).shape
        return rows, length

    @cached_property
    def ahead(self) -> int:
        """How far each target lies beyond the token at whose position it is predicted."""
        missing, states = self.size[1] - self.layout.length, self.scene.scored_states
        if missing and states is not None and states.shape == self.stream.ids.shape:
            own, of_states = (
                self.layout.scored(self.prediction).nonzero(),
                self.layout.by_row(states).nonzero(),
            )
            if (
                len(own) == len(of_states)
                and len(starts := (of_states.to(own.device) - own)[:, 1].unique()) == 1
            ):
                return self.offset - int(starts)
        # Nothing shows where the result was cut from. One position short, it most often lacks the last.
        return self.offset if missing in (0, 1) else max(0, self.offset - missing)

    @cached_property
    def cuts(self) -> list[Cut]:
        """Cut at a few targets of different rows, since a leak may stay inside a block of positions."""
        scored = self.layout.scored(self.prediction).clone()
        scored[:, max(0, self.size[1] - self.offset) :] = False
        scored[:, : max(0, -self.offset)] = False
        rows = [
            row for row in scored.sum(1).argsort(descending=True, stable=True).tolist() if scored[row].any()
        ]
        chosen = []
        for number in range(_CUTS):
            positions = scored[row := rows[number % len(rows)]].nonzero()[:, 0].tolist()
            chosen.append((row, positions[min(len(positions) - 1, max(0, len(positions) // 2 - 1) + number)]))
        return [self._cut(row, position) for row, position in dict.fromkeys(chosen)]

    def _cut(self, row: int, position: int) -> Cut:
        layout, place, device = self.layout, self.prediction.place, self.prediction.scored.device
        token, grid = position + self.offset, (self.size[0], layout.length)
        changed = layout.by_row(marks(self.size, self.stream.ids.device, row, slice(token, None)))
        kept = marks(grid, device, row, slice(position + 1)) & layout.scored(self.prediction)
        reached = marks(grid, device, row, slice(position + 1, None))
        region = Region(layout.marks_in_result(kept), layout.marks_in_result(reached))
        leak = Leak(self.baseline, {self.stream.place: changed}, {place: region})
        sizes = leak.sizes()
        moved = layout.per_position(torch.maximum(*leak.moved[place]))[row].tolist()
        positions = (
            at for at, size in enumerate(moved) if differs("causal", Sizes(size, *sizes[1:]).saying("", ""))
        )
        return Cut(row, token, leak, sizes, next(positions, None))

    def blind_spot(self, cut: Cut) -> int | None:
        """Count the tokens between the last that a prediction sees and its target. -1 is the target
        itself."""
        return None if cut.first_moved is None else cut.first_moved + self.offset - cut.token - 1


def heads_of(run: Run) -> list[Head]:
    """List the heads of the latest call that has any, one for each embedding whose ids hold their targets."""
    if Head not in run.shared:
        run.shared[Head] = next(filter(None, (list(_heads(scene)) for scene in run.scenes())), [])
    heads: list[Head] = run.shared[Head]
    if heads:
        return heads
    if not any(scene.call.token_streams for scene in run.scenes()):
        raise DoesNotApply("the model is given no tokens")
    raise DoesNotApply("the targets of the loss are not the tokens of the model's input")


def _heads(scene: Scene) -> Iterator[Head]:
    with_targets = [each for each in scene.predictions if each.targets]
    baseline = Baseline(scene.call, Setup(), [each.place for each in with_targets])
    found = set()
    for prediction in with_targets:
        for stream in scene.call.token_streams:
            matches = [
                (*match, layout)
                for time_axis in (1, 0)
                for layout in layouts(prediction, stream, time_axis)
                if prediction.targets and layout.class_axis == prediction.targets.class_axis
                for match in _offsets(prediction, stream, layout)
            ]
            if matches:
                share, offset, layout = max(matches, key=lambda match: match[0])
                head = Head(scene, prediction, stream, layout, offset, baseline)
                # A model that corrects its input has most of its targets at their own positions, and not all.
                is_of_the_input = head.ahead > 0 or (head.ahead == 0 and share == 1)
                if is_of_the_input and (stream.place, head.ahead) not in found:
                    found.add((stream.place, head.ahead))
                    yield head


def _offsets(prediction: Prediction, stream: Stream, layout: Layout) -> Iterator[tuple[float, int]]:
    """Yield each offset at which the input holds the targets, with the share of those that it holds there."""
    assert prediction.targets
    ids, read, classes = layout.by_row(stream.ids), prediction.targets.rows, prediction.targets.classes
    places = torch.unravel_index(read.to(ids.device), layout.grid)
    rows, positions = places[1 - layout.time_axis], places[layout.time_axis]
    missing = ids.shape[1] - layout.length
    scored = layout.scored(prediction).to(ids.device)
    steps = (1, 0, *range(2, _FURTHEST_AHEAD))
    for step, offset in dict.fromkeys((step, start + step) for start in (0, missing) for step in steps):
        inside = (positions + offset >= 0) & (positions + offset < ids.shape[1])
        row, position, targets = rows[inside], positions[inside], classes.to(ids.device)[inside]
        matches = ids[row, position + offset] == targets
        # Where a row or a document ends, the input may lack the last targets.
        goes_on = torch.nn.functional.pad(scored, (0, step))[row, position + step]
        if len(targets[matches].unique()) > 1 and int(matches.sum()) >= _FEWEST_TARGETS:
            share = float(matches[matches | goes_on].float().mean())
            yield from [(float(matches.float().mean()), offset)] * (share >= _LEAST_MATCH)
