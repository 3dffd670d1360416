"""Checks that a resumed launch began with the optimizer's state of its checkpoint."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from asrun_schema.probe_evidence.optimizer import Optimizer
from asrun_schema.probe_evidence.resuming import SavedState, Snapshot, StartingState
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes, resumes
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.record.states import of_lowest_rank, starting_state

State = Literal["fresh", "of another step", "unknown", "kept", "none"]
_WORST_FIRST: dict[State, str] = {
    "fresh": "a fresh optimizer",
    "of another step": "the optimizer's state of another step",
    "unknown": "an optimizer whose state is not the one that was seen at that step",
    "kept": "the optimizer's state",
    "none": "an optimizer that keeps no state",
}


class OptimizerAtStart(NamedTuple):
    """The step after which a launch began, and the state that its optimizers had then."""

    step: int
    state: State


def _state_may_be_converted(judged: Judged[OptimizerAtStart]) -> None:
    if judged.evidence.state == "unknown":
        raise Unobserved(f"{judged.outcome.observed}: it may have been converted, or be meant to be new")


class StateKept(Check[OptimizerAtStart], frozen=True):
    """A launch that resumed, or was configured to, began after step 0, and each optimizer had the state that
    it had when the weights were saved.
    """

    id = "state_kept"
    rules_out = "A resume that started over, that lost the optimizer's moments, or that took older ones."
    cannot_see = "Whether a sharded state, or one whose saving was not seen, is that of the same step."
    next_step = (
        "Save the optimizer's `state_dict()` with the weights, and load both. "
        "With Trainer, pass the checkpoint to `train(resume_from_checkpoint=...)`."
    )
    excuses = (_state_may_be_converted,)
    is_final = finality.always

    def gather(self, sources: Sources) -> OptimizerAtStart:
        context = sources.context
        if not sources.request or context.launch is None:
            raise NotApplicable("no resume is configured")
        optimizer, step = probes.every(sources, Optimizer)[0], context.launch.first_step
        if not step and not probes.plan(sources).can(Ability.COUNTS_STEPS):
            raise Unobserved("the launch continues no recorded one, and its optimizer has counted no steps")
        if (saved := resumes.checkpoint_of(context)) and probes.maybe(sources, StartingState):
            states = {_state_of(each, saved, context) for each in starting_state(context.record)}
            states |= {"fresh"} if _only_some_ranks_have_state(sources) else set()
            return OptimizerAtStart(step, min(states, key=list(_WORST_FIRST).index))
        state: State = "kept" if optimizer.has_state else "fresh" if optimizer.keeps_state else "none"
        return OptimizerAtStart(step, state)

    def judge(self, request: Any, evidence: OptimizerAtStart) -> Outcome:
        step, state = evidence
        observed = f"a start after step {step:,}" + f" with {_WORST_FIRST[state]}" * bool(step)
        return Outcome(bool(step) and state in ("kept", "none"), observed)

    def failures(self, request: Any, evidence: OptimizerAtStart) -> Iterable[Failure]:
        yield Failure("a start from step 0", request, evidence._replace(step=0))
        if evidence.state != "none":
            yield Failure("a fresh optimizer", request, evidence._replace(state="fresh"))


def _only_some_ranks_have_state(sources: Sources) -> bool:
    """Tell whether a rank began with no state in the optimizer that the lowest rank has a whole state for."""
    lowest, *others = (found[0].optimizer for found in probes.by_rank(sources, StartingState).values())
    return bool(lowest.state) and any(each.form == lowest.form and each.state is None for each in others)


def _state_of(own: Snapshot, saved: SavedState, context: LaunchContext) -> State:
    """Compare one optimizer with those of its form that the checkpoint's launch had."""
    alike = [each.state for each in saved.optimizers if each.form == own.form]
    if not any(state is not None for state in alike):
        # It keeps no state, or had not stepped yet. One in the place of another may begin a new phase.
        forms = {each.form for each in starting_state(context.record)}
        replaces = not alike and any(e.state is not None and e.form not in forms for e in saved.optimizers)
        return "unknown" if replaces else "none"
    if own.state in alike and own.state is not None:
        return "kept"
    if None in alike:  # The loop has dropped such an optimizer before, and may build one for each epoch.
        return "unknown"
    earlier = resumes.launches(context)[:-1]
    if own.state is None or (own.state and own.state in {e.state for e in starting_state(earlier[0].record)}):
        return "fresh"
    if not own.state or "" in alike:
        return "kept"
    others = (one for each in earlier for one in of_lowest_rank(each.record, SavedState))
    return (
        "of another step"
        if any(own.state == e.state for one in others for e in one.optimizers)
        else "unknown"
    )
