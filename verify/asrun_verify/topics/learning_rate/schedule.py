"""Checks the shape of the schedule, and that the scheduler drove the optimizer."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.shards import EngineSchedule
from asrun_schema.probe_evidence.training import Ability, Ending
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.excuses import default_was_replaced
from asrun_verify.checks.requests import unless_continued
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.learning_rate import reading
from asrun_verify.topics.learning_rate.fit import (
    BETWEEN_LOGGED_STEPS,
    ScheduleFit,
    fitted,
    name_of,
    scheduler_kwargs,
)
from asrun_verify.topics.learning_rate.series import RateSeries
from asrun_verify.topics.optimizer.saved import RatePair, optimizer_of, rate_pairs
from asrun_verify.values.schedules import ENGINE_SCHEDULES, SCHEDULES
from asrun_verify.values.wording import counted, shown

_ALIKE = {"constant": "constant_with_warmup", "cosine_with_restarts": "cosine", "polynomial": "linear"}
"""With its default options, each of these schedules gives about the learning rates of the other."""


class SchedulerAttached(Check[list[RatePair]], frozen=True):
    """In the last checkpoint, the optimizer's learning rate is the one that the scheduler last set."""

    id = "scheduler_attached"
    guard = True
    rules_out = "A scheduler on a discarded optimizer, which logs a perfect curve and changes nothing."
    cannot_see = "A run that saved no optimizer."
    next_step = "Build the scheduler from the very optimizer that is passed to the Trainer."

    def gather(self, sources: Sources) -> list[RatePair]:
        if not (pairs := rate_pairs(optimizer_of(sources))):
            raise NotApplicable("no scheduler was saved")
        return pairs

    def judge(self, request: Any, evidence: list[RatePair]) -> Outcome:
        apart = [pair for pair in evidence if pair.is_apart]
        held, given = (apart or evidence)[0]
        return Outcome(
            not apart, f"an optimizer at learning rate {held:.6g} whose scheduler last set {given:.6g}"
        )


def _another_scheduler_ran(judged: Judged[ScheduleFit]) -> None:
    fit = judged.evidence
    if fit.ran != fit.configured and (cause := reading.other_scheduler(judged.sources)):
        raise Unobserved(f"{cause} replaces the configured schedule")


def _name_may_mean_another_formula(judged: Judged[ScheduleFit]) -> None:
    if judged.evidence.ran is None and not judged.evidence.series.scheduler.is_exact:
        raise Unobserved("the learning rates follow no schedule of transformers, and another may be meant")


def _warmup_goes_on_later(judged: Judged[ScheduleFit]) -> None:
    fit = judged.evidence
    if fit.ran and fit.series.steps[-1] <= fit.ran.warmup:
        unless_continued(judged.sources)


def _run_ended_inside_warmup(judged: Judged[ScheduleFit]) -> None:
    fit = judged.evidence
    if (
        name_of(judged.sources.request) == fit.configured.name
        and fit.series.steps[-1] <= fit.configured.warmup
    ):
        raise NeverReached("the run ended inside its warmup, where the schedules are all alike")


class ScheduleCurve(Check[ScheduleFit], frozen=True):
    """The logged learning rates have the shape of the named transformers schedule, with its
    `lr_scheduler_kwargs`, over the run's planned length. Steps that a loss scaler skipped are allowed for."""

    id = "schedule_curve"
    rules_out = "Another scheduler, or the right one built for another number of steps."
    cannot_see = BETWEEN_LOGGED_STEPS
    next_step = "Look for a scheduler built by hand or by DeepSpeed, and for the length that it was given."
    excuses = (
        _another_scheduler_ran,
        _name_may_mean_another_formula,
        _warmup_goes_on_later,
        default_was_replaced,
    )
    doubts = (_another_scheduler_ran, _warmup_goes_on_later, _run_ended_inside_warmup)

    def series(self, sources: Sources) -> RateSeries:
        return reading.logged_series(sources)

    def gather(self, sources: Sources) -> ScheduleFit:
        if not sources.request:
            raise NotApplicable("nothing is configured")
        if probes.maybe(sources, EngineSchedule):
            raise NotApplicable("the engine has a scheduler of its own")
        fit = fitted(sources, self.series(sources))
        configured = fit.configured
        if configured.name not in SCHEDULES or math.isnan(configured.rate(configured.total)):
            raise Unobserved(
                f"the schedule {shown(configured.name)} is one whose formula or options asrun does not know"
            )
        return fit

    def judge(self, request: Any, evidence: ScheduleFit) -> Outcome:
        series, configured, ran, _ = evidence
        if ran is None:
            return evidence.outcome(False, f"no known schedule: {_largest_error(evidence)}")
        if series.scheduler.planned_steps is None or not series.scheduler.is_exact:
            configured = configured._replace(total=ran.total)  # Nothing says which length is the right one.
        if isinstance(request, dict) or str(request).lstrip()[:1] == "{":
            name, kwargs = configured.name, scheduler_kwargs(request)
        else:
            name = name_of(request)
            kwargs = ran.kwargs if ran.name == name else configured.kwargs
        agrees = evidence.fits_with(name=name, kwargs=kwargs, total=configured.total)
        length = "" if ran.name.startswith("constant") else f" over {counted(ran.total, 'step')}"
        planned = "" if ran.total == configured.total else f" where the run has {configured.total:,}"
        observed = f"a {ran.name} schedule{length}{planned}"
        return evidence._replace(configured=configured).outcome(agrees, observed)

    def failures(self, request: Any, evidence: ScheduleFit) -> Iterable[Failure]:
        name = evidence.configured.name
        if name_of(request) != name:
            yield Failure("the schedule without these options", {}, evidence)
            return
        without_options = evidence._replace(configured=evidence.configured._replace(kwargs=()))
        for other in ("constant_with_warmup", "linear", "cosine"):
            if other not in (name, _ALIKE.get(name)):
                yield Failure(f"a {other} schedule", other, without_options)


