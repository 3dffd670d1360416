"""The schedule's checks, on the rate that each optimizer step really used."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from asrun_schema import probe_evidence as seen
from asrun_verify import sightings as probes
from asrun_verify.checks.artifacts.defaults import amount_of
from asrun_verify.checks.artifacts.schedule import RateCurve, ScheduleCurve, WarmupCurve
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.probes.share import FewFlawed, Share
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.readers.logs import finite
from asrun_verify.schedules import Curve
from asrun_verify.subject import Sources
from asrun_verify.wording import counted

_EVERY_POINT_UP_TO = 2000
_NEAR_THE_FLOOR = 1.5
_UNSEEN = "Groups other than the one whose rate is nearest to the request."


def step_curve(sources: Sources) -> Curve:
    if sources.request is None:
        raise NotApplicable("nothing is asked")
    steps, plan, launch = sources.steps()[0], probes.plan(sources), sources.subject.launch
    start = launch.first_step if launch else 0
    rates, stride = steps.figures.get("lr.0", ()), len(steps) // _EVERY_POINT_UP_TO + 1
    chosen = sorted({*range(min(len(rates), _EVERY_POINT_UP_TO)), *range(0, len(rates), stride)})
    # The first step after a resume runs at the rate that the checkpoint restored.
    points = {steps.numbers[i]: rates[i] for i in chosen if not math.isnan(rates[i]) and (i or not start)}
    if not points:
        raise Unobserved("the optimizer's rate could not be read at its steps")
    exact = plan.framework == "transformers"
    if not exact and len(set(points.values())) == 1 and not _several_passes(sources):
        raise Unobserved("a schedule that moves once an epoch would not have moved yet")
    wanted = finite(sources.setting("learning_rate")) or max(points.values())
    bases = [
        group[0][0] for rates_seen in probes.maybe(sources, seen.Rates)[-1:] for group in rates_seen.groups
    ]
    nearest = [min(bases, key=lambda base: abs(base - wanted))] if bases and exact else []
    skips = bool(sources.setting("fp16") or sources.setting("deepspeed"))
    return Curve(
        list(points), list(points.values()), plan.total_steps, 1 if exact else None, skips, nearest, exact
    )


def _several_passes(sources: Sources) -> bool:
    endings = probes.maybe(sources, seen.Ending)
    return bool(endings) and ((endings[0].epochs or 2) > 1 or not endings[0].schedulers_stepped)


class StepRateCurve(RateCurve, frozen=True):
    """The rates that the optimizer's steps used are the requested rate times a schedule of transformers."""

    id = "step_rate_curve"
    cannot_see = _UNSEEN

    def curve(self, sources: Sources) -> Curve:
        if probes.plan(sources).framework != "transformers":
            raise NotApplicable("outside Trainer, step_rate judges it")
        return step_curve(sources)


class StepSchedule(ScheduleCurve, frozen=True):
    """The rates that the optimizer's steps used have the shape of the named schedule, over the planned
    length."""

    id = "step_schedule"
    rules_out = "Another scheduler, one built for another length, or one that drives a discarded optimizer."
    cannot_see = _UNSEEN

    def curve(self, sources: Sources) -> Curve:
        return step_curve(sources)


class StepWarmup(WarmupCurve, frozen=True):
    """The rates that the optimizer's steps used rise for the requested number of steps, or share of the
    run."""

    id = "step_warmup"
    cannot_see = _UNSEEN

    def curve(self, sources: Sources) -> Curve:
        return step_curve(sources)


class RateFloor(Check[float], frozen=True):
    """After its peak, the rate came down to the requested floor and not below it."""

    id = "rate_floor"
    rules_out = "A least rate that never reached the scheduler, which then decayed to 0."
    cannot_see = "A run that ends well above its floor."
    next_step = "Pass it to the scheduler, as `eta_min` or in `lr_scheduler_kwargs`."

    def gather(self, sources: Sources) -> float:
        if (floor := amount_of(sources.request)) <= 0:
            raise NotApplicable("no floor is asked")
        rates = [rate for rate in sources.steps()[0].figures.get("lr.0", ()) if not math.isnan(rate)]
        least = min(rates[rates.index(max(rates)) :]) if rates else math.inf
        if least >= _NEAR_THE_FLOOR * floor:
            raise Unobserved("the rate did not come down that far")
        return least

    def judge(self, request: Any, evidence: float) -> Outcome:
        agrees = 0.999 * float(request) <= evidence < _NEAR_THE_FLOOR * float(request)
        return Outcome(agrees, f"a rate that came down to {evidence:.4g}")

    def failures(self, request: Any, evidence: float) -> Iterable[Failure]:
        yield Failure("the same decay with no floor", request, evidence - float(request))


