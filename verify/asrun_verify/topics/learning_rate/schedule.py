"""The shape of the schedule, and whether the scheduler drove the optimizer."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from asrun_schema.probe_evidence.shards import EngineSchedule
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.fraction import Fraction, FractionCheck
from asrun_verify.checks.requests import unless_continued, unless_replaced
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.learning_rate.fit import (
    OTHER_GROUPS,
    CurveCheck,
    CurveFit,
    name_of,
    scheduler_kwargs,
)
from asrun_verify.topics.learning_rate.learning_rates import replaced_by, step_curve
from asrun_verify.topics.optimizer.saved import first_apart, optimizer_of, rate_pairs
from asrun_verify.values.schedules import ENGINE_SCHEDULES, SCHEDULES, Curve, Schedule
from asrun_verify.values.wording import counted, shown


class SchedulerAttached(Check[list[tuple[float, float]]], frozen=True):
    """In the last checkpoint, the optimizer's learning rate is the one that the scheduler last set."""

    id = "scheduler_attached"
    guard = True
    rules_out = "A scheduler on a discarded optimizer, which logs a perfect curve and changes nothing."
    cannot_see = "A run that saved no optimizer."
    next_step = "Build the scheduler from the very optimizer that is passed to the Trainer."

    def gather(self, sources: Sources) -> list[tuple[float, float]]:
        if not (pairs := rate_pairs(optimizer_of(sources))):
            raise NotApplicable("no scheduler was saved")
        return pairs

    def judge(self, request: Any, evidence: list[tuple[float, float]]) -> Outcome:
        apart = first_apart(evidence)
        held, given = apart or evidence[0]
        return Outcome(
            not apart, f"an optimizer at learning rate {held:.6g} whose scheduler last set {given:.6g}"
        )


class ScheduleCurve(CurveCheck, frozen=True):
    """The logged learning rates have the shape of the named transformers schedule, with its
    `lr_scheduler_kwargs`, over the run's planned length. Steps that a loss scaler skipped are allowed for."""

    id = "schedule_curve"
    rules_out = "Another scheduler, or the right one built for another number of steps."
    next_step = "Look for a scheduler built by hand or by DeepSpeed, and for the length that it was given."

    def gather(self, sources: Sources) -> CurveFit:
        if not sources.request:
            raise NotApplicable("nothing is configured")
        if probes.maybe(sources, EngineSchedule):
            raise NotApplicable("the engine has a scheduler of its own")
        reading = self.reading(sources)
        curve, asked, ran = reading[:3]
        if asked.name not in SCHEDULES or math.isnan(asked.rate(asked.total)):
            raise Unobserved(
                f"the schedule {shown(asked.name)} is one whose formula or options asrun does not know"
            )
        if ran != asked and (cause := replaced_by(sources)):
            raise Unobserved(f"{cause} replaces the configured schedule")
        if ran is None and not curve.exact:
            raise Unobserved(
                "the learning rates follow no schedule of transformers, and another may be meant"
            )
        if ran and curve.steps[-1] <= ran.warmup:
            unless_continued(sources)
        if ran and (curve.total is None or not curve.exact):
            reading = reading._replace(asked=asked._replace(total=ran.total))
        return unless_replaced(self, sources, reading)

    def judge(self, request: Any, evidence: CurveFit) -> Outcome:
        curve, asked, ran = evidence[:3]
        if ran is None:
            worst = max(range(len(curve.steps)), key=lambda i: _error(curve, asked, i))
            step, rate = curve.steps[worst], curve.rates[worst]
            seen = f"no known schedule: {rate:.6g} at step {step:,} instead of {asked.rate(step - 1):.6g}"
            return evidence.outcome(False, seen)
        if isinstance(request, dict) or str(request).lstrip()[:1] == "{":
            shape: dict[str, Any] = {"name": asked.name, "kwargs": scheduler_kwargs(request)}
        else:
            shape = {
                "name": name_of(request),
                "kwargs": (ran if ran.name == name_of(request) else asked).kwargs,
            }
        agrees = evidence.fits_with(total=asked.total, **shape)
        length = "" if ran.name.startswith("constant") else f" over {counted(ran.total, 'step')}"
        planned = "" if ran.total == asked.total else f" where the run has {asked.total:,}"
        return evidence.outcome(agrees, f"a {ran.name} schedule{length}{planned}")

    def failures(self, request: Any, evidence: CurveFit) -> Iterable[Failure]:
        name = evidence.asked.name
        if name_of(request) != name:
            yield Failure("the schedule without these options", {}, evidence)
            return
        if evidence.curve.steps[-1] <= evidence.asked.warmup:
            raise NeverReached("the run ended inside its warmup, where the schedules are all alike")
        alike = {"constant": "constant_with_warmup", "cosine_with_restarts": "cosine", "polynomial": "linear"}
        for other in ("constant_with_warmup", "linear", "cosine"):
            if other not in (name, alike.get(name)):
                bare = evidence._replace(asked=evidence.asked._replace(kwargs=()))
                yield Failure(f"a {other} schedule", other, bare)