def _largest_error(fit: ScheduleFit) -> str:
    """Describe the step at which the series is furthest from the configured schedule."""
    points = zip(fit.series.steps, fit.series.rates, strict=True)
    step, rate = max(points, key=lambda point: abs(fit.configured.rate(point[0] - 1) - point[1]))
    return f"{rate:.6g} at step {step:,} instead of {fit.configured.rate(step - 1):.6g}"


class StepSchedule(ScheduleCurve, frozen=True):
    """The learning rates that the optimizer's steps used have the shape of the named schedule, over the
    planned length.
    """

    id = "step_schedule"
    rules_out = "Another scheduler, one built for another length, or one that drives a discarded optimizer."
    cannot_see = reading.OTHER_GROUPS
    is_final = finality.if_built_once

    def series(self, sources: Sources) -> RateSeries:
        return reading.sampled_series(sources)


class EngineFit(NamedTuple):
    """The class of DeepSpeed's scheduler, and the fit of its formula to the recorded steps."""

    kind: str
    fit: ScheduleFit


def _formula_is_unknown(judged: Judged[EngineFit]) -> None:
    kind = judged.evidence.kind
    if name_of(kind) not in ENGINE_SCHEDULES or name_of(judged.sources.request) not in (
        *SCHEDULES,
        name_of(kind),
    ):
        raise Unobserved(f"DeepSpeed's {kind} set the learning rates, and asrun cannot compare the two")


def _rates_follow_another_formula(judged: Judged[EngineFit]) -> None:
    fit = judged.evidence.fit
    if fit.ran is None or fit.ran.name != fit.configured.name:
        raise Unobserved(f"{judged.outcome.observed}, but the learning rates do not follow its formula")


class EngineSchedules(Check[EngineFit], frozen=True):
    """Where DeepSpeed's config has a scheduler, the learning rates follow it, and it is the configured kind.

    `WarmupLR` stands for a constant schedule, `WarmupDecayLR` for a linear one and `WarmupCosineLR` for a
    cosine.
    """

    id = "engine_schedule"
    rules_out = "A scheduler in the engine's config that takes the place of the configured one."
    cannot_see = "DeepSpeed's one-cycle schedule and its range test."
    next_step = "Remove `scheduler` from DeepSpeed's config, or choose the one that matches."
    excuses = (_formula_is_unknown,)
    doubts = (_formula_is_unknown, _rates_follow_another_formula)

    def gather(self, sources: Sources) -> EngineFit:
        is_configured = sources.request and sources.field.origin != "default"
        if not (is_configured and probes.maybe(sources, EngineSchedule)):
            raise NotApplicable("no schedule is configured, or the engine has none")
        kind = probes.latest(sources, EngineSchedule).kind
        return EngineFit(kind, fitted(sources, reading.sampled_series(sources)))

    def judge(self, request: Any, evidence: EngineFit) -> Outcome:
        name = name_of(evidence.kind)
        stands_for = ENGINE_SCHEDULES[name][1] if name in ENGINE_SCHEDULES else ()
        return Outcome(
            name_of(request) in (name, *stands_for), f"the schedule of DeepSpeed's {evidence.kind}"
        )

    def failures(self, request: Any, evidence: EngineFit) -> Iterable[Failure]:
        yield Failure("a polynomial schedule", "polynomial", evidence)


class SchedulerStepped(Check[Ending], frozen=True):
    """Each optimizer that was given a scheduler had that scheduler stepped at least once."""

    id = "scheduler_stepped"
    guard = True
    rules_out = "A scheduler that was built and then forgotten."
    cannot_see = "A scheduler that is stepped too often or too seldom, unless its schedule is named."
    next_step = "Call `scheduler.step()` after the optimizer's step, or at the end of each epoch."

    def gather(self, sources: Sources) -> Ending:
        ending, plan = probes.ending(sources), probes.plan(sources)
        one_pass = (ending.epochs or 2) <= 1 and (
            ending.stopped_early or plan.can(Ability.REPORTS_EARLY_STOP)
        )
        if not ending.schedulers_stepped or one_pass or plan.can(Ability.OWNS_SCHEDULE):
            raise NotApplicable("no scheduler built by the script was due to step")
        sources.cite("seen at the end of training")
        return ending

    def judge(self, request: Any, evidence: Ending) -> Outcome:
        stepped = evidence.schedulers_stepped
        return Outcome(
            all(stepped), f"{stepped.count(False)} of {counted(len(stepped), 'scheduler')} never stepped"
        )