class SchedulerStepped(Check[list[bool]], frozen=True):
    """Each optimizer that was given a scheduler had that scheduler stepped at least once."""

    id = "scheduler_stepped"
    guard = True
    rules_out = "A scheduler that was built and then forgotten."
    cannot_see = "A scheduler that is stepped too often or too seldom, unless its schedule is named."
    next_step = "Call `scheduler.step()` after the optimizer's step, or at the end of each epoch."

    def gather(self, sources: Sources) -> list[bool]:
        ending, framework = probes.ending(sources), probes.plan(sources).framework
        one_pass = (ending.epochs or 2) <= 1 and (ending.stopped_early or framework != "plain")
        if not ending.schedulers_stepped or one_pass or framework == "transformers":
            raise NotApplicable("there is no scheduler of the script's own whose time has come")
        sources.cite("probe ending")
        return ending.schedulers_stepped

    def judge(self, request: Any, evidence: list[bool]) -> Outcome:
        return Outcome(
            all(evidence), f"{evidence.count(False)} of {counted(len(evidence), 'scheduler')} never stepped"
        )


class RateLasts(FewFlawed, frozen=True):
    """The rate did not run out: at most a tenth of the steps came after it had fallen to 0 for good."""

    id = "rate_lasts"
    guard = True
    tolerated = 0.1
    rules_out = "A schedule that was built for fewer steps, or that accelerate steps once for each rank."
    cannot_see = "A schedule that ends early above 0."
    next_step = "Build the scheduler for as many steps as it is stepped."

    def gather(self, sources: Sources) -> Share:
        epochs, steps = probes.ending(sources).epochs or 1, sources.steps()[0]
        columns = [rates for name, rates in steps.figures.items() if name.startswith("lr.")]
        moving = [index for index, rates in enumerate(zip(*columns, strict=False), 1) if any(rates)]
        if not moving:
            raise NotApplicable("no rate was seen")
        # A schedule may rightly be at 0 for its last step, or its last epoch.
        allowed = math.ceil(len(steps) / epochs) if _by_epoch(columns[0]) else 1
        spent = len(steps) - moving[-1]
        return Share(spent if spent > allowed else 0, len(steps), "steps ran after the rate had fallen to 0")


def _by_epoch(rates: Sequence[float]) -> bool:
    return 2 * len(set(rates)) <= sum(map(bool, rates))


class Rise(NamedTuple):
    nearly: int
    """The first step with nine tenths of the highest rate."""
    done: float | None
    """The micro-batches up to one step past the highest rate, if it rose and the run went on."""


class WarmupEnds(Check[Rise], frozen=True):
    """Whatever the schedule, the rate was near its highest by twice the requested number of warmup steps, and
    did not peak well before that number."""

    id = "warmup_ends"
    guard = True
    rules_out = "A schedule in steps that is stepped once an epoch, or once for each rank."
    cannot_see = "A warmup that is off by less than the accumulation."
    next_step = (
        'Step the scheduler once after each optimizer step; in Lightning, give it `"interval": "step"`.'
    )

    def gather(self, sources: Sources) -> Rise:
        if amount_of(sources.request) < 1 or probes.plan(sources).framework == "transformers":
            raise NotApplicable("no warmup in steps is asked, or Trainer's schedule is judged whole")
        steps = sources.steps()[0]
        rates = [0.0 if math.isnan(rate) else rate for rate in steps.figures.get("lr.0", ())]
        if not rates or steps.numbers[0] > 1:
            raise Unobserved("the rates of the first steps were not seen")
        top = max(rates)
        nearly, peak = (
            next(n for n, rate in enumerate(rates, 1) if rate >= share * top) for share in (0.9, 1)
        )
        passes = max([1, *steps.figures.get("passes", ())[:peak]])
        return Rise(nearly, (peak + 1) * passes if 1 < peak < len(rates) else None)

    def judge(self, request: Any, evidence: Rise) -> Outcome:
        if evidence.done is not None and evidence.done < 0.9 * float(request):
            return Outcome(False, f"a rate that was near its highest as early as step {evidence.nearly:,}")
        rising = f"a rate that was still rising at step {evidence.nearly:,}"
        return Outcome(evidence.nearly <= 2 * float(request) + 2, rising)
