"""Checks the number of epochs."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.excuses import default_was_replaced
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes, resumes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.readers.logs import Log
from asrun_verify.settings.naming.related import LENGTHENS_THE_RUN
from asrun_verify.topics.length.limits import (
    has_key_switched_on,
    log_may_be_partial,
    may_count_own_launch,
    raise_if_stopped_early,
)
from asrun_verify.topics.length.progress import all_steps, logged_progress, step_limit
from asrun_verify.values.numbers import finite
from asrun_verify.values.wording import shown


def _log_ends_before_the_limit(judged: Judged[Log]) -> None:
    limit, log = amount_of(judged.sources.request), judged.evidence
    stopped = (log.epoch or 0) < limit if log.format.whole_epochs else log.step != log.planned
    if stopped and not log.format.may_end_early and log.planned_epochs in (None, math.ceil(limit)):
        raise (NeverReached if log.ended else Unobserved)(
            f"the log ends at epoch {log.epoch:.4g}, before the limit"
        )


def _epochs_were_planned(judged: Judged[Log]) -> None:
    """Abstain if the Trainer planned the configured epochs, and only its count of them is off."""
    log = judged.evidence
    if log.planned_epochs == math.ceil(amount_of(judged.sources.request)):
        raise Unobserved(f"the log ends at epoch {log.epoch:.4g}, as after a resume with another batch size")


class EpochsDone(Check[Log], frozen=True):
    """The log ends at the configured epoch, less the batches that did not fill a step."""

    id = "epochs_done"
    rules_out = "A number of epochs that was dropped or overridden."
    cannot_see = "Whether an epoch held all the examples."
    next_step = "Find what else sets the run's length."
    excuses = (log_may_be_partial, _log_ends_before_the_limit, _epochs_were_planned, default_was_replaced)
    doubts = (_log_ends_before_the_limit,)

    def gather(self, sources: Sources) -> Log:
        epochs, log = amount_of(sources.request), logged_progress(sources)
        limit = step_limit(sources)
        if epochs <= 0 or (limit > 0 and (log.can(Ability.STEPS_OVERRIDE_EPOCHS) or log.step >= limit)):
            raise NotApplicable("max_steps overrides it")
        if log.epoch is None:
            raise Unobserved("the log counts no epochs")
        return log

    def judge(self, request: Any, evidence: Log) -> Outcome:
        configured, done = float(request), evidence.epoch or 0.0
        if evidence.format.whole_epochs:
            agrees = done == configured
        else:
            per_epoch = max(1.0, evidence.step / configured)
            agrees = (
                configured * per_epoch / (per_epoch + 1) - 0.01 <= done <= configured + 2 / per_epoch + 0.01
            )
        was_planned = evidence.planned_epochs in (None, math.ceil(configured))
        return Outcome(agrees and was_planned, f"epoch {done:.4g} at step {evidence.step:,}")

    def failures(self, request: Any, evidence: Log) -> Iterable[Failure]:
        # The planned epochs only copy the setting, so the epochs that were done must tell the difference.
        yield Failure("twice the epochs", 2 * float(request), evidence._replace(planned_epochs=None))


class EpochsTaken(NamedTuple):
    """The epochs and the steps that the probes saw a run complete."""

    epochs: float
    steps: int
    in_fractions: bool
    """Whether the framework counts epochs in fractions, so that each may be off by a step."""
    earlier: int = 0
    """Those of the epochs that earlier launches completed, and that the last one's count lacks."""
    may_count_own: bool = False
    """Whether the limit may mean the epochs of the last launch alone."""


def _run_may_have_stopped_early(judged: Judged[EpochsTaken]) -> None:
    if (epochs := judged.evidence.epochs) < amount_of(judged.sources.request):
        raise_if_stopped_early(judged.sources, "max_steps", f"{shown(epochs)} epochs")


def _another_setting_adds_epochs(judged: Judged[EpochsTaken]) -> None:
    sources, (epochs, steps, *_) = judged.sources, judged.evidence
    if epochs < amount_of(sources.request):
        return
    if steps == finite(sources.setting("max_steps")):
        raise NeverReached("the limit on steps overrides it")
    if has_key_switched_on(sources, LENGTHENS_THE_RUN):
        raise Unobserved(f"the run took {shown(epochs)} epochs, and another setting may add some")


def _run_may_have_phases(judged: Judged[EpochsTaken]) -> None:
    sources = judged.sources
    if judged.evidence.epochs > amount_of(sources.request) and probes.ending(sources).optimizers > 1:
        raise Unobserved("the run has several optimizers, and perhaps several phases")


class EpochCount(Check[EpochsTaken], frozen=True):
    """The run completed the configured number of epochs over all its launches, to within one step."""

    id = "epoch_count"
    rules_out = "A loop that runs more or fewer epochs, or a loader that is empty after the first."
    cannot_see = "In a plain loop that evaluates, an early end that was not meant."
    next_step = "Check the loop's range, and whether another limit ends it."
    excuses = (_run_may_have_stopped_early, _another_setting_adds_epochs, _run_may_have_phases)
    doubts = (_run_may_have_phases,)

    def gather(self, sources: Sources) -> EpochsTaken:
        epochs, plan = amount_of(sources.request), probes.plan(sources)
        limited = (finite(sources.setting("max_steps")) or 0) > 0
        overridden = limited and plan.can(Ability.STEPS_OVERRIDE_EPOCHS)
        if epochs <= 0 or (overridden and sources.field.origin == "default"):
            raise NotApplicable("max_steps sets the run's length")
        if overridden:
            raise NeverReached("max_steps overrides it")
        ending, steps = probes.ending(sources), all_steps(sources)
        if not ending.epochs:
            raise Unobserved("the loop draws from no DataLoader, so its epochs cannot be counted")
        if (earlier := resumes.epochs_before(sources.context)) is None:
            raise Unobserved("the launch resumed, and the epochs before its checkpoint were not seen")
        in_fractions, may_count_own = plan.can(Ability.COUNTS_STEPS), may_count_own_launch(sources)
        return EpochsTaken(earlier + ending.epochs, steps, in_fractions, earlier, may_count_own)

    def judge(self, request: Any, evidence: EpochsTaken) -> Outcome:
        configured, (epochs, steps, in_fractions, earlier, may_count_own) = float(request), evidence
        a_step_each = 1.01 * epochs / steps * math.ceil(configured)
        slack = min(0.99, a_step_each) if in_fractions else 0.0
        agrees = abs(configured - epochs) <= slack or (may_count_own and configured == epochs - earlier)
        return Outcome(
            agrees, f"{epochs:.4g} epochs" + f", {earlier:,} of them before the resume" * bool(earlier)
        )

    def failures(self, request: Any, evidence: EpochsTaken) -> Iterable[Failure]:
        yield Failure("a limit of twice the epochs that were done", 2 * evidence.epochs, evidence)
