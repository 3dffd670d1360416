"""Tests that the loss weighs each target as one large batch would.

It applies where a step has several micro-batches or ranks, and a cross-entropy that weighs the targets of
each alike. It changes nothing, and compares the weights, which the loss's gradient gives.
"""

from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun.capture import requests
from asrun.rehearse.results import DoesNotApply, differs
from asrun.rehearse.trial.run import Run, Watch
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed
from asrun_verify.values.numbers import count

ID = "same_weights"
_ALIKE = 0.05
"""The weights of a micro-batch count as one weight if they are within this share of it, as in 16 bits."""


class Part(NamedTuple):
    """The loss of one micro-batch on one rank."""

    head: str
    targets: int
    weight: float
    spread: float
    """How far the weights that were read lie from `weight`, as a share of it."""


class Weights(Watch):
    """Keeps the weight of the targets in each backward pass, by step."""

    def __init__(self) -> None:
        self.steps: dict[int, list[Part | None]] = {}
        self.is_divided_later = False
        self._size = 0.0

    def after_backward(self, run: Run) -> None:
        for latest in run.passes[:1]:
            read = [(scene, each) for scene in latest.scenes for each in scene.predictions if each.targets]
            part = None
            for scene, each in read if len({scene for scene, _ in read}) == 1 else ():
                assert each.targets
                if len(weights := each.targets.weights) and (weight := float(weights.median())) > 0:
                    spread = float((weights / weight - 1).abs().quantile(0.9))
                    found = Part(type(scene.call.module).__name__, each.targets.count_scored, weight, spread)
                    part = min(filter(None, (part, found)), key=lambda part: part.spread)
            self.steps.setdefault(latest.step, []).append(part)
            self._size = _gradient_size(run)

    def before_update(self, run: Run, optimizer: Any) -> None:
        passes, size = run.training.backward_passes, _gradient_size(run)
        self.is_divided_later |= passes > 1 and abs(size * passes - self._size) <= 0.02 * self._size


def _gradient_size(run: Run) -> float:
    model = run.training.model()
    gradients = (p.grad for p in (model.parameters() if model is not None else ()) if p.grad is not None)
    return next((float(each.float().norm()) for each in gradients if not hasattr(each, "placements")), -1.0)


def share(run: Run) -> dict[int, list[Part | None]]:
    return run.watch(Weights).steps


def run(run: Run) -> Rehearsed:
    by_rank: list[dict[int, list[Part | None]]] = run.of_ranks(ID)
    steps = [[part for each in by_rank for part in each.get(step, [None])] for step in by_rank[0]]
    if not any(len(parts) > 1 for parts in steps):
        raise DoesNotApply("each step has one batch on one rank")
    readable = [[part for part in parts if part] for parts in steps if len(parts) > 1 and all(parts)]
    if not readable or any(len({part.head for part in parts}) > 1 for parts in readable):
        raise DoesNotApply("the loss is not one cross-entropy whose weights can be read")
    if any(part.spread > _ALIKE for parts in readable for part in parts):
        raise DoesNotApply("the loss is no plain cross-entropy that weighs the targets of a batch alike")
    unit = "micro-batch" if len(readable[0]) > len(by_rank) else "rank"
    measures = [_evenness(parts, unit) for parts in readable]
    configured = count(requests.value_of("gradient_accumulation_steps", run.training.requests)) or 1
    if configured > 1 and not run.watch(Weights).is_divided_later:
        whole = (parts for parts in readable if len(parts) == configured * len(by_rank))
        measures += [_scale(parts, configured, len(by_rank)) for parts in whole]
    worst = max(measures, key=lambda measure: measure.difference - 5 * measure.noise)
    control = max(measure.control for measure in measures)
    measure = Measure(measures[0].held, worst.broken, worst.difference, worst.noise, control)
    if not differs(ID, replace(measure, difference=max(control, worst.difference))):
        raise DoesNotApply(f"each {unit} has about the same number of targets")
    run.design.weights_are_known = True
    return Rehearsed(ID, [measure])


def _evenness(parts: list[Part], unit: str) -> Measure:
    light, heavy = min(parts, key=lambda part: part.weight), max(parts, key=lambda part: part.weight)
    broken = (
        f"a target counts {heavy.weight / light.weight:.3g} times as much in a {unit} with "
        f"{heavy.targets:,} of them as in one with {light.targets:,}, "
        "so the weights differ from those of one large batch"
    )
    averaged = [part._replace(weight=1 / part.targets) for part in parts]
    held = f"a target counts the same in each {unit} of a step"
    return Measure(
        held, broken, _unevenness(parts), max(part.spread for part in parts), _unevenness(averaged)
    )


def _unevenness(parts: list[Part]) -> float:
    targets = sum(part.targets for part in parts)
    mean = sum(part.weight * part.targets for part in parts) / targets
    return float((sum(part.targets * (part.weight / mean - 1) ** 2 for part in parts) / targets) ** 0.5)


def _scale(parts: list[Part], passes: int, ranks: int) -> Measure:
    """Compare the step's whole weight with a mean's. Any other total may be a loss scale or a coefficient."""
    total = sum(part.weight * part.targets for part in parts) / ranks
    for wrong, cause in ((passes, "are not divided"), (1 / passes, "are divided twice")):
        if abs(total / wrong - 1) < _ALIKE:
            broken = f"the {passes} micro-batches {cause} by their number, which changes the gradient"
            return Measure("", broken, abs(wrong - 1), 0, passes - 1)
    return Measure("", "", 0, 0, passes - 1)