def _error(curve: Curve, plan: Schedule, index: int) -> float:
    return abs(plan.rate(curve.steps[index] - 1) - curve.rates[index])


class StepSchedule(ScheduleCurve, frozen=True):
    """The learning rates that the optimizer's steps used have the shape of the named schedule, over the
    planned length.
    """

    id = "step_schedule"
    rules_out = "Another scheduler, one built for another length, or one that drives a discarded optimizer."
    cannot_see = OTHER_GROUPS
    is_final = finality.if_built_once

    def curve(self, sources: Sources) -> Curve:
        return step_curve(sources)


class EngineSchedules(CurveCheck, frozen=True):
    """Where DeepSpeed's config has a scheduler, the learning rates follow it, and it is the configured kind.

    `WarmupLR` stands for a constant schedule, `WarmupDecayLR` for a linear one and `WarmupCosineLR` for a
    cosine.
    """

    id = "engine_schedule"
    rules_out = "A scheduler in the engine's config that takes the place of the configured one."
    cannot_see = "DeepSpeed's one-cycle schedule and its range test."
    next_step = "Remove `scheduler` from DeepSpeed's config, or choose the one that matches."

    def curve(self, sources: Sources) -> Curve:
        return step_curve(sources)

    def gather(self, sources: Sources) -> CurveFit:
        if (
            not sources.request
            or sources.field.origin == "default"
            or not probes.maybe(sources, EngineSchedule)
        ):
            raise NotApplicable("no schedule is configured, or the engine has none")
        kind, reading = probes.latest(sources, EngineSchedule).kind, self.reading(sources)
        if name_of(kind) not in ENGINE_SCHEDULES or name_of(sources.request) not in (
            *SCHEDULES,
            name_of(kind),
        ):
            raise Unobserved(f"DeepSpeed's {kind} set the learning rates, and asrun cannot compare the two")
        if reading.ran is None or reading.ran.name != reading.asked.name:
            sources.gap = "the learning rates do not follow its formula"
        return reading._replace(asked=reading.asked._replace(name=kind))

    def judge(self, request: Any, evidence: CurveFit) -> Outcome:
        kind = evidence.asked.name
        agrees = name_of(request) in (name_of(kind), *ENGINE_SCHEDULES[name_of(kind)][1])
        return Outcome(agrees, f"the schedule of DeepSpeed's {kind}")

    def failures(self, request: Any, evidence: CurveFit) -> Iterable[Failure]:
        yield Failure("a polynomial schedule", "polynomial", evidence)


class SchedulerStepped(Check[list[bool]], frozen=True):
    """Each optimizer that was given a scheduler had that scheduler stepped at least once."""

    id = "scheduler_stepped"
    guard = True
    rules_out = "A scheduler that was built and then forgotten."
    cannot_see = "A scheduler that is stepped too often or too seldom, unless its schedule is named."
    next_step = "Call `scheduler.step()` after the optimizer's step, or at the end of each epoch."

    def gather(self, sources: Sources) -> list[bool]:
        ending, plan = probes.ending(sources), probes.plan(sources)
        one_pass = (ending.epochs or 2) <= 1 and (
            ending.stopped_early or plan.can(Ability.REPORTS_EARLY_STOP)
        )
        if not ending.schedulers_stepped or one_pass or plan.can(Ability.OWNS_SCHEDULE):
            raise NotApplicable("no scheduler built by the script was due to step")
        sources.cite("seen at the end of training")
        return ending.schedulers_stepped

    def judge(self, request: Any, evidence: list[bool]) -> Outcome:
        return Outcome(
            all(evidence), f"{evidence.count(False)} of {counted(len(evidence), 'scheduler')} never stepped"
        )


class RateLasts(FractionCheck, frozen=True):
    """The learning rate did not run out: at most a tenth of the steps came after it had fallen to 0 and
    stayed there.
    """

    id = "rate_lasts"
    guard = True
    tolerated = 0.1
    rules_out = "A schedule that was built for fewer steps, or that accelerate steps once for each rank."
    cannot_see = "A schedule that ends early above 0."
    next_step = "Build the scheduler for as many steps as it is stepped."

    def gather(self, sources: Sources) -> Fraction:
        epochs, steps = probes.ending(sources).epochs or 1, sources.steps()[0]
        columns = [rates for name, rates in steps.figures.items() if name.startswith("lr.")]
        moving = [index for index, rates in enumerate(zip(*columns, strict=False), 1) if any(rates)]
        if not moving:
            raise NotApplicable("no learning rate was seen")
        # A schedule may correctly be at 0 for its last step, or its last epoch.
        allowed = math.ceil(len(steps) / epochs) if _by_epoch(columns[0]) else 1
        spent = len(steps) - moving[-1]
        return Fraction(
            spent if spent > allowed else 0, len(steps), "steps ran after the learning rate had fallen to 0"
        )


def _by_epoch(rates: Sequence[float]) -> bool:
    return 2 * len(set(rates)) <= sum(map(bool, rates))
