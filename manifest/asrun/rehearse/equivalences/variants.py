"""Describes another way to take the first step, and compares its gradient with the unchanged one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from asrun.ablate.changes import can_be_made, changes_of, with_changes
from asrun.ablate.messages import Design, FirstStep, Key, Order, Rehearsal, Start
from asrun.rehearse.results import CannotTest, DoesNotApply, differs
from asrun_schema.manifest import Field
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed
from asrun_verify.context.meaning import meant_by

_SAME_WEIGHTS = 1e-6


@dataclass
class Unchanged:
    """What the first trial showed."""

    order: Order
    start: Start
    first: FirstStep
    second: FirstStep | None
    """The gradients of the second step, which are those of another batch."""
    design: Design

    def field(self, setting: str) -> Field | None:
        return next((each for each in self.first.fields if each.setting == setting and meant_by(each)), None)

    def key(self, setting: str) -> Key | None:
        """Find the flag or config key of a setting. One that is written in the code has none."""
        return next((each for each in self.start.keys if each.field.setting == setting), None)

    def varied(self, how: Rehearsal, values: list[tuple[Key, Any]] | None = None) -> Order:
        """Order one step, with these keys changed."""
        if not any(map(any, self.first.gradients.values())):
            raise CannotTest("the optimizer's first step was given no gradient that asrun can read")
        changes = []
        for key, value in values or []:
            # Of the ways to switch a bare flag off, the last is to leave it out, which any parser takes.
            ways = [ways[-1] for ways in changes_of(key, self.start, [value])[0] if can_be_made(ways[-1])]
            if not ways:
                raise CannotTest(f"asrun could not find where to change {key.name}")
            changes += ways[:1]
        order = msgspec.structs.replace(self.order, rehearsal=how, program=self.start.program)
        return with_changes(order, changes)


class Variant(NamedTuple):
    """Another way to take the first step."""

    order: Order
    change: str
    """The change in the user's words, such as `eager attention instead of sdpa`."""
    key: str | None = None
    keeps_batches: bool = True
    """Whether the batches stay as they are, so that only the operations can show that the change was made."""
    may_be_meant: str | None = None


def compared(
    test: str, variant: Variant, unchanged: Unchanged, other: FirstStep, noise: Callable[[], float]
) -> Rehearsed:
    """Compare the first gradients, if nothing else differs between the two trials."""
    first, change = unchanged.first, f"with {variant.change},"
    if apart(first.weights, other.weights) > _SAME_WEIGHTS:
        raise CannotTest(f"{change} the training begins with other weights")
    has_same_rows = first.drawn == other.drawn is not None and not unchanged.design.data_is_random
    if first.examples != other.examples and (variant.keeps_batches or not has_same_rows):
        raise CannotTest(f"{change} the first step has other examples")
    if first.draws != other.draws:
        raise DoesNotApply(f"{change} the model makes other random draws, even with dropout off")
    if variant.keeps_batches and (first.operations, first.gradients) == (other.operations, other.gradients):
        raise DoesNotApply(f"{change} the same operations run")
    control = apart(first.gradients, unchanged.second.gradients) if unchanged.second else 0.0
    held, broken = f"{change} the first gradient is the same", f"{change} the first gradient changed"
    measure = Measure(held, broken, apart(first.gradients, other.gradients), 0.0, control)
    if differs(test, measure):
        measure.noise = noise()
    is_broken = differs(test, measure) and variant.keeps_batches
    module = _first_to_differ(first, other, measure) if is_broken else None
    return Rehearsed(test, [measure], key=variant.key, module=module, may_be_meant=variant.may_be_meant)


def apart(first: dict[str, list[float]], second: dict[str, list[float]]) -> float:
    """Return the size of the difference between two sets of sketches, as a share of the larger."""
    size = max(map(len, [*first.values(), *second.values()]), default=0)
    names = [*{**first, **second}]
    a, b = (np.array([each.get(name) or [0.0] * size for name in names]) for each in (first, second))
    return float(np.linalg.norm(a - b) / max(float(np.linalg.norm(a)), float(np.linalg.norm(b)), 1e-30))


def _first_to_differ(first: FirstStep, other: FirstStep, measure: Measure) -> str | None:
    least = max(1e-4, measure.noise)
    common = (name for name in first.outputs if name in other.outputs)
    return next((n for n in common if apart({n: first.outputs[n]}, {n: other.outputs[n]}) > least), None)
