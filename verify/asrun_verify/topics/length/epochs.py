"""The number of epochs."""

import math
import re
from collections.abc import Iterable
from typing import Any

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import amount_of, unless_replaced
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.readers.logs import Log
from asrun_verify.topics.length.limits import has_typed, unless_log_is_partial, unless_stopped_early
from asrun_verify.topics.length.progress import logged_progress, step_limit
from asrun_verify.values.numbers import finite
from asrun_verify.values.wording import shown

_LENGTHENS = re.compile(r"(cooldown|extra|pretrain|finetune)_epochs")


class EpochsDone(Check[Log], frozen=True):
    """The log ends at the configured epoch, less the batches that did not fill a step."""

    id = "epochs_done"
    rules_out = "A number of epochs that was dropped or overridden."
    cannot_see = "Whether an epoch held all the examples."
    next_step = "Find what else sets the run's length."

    def gather(self, sources: Sources) -> Log:
        request, log = amount_of(sources.request), logged_progress(sources)
        limit = step_limit(sources)
        if request <= 0 or (limit > 0 and (log.can(Ability.STEPS_OVERRIDE_EPOCHS) or log.step >= limit)):
            raise NotApplicable("max_steps overrides it")
        if log.epoch is None:
            raise Unobserved("the log counts no epochs")
        unless_log_is_partial(self, request, log)
        stopped = log.epoch < request if log.format.whole_epochs else log.step != log.planned
        stopped = stopped and not log.format.may_end_early
        if stopped and log.planned_epochs in (None, math.ceil(request)):
            raise (NeverReached if log.ended else Unobserved)(
                f"the log ends at epoch {log.epoch:.4g}, before the limit"
            )
        if log.planned_epochs == math.ceil(request) and not self.judge(request, log).agrees:
            raise Unobserved(
                f"the log ends at epoch {log.epoch:.4g}, as after a resume with another batch size"
            )
        return unless_replaced(self, sources, log)

    def judge(self, request: Any, evidence: Log) -> Outcome:
        asked, done = float(request), evidence.epoch or 0.0
        per_epoch = max(1.0, evidence.step / asked)
        agrees = asked * per_epoch / (per_epoch + 1) - 0.01 <= done <= asked + 2 / per_epoch + 0.01
        if evidence.format.whole_epochs:
            agrees = done == asked
        planned = evidence.planned_epochs in (None, math.ceil(asked))
        return Outcome(agrees and planned, f"epoch {done:.4g} at step {evidence.step:,}")

    def failures(self, request: Any, evidence: Log) -> Iterable[Failure]:
        yield Failure("twice the epochs", 2 * float(request), evidence._replace(planned_epochs=None))


class EpochCount(Check[tuple[float, float]], frozen=True):
    """The run completed the configured number of epochs, to within one step."""

    id = "epoch_count"
    rules_out = "A loop that runs more or fewer epochs, or a loader that is empty after the first."
    cannot_see = "In a plain loop that evaluates, an early end that was not meant."
    next_step = "Check the loop's range, and whether another limit ends it."

    def gather(self, sources: Sources) -> tuple[float, float]:
        request, plan = amount_of(sources.request), probes.plan(sources)
        limited = (finite(sources.setting("max_steps")) or 0) > 0
        overridden = limited and plan.can(Ability.STEPS_OVERRIDE_EPOCHS)
        if request <= 0 or (overridden and sources.field.origin == "default"):
            raise NotApplicable("max_steps sets the run's length")
        if overridden:
            raise NeverReached("max_steps overrides it")
        ending, steps = probes.ending(sources), sources.steps()[0]
        if not ending.epochs:
            raise Unobserved("the loop draws from no DataLoader, so its epochs cannot be counted")
        one_step = 1.01 * ending.epochs / steps.numbers[-1] * math.ceil(request)
        slack = min(0.99, one_step) if plan.can(Ability.COUNTS_STEPS) else 0.0
        if ending.epochs < request - slack:
            unless_stopped_early(sources, "max_steps", f"{shown(ending.epochs)} epochs")
        if ending.epochs > request + slack and steps.numbers[-1] == finite(sources.setting("max_steps")):
            raise NeverReached("the limit on steps overrides it")
        if ending.epochs > request + slack and has_typed(sources, _LENGTHENS):
            raise Unobserved(f"the run took {shown(ending.epochs)} epochs, and another setting may add some")
        if ending.epochs > request and ending.optimizers > 1:
            raise Unobserved("the run has several optimizers, and perhaps several phases")
        return ending.epochs, slack

    def judge(self, request: Any, evidence: tuple[float, float]) -> Outcome:
        return Outcome(abs(float(request) - evidence[0]) <= evidence[1], f"{evidence[0]:.4g} epochs")
