"""Checks the number of optimizer steps."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.optimizer import LossScaler
from asrun_schema.probe_evidence.training import Ability
from asrun_schema.probe_evidence.updates import AppliedRates
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.length.limits import log_may_be_partial, may_count_own_launch, raise_if_stopped_early
from asrun_verify.topics.length.progress import (
    all_steps,
    backward_passes_a_step,
    logged_progress,
    micro_batches_a_step,
)
from asrun_verify.values.wording import counted


class StepsTaken(NamedTuple):
    """The steps of a run, from its log or from the probes."""

    steps: int
    noun: str
    """What a message calls one of them."""
    planned: int | None = None
    counted_by_script: bool = False
    """Whether the script's own loop counts them. It may start from 0, or leave out the skipped ones."""
    skipped: int = 0
    """The steps that a loss scaler skipped."""
    added: int | None = None
    """The steps of the last launch alone, where the limit may mean those."""


class _StepLimit(Check[StepsTaken], frozen=True):
    """Compares the steps that were taken with the limit, wherever they were counted."""

    def judge(self, request: Any, evidence: StepsTaken) -> Outcome:
        limit, (steps, noun, planned, counted_by_script, skipped, added) = float(request), evidence
        if added == limit:
            return Outcome(True, f"{counted(added, noun)} more, and {steps:,} in all")
        if counted_by_script and steps - 1 == limit:
            return Outcome(True, f"{counted(steps, noun)}, numbered 0 to {steps - 1:,}")
        if counted_by_script and steps - skipped == limit:
            return Outcome(True, counted(steps - skipped, noun))
        of_planned = f" of {planned:,} planned" if planned not in (None, steps) else ""
        return Outcome(steps == limit, counted(steps, noun) + of_planned)

    def failures(self, request: Any, evidence: StepsTaken) -> Iterable[Failure]:
        yield Failure("a limit of twice the steps that were taken", 2 * evidence.steps, evidence)


def _log_ends_before_the_limit(judged: Judged[StepsTaken]) -> None:
    limit, log = amount_of(judged.sources.request), logged_progress(judged.sources)
    if log.step < limit and log.planned in (None, limit):
        raise (NeverReached if log.ended else Unobserved)(
            f"the log ends at step {log.step:,}, before the limit"
        )


def _key_may_be_no_limit(judged: Judged[StepsTaken]) -> None:
    sources, log = judged.sources, logged_progress(judged.sources)
    is_ambiguous = log.format.named_by_script and not sources.field.name.endswith("max_steps")
    if is_ambiguous and log.step > amount_of(sources.request):
        raise Unobserved(f"the run took {log.step:,} steps, and this setting may not be a step limit")


class StepsDone(_StepLimit, frozen=True):
    """The log ends at the configured step. A run that stopped earlier leaves the limit unobserved."""

    id = "steps_done"
    rules_out = "A limit on steps that was overridden or passed."
    cannot_see = "Why a run stopped early."
    next_step = "Find what else sets the run's length."
    excuses = (log_may_be_partial, _log_ends_before_the_limit, _key_may_be_no_limit)

    def gather(self, sources: Sources) -> StepsTaken:
        if amount_of(sources.request) <= 0:
            raise NotApplicable("no limit on steps")
        log = logged_progress(sources)
        return StepsTaken(log.step, "step", log.planned)


def _run_may_have_stopped_early(judged: Judged[StepsTaken]) -> None:
    if (steps := judged.evidence.steps) < amount_of(judged.sources.request):
        raise_if_stopped_early(judged.sources, "num_train_epochs", counted(steps, "step"))


def _loop_may_count_otherwise(judged: Judged[StepsTaken]) -> None:
    """Abstain if the script may count micro-batches, another optimizer's steps, or unseen updates."""
    sources, steps = judged.sources, judged.evidence.steps
    if not judged.evidence.counted_by_script:
        return
    limit = amount_of(sources.request)
    counts_batches = limit / steps in (micro_batches_a_step(sources), backward_passes_a_step(sources))
    # An update by hand that moves nothing, as at the start of a warmup, is not seen.
    has_unseen = probes.maybe(sources, AppliedRates) and steps < limit <= _most_backward_passes(sources)
    if counts_batches or has_unseen or probes.ending(sources).optimizers > 1:
        raise Unobserved(f"the first optimizer took {counted(steps, 'step')}; the loop counts them otherwise")


def _most_backward_passes(sources: Sources) -> float:
    """Count the run's backward passes, and one more: the last is in no step if it moved nothing."""
    return sum(sources.steps()[0].figures.get("passes", ())) + 1


class StepCount(_StepLimit, frozen=True):
    """The run took the configured number of optimizer steps, over all its launches. One that a callback or a
    limit ended is unobserved. A plain loop may number its steps from 0, up to and including the limit.
    """

    id = "step_count"
    rules_out = "A run that ran out of data, or counted something else as steps."
    cannot_see = "In a plain loop that evaluates, an early end that was not meant."
    next_step = "Check what ends the loop, and whether the data lasts that long."
    excuses = (_run_may_have_stopped_early, _loop_may_count_otherwise)

    def gather(self, sources: Sources) -> StepsTaken:
        if amount_of(sources.request) <= 0:
            raise NotApplicable("the number of epochs sets the run's length")
        probes.ending(sources)
        scalers = probes.maybe(sources.aside(), LossScaler)
        return StepsTaken(
            all_steps(sources),
            "optimizer step",
            counted_by_script=not probes.plan(sources).can(Ability.COUNTS_STEPS),
            skipped=scalers[-1].skipped if scalers else 0,
            added=len(sources.steps()[0]) if may_count_own_launch(sources) else None,
        )
