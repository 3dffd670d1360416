"""A warmup of any shape, measured from the learning rates that the steps used."""

import math
import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import amount_of, is_typed
from asrun_verify.context import probes
from asrun_verify.context.directory import first_step
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.learning_rate.fit import OTHER_GROUPS
from asrun_verify.topics.learning_rate.rate_scaling import is_scaled
from asrun_verify.topics.learning_rate.rate_trace import RateTrace, rate_trace, steps_an_epoch, whole_trace
from asrun_verify.values.wording import counted

_ABOUT_THE_RATE = re.compile(r"(^|[._])(lr|sched)")


class Climb(NamedTuple):
    steps: int
    """Those before the first one at the highest learning rate."""
    slack: float
    """A loop may count from 0 or from 1, and may change the learning rate once an epoch."""
    unit: float
    """The steps that a configured value of 1 stands for."""


class WarmupLength(Check[Climb], frozen=True):
    """The learning rate rose to its highest in the configured number of steps or epochs, or share of the
    run, whatever follows. A length that is not in epochs can only be confirmed: `warmup_ends` is its guard.
    """

    id = "warmup_length"
    rules_out = "A warmup that was dropped, or one in epochs that was counted in steps."
    cannot_see = "An error of one epoch where the learning rate changes once an epoch, and a resumed run."
    next_step = "Convert the warmup to the unit in which the scheduler is stepped."

    unit: Literal["steps", "epochs", "share"] = "steps"

    def gather(self, sources: Sources) -> Climb:
        request = amount_of(sources.request)
        if request < 0 or (self.unit != "epochs" and probes.plan(sources).can(Ability.OWNS_SCHEDULE)):
            raise NotApplicable("no warmup is configured, or Trainer's schedule is checked as a whole")
        trace = whole_trace(sources)
        climb = self._climb(sources, trace)
        if request * climb.unit >= trace.steps and (trace.is_rising or trace.steps == climb.unit):
            raise NeverReached(f"the run ended inside its warmup, after {counted(trace.steps, 'step')}")
        if self.judge(request, climb).agrees:
            return climb
        if self.unit != "epochs" or (not climb.steps and (request <= 1 or not _is_of_the_rate(sources))):
            raise Unobserved(f"{self.judge(request, climb).observed}, and the setting may mean another thing")
        return climb

    def _climb(self, sources: Sources, trace: RateTrace) -> Climb:
        unit = steps_an_epoch(sources) if self.unit == "epochs" else 1
        stride = trace.peak.start - trace.rise[-2].start if trace.top else 0
        steps = trace.peak.start if trace.top else 0
        return Climb(steps, min(stride, unit) + 1, trace.steps if self.unit == "share" else unit)

    def judge(self, request: Any, evidence: Climb) -> Outcome:
        steps, slack, unit = evidence
        asked = float(request) * unit
        agrees = bool(steps) == bool(asked) and -slack < steps - asked <= 1.5
        length = counted(steps, "step") + (f" ({steps / unit:.3g} epochs)" if self.unit == "epochs" else "")
        return Outcome(agrees, f"a learning rate that rose for {length}" if steps else "no warmup")

    def failures(self, request: Any, evidence: Climb) -> Iterable[Failure]:
        if evidence.steps:
            yield Failure("no warmup", request, evidence._replace(steps=0))
        yield Failure("a longer warmup", request, evidence._replace(steps=2 * evidence.steps + 2))


def _is_of_the_rate(sources: Sources) -> bool:
    """The first epochs of a run may also warm up a head, or the weight of a loss."""
    beside = any(is_typed(sources, setting) for setting in ("warmup_lr", "lr_scheduler_type", "min_lr"))
    return beside or bool(_ABOUT_THE_RATE.search(sources.field.name))


class WarmupStart(Check[list[float]], frozen=True):
    """The warmup began at the configured learning rate, or one increment above it."""

    id = "warmup_start"
    rules_out = "A first learning rate that never reached the scheduler, which then began at 0."
    cannot_see = OTHER_GROUPS
    next_step = "Pass it to the scheduler."

    def gather(self, sources: Sources) -> list[float]:
        request = amount_of(sources.request)
        if first_step(sources):
            raise NotApplicable("the launch resumed")
        trace = rate_trace(sources)
        rates = [level.rate for level in trace.levels[: min(2, trace.top + 1)]]
        starts = [rates[0], max(0.0, 2 * rates[0] - rates[-1])]
        if self.judge(request, starts).agrees:
            return starts
        if not trace.top and sources.setting("warmup_epochs", sources.setting("warmup_steps")) == 0:
            raise NeverReached("the warmup is switched off")
        if not trace.top or is_scaled(sources) or request >= 0.98 * trace.peak.rate:
            raise Unobserved(f"the first learning rate was {rates[0]:.4g}, and this may be another one")
        return starts

    def judge(self, request: Any, evidence: list[float]) -> Outcome:
        near = (math.isclose(s, float(request), rel_tol=1e-4, abs_tol=1e-9 * evidence[0]) for s in evidence)
        return Outcome(any(near), f"a first learning rate of {evidence[0]:.4g}")

    def failures(self, request: Any, evidence: list[float]) -> Iterable[Failure]:
        yield Failure("a warmup from another learning rate", request, [0.0 if float(request) else 1.0])
