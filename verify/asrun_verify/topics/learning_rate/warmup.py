"""The length of the warmup."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import amount_of, is_typed, unless_replaced
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.learning_rate.fit import OTHER_GROUPS, CurveCheck, CurveFit, name_of
from asrun_verify.topics.learning_rate.learning_rates import (
    has_known_schedules,
    planned_steps,
    replaced_by,
    step_curve,
)
from asrun_verify.values.numbers import finite
from asrun_verify.values.schedules import WITHOUT_WARMUP, Curve, warmup_length
from asrun_verify.values.wording import counted, shown


class WarmupCurve(CurveCheck, frozen=True):
    """The logged learning rates rise for the configured number of steps, or share of the run."""

    id = "warmup_curve"
    rules_out = "A warmup that was dropped, or that ran for another length."
    next_step = "Look for a scheduler built by hand. From version 5, transformers reads only warmup_steps."

    def gather(self, sources: Sources) -> CurveFit:
        request, is_ratio = amount_of(sources.request), sources.field.setting == "warmup_ratio"
        other = finite(sources.setting("warmup_steps" if is_ratio else "warmup_ratio"))
        if not request and other:
            raise NotApplicable("the other setting gives the warmup")
        reading = self.reading(sources)._replace(is_ratio=is_ratio)
        if reading.ran is None or (reading.ran != reading.asked and replaced_by(sources)):
            raise Unobserved("the learning rates follow no known schedule, so the warmup cannot be measured")
        ignored = reading.asked.name in WITHOUT_WARMUP and reading.ran.name == reading.asked.name
        if request and ignored and sources.subject.files and has_known_schedules(sources):
            raise Unobserved(f"the {reading.asked.name} schedule has no warmup")
        if not self.judge(request, reading).agrees:
            if is_ratio and other and is_typed(sources, "warmup_steps"):
                raise NeverReached(f"warmup_steps = {shown(other)} overrides it")
            _unless_too_short(
                request * (reading.asked.total if is_ratio or request < 1 else 1), reading.ran.warmup
            )
        return unless_replaced(self, sources, reading)

    def judge(self, request: Any, evidence: CurveFit) -> Outcome:
        assert evidence.ran
        ran, amount, total = evidence.ran, float(request), evidence.asked.total
        lengths = {warmup_length(amount, total, evidence.is_ratio)}
        if evidence.is_ratio:  # Scripts that turn a ratio into steps themselves mostly round it down.
            lengths |= {int(amount * total)} - {0}
            if (
                abs(ran.warmup - amount * total) <= 0.05 * amount * total
            ):  # Some only estimate the run's length.
                lengths.add(ran.warmup)
        if amount and not evidence.curve.exact:  # A loop may start one step into the ramp, and end it alike.
            lengths |= {length + 1 for length in lengths}
        name = "constant_with_warmup" if ran.name == "constant" else ran.name
        agrees = any(evidence.fits_with(name=name, warmup=length) for length in lengths)
        return evidence.outcome(
            agrees, f"a warmup of {counted(ran.warmup, 'step')}" if ran.warmup else "no warmup"
        )

    def failures(self, request: Any, evidence: CurveFit) -> Iterable[Failure]:
        in_steps, total = evidence._replace(is_ratio=False), evidence.asked.total
        length = warmup_length(float(request), total, evidence.is_ratio)
        if length:
            yield Failure("no warmup", 0, in_steps)
        yield Failure("a longer warmup", 2 * length or max(2, total // 20), in_steps)


def _unless_too_short(asked: float, ran: int) -> None:
    """A share may round down to nothing, and a warmup of one step is only a step at 0, so some take two."""
    if (0 < asked < 1 and not ran) or (1 <= asked < 2 and ran == 2):
        raise NeverReached("the warmup is too short to be measured")


class Warmup(NamedTuple):
    schedule: str
    total: int | None
    is_ratio: bool


class WarmupPossible(Check[Warmup], frozen=True):
    """The configured warmup can happen: the schedule has one, and the run is longer than it."""

    id = "warmup_possible"
    guard = True
    rules_out = "A warmup under the constant schedule, or one that outlasts the run."
    cannot_see = "Whether the warmup ran."
    next_step = (
        "Use constant_with_warmup for a flat learning rate, and give a short run its warmup as a share."
    )

    def gather(self, sources: Sources) -> Warmup:
        is_ratio = sources.field.setting == "warmup_ratio"
        overridden = is_ratio and finite(sources.setting("warmup_steps"))
        if amount_of(sources.request) <= 0 or overridden or replaced_by(sources):
            raise NotApplicable("no warmup is configured for the Trainer's own scheduler")
        if not has_known_schedules(sources):
            raise NotApplicable("outside the Trainer, a schedule's name and unit may mean anything")
        return Warmup(name_of(sources.setting("lr_scheduler_type")), planned_steps(sources), is_ratio)

    def judge(self, request: Any, evidence: Warmup) -> Outcome:
        schedule, total, is_ratio = evidence
        if schedule in WITHOUT_WARMUP:
            return Outcome(False, f"the {schedule} schedule, which ignores a warmup")
        if total is None:
            return Outcome(True, "a schedule that has a warmup")
        length, run = warmup_length(float(request), total, is_ratio), f"a run of {counted(total, 'step')}"
        if length > total:
            return Outcome(
                False, f"{run}, whose learning rate never passed {(total - 1) / length:.1%} of the peak"
            )
        long = f"the warmup takes {length / total:.0%} of the run" if 2 * length > total else None
        return Outcome(True, run, long)


class StepWarmup(WarmupCurve, frozen=True):
    """The learning rates that the optimizer's steps used rise for the configured number of steps, or share of
    the run.
    """

    id = "step_warmup"
    cannot_see = OTHER_GROUPS
    is_final = finality.if_trainer_schedules

    def curve(self, sources: Sources) -> Curve:
        return step_curve(sources)


class Rise(NamedTuple):
    nearly: int
    """The first step with nine tenths of the highest learning rate."""
    done: float | None
    """The micro-batches up to one step past the highest learning rate, if it rose and the run went on."""


class WarmupEnds(Check[Rise], frozen=True):
    """Whatever the schedule, the learning rate was near its highest by twice the configured number of warmup
    steps, and did not peak well before that number.
    """

    id = "warmup_ends"
    guard = True
    rules_out = "A schedule in steps that is stepped once an epoch, or once for each rank."
    cannot_see = "A warmup that is off by less than the accumulation."
    next_step = (
        'Step the scheduler once after each optimizer step; in Lightning, give it `"interval": "step"`.'
    )

    def gather(self, sources: Sources) -> Rise:
        if amount_of(sources.request) < 1 or probes.plan(sources).can(Ability.OWNS_SCHEDULE):
            raise NotApplicable(
                "no warmup in steps is configured, or Trainer's schedule is checked as a whole"
            )
        steps = sources.steps()[0]
        rates = [0.0 if math.isnan(rate) else rate for rate in steps.figures.get("lr.0", ())]
        if not rates or steps.numbers[0] > 1:
            raise Unobserved("the learning rates of the first steps were not seen")
        top = max(rates)
        nearly, peak = (
            next(n for n, rate in enumerate(rates, 1) if rate >= share * top) for share in (0.9, 1)
        )
        passes = max([1, *steps.figures.get("passes", ())[:peak]])
        return Rise(nearly, (peak + 1) * passes if 1 < peak < len(rates) else None)

    def judge(self, request: Any, evidence: Rise) -> Outcome:
        if evidence.done is not None and evidence.done < 0.9 * float(request):
            return Outcome(
                False, f"a learning rate that was near its highest as early as step {evidence.nearly:,}"
            )
        rising = f"a learning rate that was still rising at step {evidence.nearly:,}"
        return Outcome(evidence.nearly <= 2 * float(request) + 2, rising)
