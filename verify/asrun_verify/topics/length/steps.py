"""The number of optimizer steps."""

from typing import Any, NamedTuple

from asrun_schema.probe_evidence.optimizer import LossScaler
from asrun_schema.probe_evidence.training import Ability
from asrun_schema.probe_evidence.updates import AppliedRates
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.readers.logs import Log
from asrun_verify.topics.length.limits import unless_log_is_partial, unless_stopped_early
from asrun_verify.topics.length.progress import backward_passes_a_step, logged_progress, micro_batches_a_step
from asrun_verify.values.wording import counted


class StepsDone(Check[Log], frozen=True):
    """The log ends at the configured step. A run that stopped earlier leaves the limit unobserved."""

    id = "steps_done"
    rules_out = "A limit on steps that was overridden or passed."
    cannot_see = "Why a run stopped early."
    next_step = "Find what else sets the run's length."

    def gather(self, sources: Sources) -> Log:
        request = amount_of(sources.request)
        if request <= 0:
            raise NotApplicable("no limit on steps")
        log = logged_progress(sources)
        unless_log_is_partial(self, request, log)
        if log.step < request and log.planned in (None, request):
            raise (NeverReached if log.ended else Unobserved)(
                f"the log ends at step {log.step:,}, before the limit"
            )
        if log.format.named_by_script and log.step > request and not sources.field.name.endswith("max_steps"):
            raise Unobserved(f"the run took {log.step:,} steps, and this setting may not be a step limit")
        return log

    def judge(self, request: Any, evidence: Log) -> Outcome:
        planned = f" of {evidence.planned:,} planned" if evidence.planned not in (None, evidence.step) else ""
        return Outcome(evidence.step == float(request), counted(evidence.step, "step") + planned)


class Taken(NamedTuple):
    steps: int
    from_zero: bool = False


class StepCount(Check[Taken], frozen=True):
    """The run took the configured number of optimizer steps. One that a callback or a limit ended is
    unobserved. A plain loop may number its steps from 0, up to and including the limit.
    """

    id = "step_count"
    rules_out = "A run that ran out of data, or counted something else as steps."
    cannot_see = "In a plain loop that evaluates, an early end that was not meant."
    next_step = "Check what ends the loop, and whether the data lasts that long."

    def gather(self, sources: Sources) -> Taken:
        request = amount_of(sources.request)
        if request <= 0:
            raise NotApplicable("the number of epochs sets the run's length")
        ending, last = probes.ending(sources), sources.steps()[0].numbers[-1]
        if last < request:
            unless_stopped_early(sources, "num_train_epochs", counted(last, "step"))
        if last != request and not probes.plan(sources).can(Ability.COUNTS_STEPS):
            if last == request + 1:
                return Taken(last, from_zero=True)
            if (scalers := probes.maybe(sources, LossScaler)) and last - scalers[-1].skipped == request:
                return Taken(int(request))  # The loop counts only the steps that its scaler did not skip.
            each = (micro_batches_a_step(sources), backward_passes_a_step(sources))
            # An update by hand that moves nothing, as at the start of a warmup, is not seen.
            unseen = probes.maybe(sources, AppliedRates) and last < request <= _backward_passes(sources)
            if request / last in each or ending.optimizers > 1 or unseen:
                raise Unobserved(
                    f"the first optimizer took {counted(last, 'step')}; the loop counts them otherwise"
                )
        return Taken(last)

    def judge(self, request: Any, evidence: Taken) -> Outcome:
        steps, from_zero = evidence
        numbered = f", numbered 0 to {steps - 1:,}" * from_zero
        return Outcome(float(request) == steps - from_zero, counted(steps, "optimizer step") + numbered)


def _backward_passes(sources: Sources) -> float:
    """The last pass of the run is in no step if it moved nothing."""
    return sum(sources.steps()[0].figures.get("passes", ())) + 1
