"""Checks that a resumed launch began with the weights of its checkpoint."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.resuming import SavedState, SavedWeights, Snapshot, StartingState
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes, resumes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.record.evidence import LaunchRecord
from asrun_verify.record.states import of_lowest_rank, saved_weights, starting_state
from asrun_verify.values.wording import counted

_FEWEST_VALUES = 16
_LEAST_CORRELATION = 0.6


class LoadedWeights(NamedTuple):
    """The parameters that had been trained by the checkpoint, and what the next launch had in their place."""

    step: int
    trained: int
    loaded: int
    untrained: int
    """Those that have the very values with which the training once began."""
    are_unrelated: bool = False
    """Whether a network's weights do not even resemble the saved ones, as after a new random start."""
    swapped: int = 0
    """Those that began as another tensor of the checkpoint, although it held the trained ones too."""


def _may_be_another_form(judged: Judged[LoadedWeights]) -> None:
    """Abstain on weights that are only not the same, such as an average or an earlier copy that was saved."""
    if not (judged.evidence.untrained or judged.evidence.are_unrelated or judged.evidence.swapped):
        raise Unobserved(f"{judged.outcome.observed}, and they may have been saved in another form")


class WeightsLoaded(Check[LoadedWeights], frozen=True):
    """A resumed launch began with every parameter that had been trained, as it was at the checkpoint."""

    id = "weights_loaded"
    rules_out = (
        "A resume that restores the optimizer or the step, and leaves out the model or a part of it, or "
        "loads the checkpoint's averaged weights over it."
    )
    cannot_see = "Buffers, sharded parameters, and a checkpoint whose saving was not seen."
    next_step = (
        "Load the checkpoint's weights into the model that is trained, with `strict=True`, and no others."
    )
    excuses = (_may_be_another_form,)

    def gather(self, sources: Sources) -> LoadedWeights:
        context = sources.context
        if context.earlier is None:
            raise NotApplicable("the launch did not resume from a checkpoint")
        probes.every(sources, StartingState)
        start, saved = starting_state(context.record), resumes.checkpoint_of(context)
        found = list(saved_weights(saved, start)) if saved else []
        if not (saved and found):
            raise Unobserved("the weights are sharded, or the earlier launch was not seen to save them")
        began_with = {sample for each in start for sample in each.weights.values()}
        earlier_starts = [starting_state(each.record) for each in resumes.launches(context.earlier)]
        untrained = sum(
            any(
                each.optimizer < len(first) and first[each.optimizer].weights.get(each.place) in began_with
                for first in earlier_starts
            )
            for each in found
            if not each.is_loaded
        )
        loaded, step = sum(each.is_loaded for each in found), resumes.steps_before(context)
        others = _saved_beside(context.earlier.record, saved.step)
        swapped = sum(
            each.optimizer < len(start) and start[each.optimizer].weights.get(each.place) in others
            for each in found
            if not each.is_loaded
        )
        return LoadedWeights(step, len(found), loaded, untrained, _are_unrelated(start, saved), swapped)

    def judge(self, request: Any, evidence: LoadedWeights) -> Outcome:
        step, trained, loaded, *_ = evidence
        observed = (
            f"a start with {loaded:,} of {counted(trained, 'trained tensor')} as saved after step {step:,}"
        )
        if evidence.swapped:
            observed += (
                f"; {evidence.swapped:,} began as other tensors of that checkpoint, such as an average"
            )
        return Outcome(loaded == trained, observed)

    def failures(self, request: Any, evidence: LoadedWeights) -> Iterable[Failure]:
        yield Failure("a tensor that was not loaded", request, evidence._replace(loaded=evidence.trained - 1))


def _saved_beside(record: LaunchRecord, step: int) -> set[str]:
    """Return the samples of the other tensors that were saved at a step, if the trained ones were too."""
    saves = [each for each in of_lowest_rank(record, SavedWeights) if each.step == step]
    has_trained = any(each.has_trained for each in saves)
    return {sample for each in saves for sample in each.others} if has_trained else set()


def _are_unrelated(start: list[Snapshot], saved: SavedState) -> bool:
    """Tell whether an optimizer's largest matrix resembles none of its kind at the checkpoint."""
    for own in start:
        alike = [each.values for each in saved.optimizers if each.form == own.form and any(each.values)]
        is_telling = alike and len(own.values) >= _FEWEST_VALUES
        if is_telling and all(_correlation(own.values, values) < _LEAST_CORRELATION for values in alike):
            return True
    return False


def _correlation(left: list[float], right: list[float]) -> float:
    length = math.hypot(*left) * math.hypot(*right)
    return sum(a * b for a, b in zip(left, right, strict=False)) / length if length else 0.0
