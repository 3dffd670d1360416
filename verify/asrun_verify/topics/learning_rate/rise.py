"""Checks a warmup of any shape against the learning rates that the recorded steps used."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.requests import amount_of, is_typed
from asrun_verify.context import probes
from asrun_verify.context.directory import first_step
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.settings.naming.related import ABOUT_THE_RATE
from asrun_verify.topics.learning_rate import reading
from asrun_verify.topics.learning_rate.rate_scaling import is_scaled
from asrun_verify.topics.learning_rate.series import NEARLY, GroupRange, RateSeries
from asrun_verify.values.numbers import finite
from asrun_verify.values.wording import counted


def _with_warmup(series: RateSeries, steps: int) -> RateSeries:
    """Build the series of a run that is as long, but rises from 0 to the peak in so many steps."""
    stride, peak = series.warmup_stride or 1, series.peak.rate
    shares = ((done - done % stride) / steps for done in range(min(steps, series.length)))
    rising = [peak * share for share in shares]
    return RateSeries(series.steps, rising + [peak] * (series.length - len(rising)))


class Climb(NamedTuple):
    """The series of a whole run, with what is needed to read a warmup from it."""

    series: RateSeries
    unit: float
    """The number of steps that a configured value of 1 stands for."""
    longest_stride: float
    """The most steps for which a healthy warmup holds a learning rate: an epoch, if it counts epochs."""
    peaks: Sequence[float]
    """The learning rates that the warmup may be heading for: the configured one and each group's base."""

    def lasted(self, amount: float) -> bool:
        """Tell whether the highest learning rate came after this many units."""
        steps, due = self.series.warmup_steps, amount * self.unit
        # A loop may count from 0 or from 1, and may change the learning rate once an epoch.
        slack = min(self.series.warmup_stride, self.longest_stride) + 1
        return bool(steps) == bool(due) and -slack < steps - due <= 1.5

    @property
    def is_over(self) -> bool:
        """Whether the learning rate stopped rising, or came to a peak with its last rise."""
        climbed = GroupRange((), self.series.levels[0].rate, self.series.peak.rate)
        return not self.series.is_rising or any(map(climbed.reaches, self.peaks))


def _run_ended_inside_warmup(judged: Judged[Climb]) -> None:
    series, unit = judged.evidence.series, judged.evidence.unit
    if float(judged.sources.request) * unit >= series.length and (series.is_rising or series.length == unit):
        raise NeverReached(f"the run ended inside its warmup, after {counted(series.length, 'step')}")


def _run_had_one_step(judged: Judged[Climb]) -> None:
    if judged.evidence.series.length == 1:
        raise NeverReached("a run of one step cannot show whether the learning rate rises")


def _warmup_may_go_on(judged: Judged[Climb]) -> None:
    """Excuse a rise of the configured length that the end of the run cut off below the peak."""
    if judged.evidence.lasted(float(judged.sources.request)):
        raise NeverReached(f"{judged.outcome.observed}, but the run ended there, so the warmup may be longer")


def _may_mean_another_thing(judged: Judged[Climb]) -> None:
    assert isinstance(judged.check, WarmupLength)
    is_unclear = float(judged.sources.request) <= 1 or not _is_about_the_rate(judged.sources)
    if judged.check.unit != "epochs" or (is_unclear and not judged.evidence.series.warmup_steps):
        raise Unobserved(f"{judged.outcome.observed}, and the setting may mean another thing")


def _is_about_the_rate(sources: Sources) -> bool:
    """Tell whether the setting warms up the learning rate, and not a head or the weight of a loss."""
    beside = any(is_typed(sources, setting) for setting in ("warmup_lr", "lr_scheduler_type", "min_lr"))
    return beside or bool(ABOUT_THE_RATE.search(sources.field.name))


class WarmupLength(Check[Climb], frozen=True):
    """The learning rate rose to its highest in the configured number of steps or epochs, or share of the
    run, whatever follows. A length that is not in epochs can only be confirmed: `warmup_ends` is its guard.
    """

    id = "warmup_length"
    rules_out = "A warmup that was dropped, or one in epochs that was counted in steps."
    cannot_see = "An error of one epoch where the learning rate changes once an epoch."
    next_step = "Convert the warmup to the unit in which the scheduler is stepped."
    excuses = (_run_ended_inside_warmup, _warmup_may_go_on, _may_mean_another_thing)
    doubts = (_run_ended_inside_warmup, _run_had_one_step)

    unit: Literal["steps", "epochs", "share"] = "steps"

    def gather(self, sources: Sources) -> Climb:
        amount = amount_of(sources.request)
        if amount < 0 or (self.unit != "epochs" and probes.plan(sources).can(Ability.OWNS_SCHEDULE)):
            raise NotApplicable("no warmup is configured, or Trainer's schedule is checked as a whole")
        series = reading.whole_series(sources)
        stride = reading.steps_an_epoch(sources) if self.unit == "epochs" else 1
        bases = (base for group in series.groups for base in group.bases)
        peaks = [peak for peak in (finite(sources.setting("learning_rate")), *bases) if peak]
        return Climb(series, series.length if self.unit == "share" else stride, stride, peaks)

    def judge(self, request: Any, evidence: Climb) -> Outcome:
        steps = evidence.series.warmup_steps
        epochs = f" ({steps / evidence.unit:.3g} epochs)" if self.unit == "epochs" else ""
        observed = f"a learning rate that rose for {counted(steps, 'step')}{epochs}" if steps else "no warmup"
        return Outcome(evidence.lasted(float(request)) and evidence.is_over, observed)

    def failures(self, request: Any, evidence: Climb) -> Iterable[Failure]:
        series = evidence.series
        if series.warmup_steps:
            yield Failure("no warmup", request, evidence._replace(series=_with_warmup(series, 0)))
        longer = _with_warmup(series, 2 * series.warmup_steps + max(2, series.warmup_stride))
        yield Failure("a longer warmup", request, evidence._replace(series=longer))


def _warmup_is_off(judged: Judged[RateSeries]) -> None:
    length = judged.sources.setting("warmup_epochs", judged.sources.setting("warmup_steps"))
    if length == 0 and not judged.evidence.warmup_steps:
        raise NeverReached("the warmup is switched off")


def _may_be_another_rate(judged: Judged[RateSeries]) -> None:
    sources, series = judged.sources, judged.evidence
    if not series.warmup_steps or is_scaled(sources) or float(sources.request) >= NEARLY * series.peak.rate:
        raise Unobserved(
            f"the first learning rate was {series.warmup[0].rate:.4g}, and this may be another one"
        )


class WarmupStart(Check[RateSeries], frozen=True):
    """The warmup began at the configured learning rate, or one increment above it."""

    id = "warmup_start"
    rules_out = "A first learning rate that never reached the scheduler, which then began at 0."
    cannot_see = reading.OTHER_GROUPS
    next_step = "Pass it to the scheduler."
    excuses = (_warmup_is_off, _may_be_another_rate)
    doubts = (_warmup_is_off,)

    def gather(self, sources: Sources) -> RateSeries:
        amount_of(sources.request)
        if first_step(sources):
            raise NotApplicable("the launch resumed")
        return reading.recorded_series(sources)

    def judge(self, request: Any, evidence: RateSeries) -> Outcome:
        first, second = evidence.warmup[0].rate, evidence.warmup[:2][-1].rate
        starts = (first, max(0.0, 2 * first - second))
        agrees = any(math.isclose(s, float(request), rel_tol=1e-4, abs_tol=1e-9 * first) for s in starts)
        return Outcome(agrees, f"a first learning rate of {first:.4g}")

    def failures(self, request: Any, evidence: RateSeries) -> Iterable[Failure]:
        if float(request):
            yield Failure("a warmup from 0", request, _with_warmup(evidence, evidence.warmup_steps or 1))
        else:
            above_zero = RateSeries(evidence.steps, [evidence.peak.rate or 1.0] * evidence.length)
            yield Failure("a start above 0", request, above_zero)


class StepsAndPasses(NamedTuple):
    """The recorded series, and the number of backward passes in each of its steps."""

    series: RateSeries
    passes: Sequence[float]


class WarmupEnds(Check[StepsAndPasses], frozen=True):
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

    def gather(self, sources: Sources) -> StepsAndPasses:
        if amount_of(sources.request) < 1 or probes.plan(sources).can(Ability.OWNS_SCHEDULE):
            raise NotApplicable(
                "no warmup in steps is configured, or Trainer's schedule is checked as a whole"
            )
        series = reading.series_with_steps(sources)
        if not series.levels or series.steps[0] > 1:
            raise Unobserved("the learning rates of the first steps were not seen")
        return StepsAndPasses(series, sources.steps()[0].figures.get("passes", ()))

    def judge(self, request: Any, evidence: StepsAndPasses) -> Outcome:
        series, peak = evidence.series, evidence.series.peak
        near_peak = next((level for level in series.warmup if level.rate >= 0.9 * peak.rate), peak).start + 1
        if _peaked_before(0.9 * float(request), evidence):
            return Outcome(False, f"a learning rate that was near its highest as early as step {near_peak:,}")
        rising = f"a learning rate that was still rising at step {near_peak:,}"
        return Outcome(near_peak <= 2 * float(request) + 2, rising)


def _peaked_before(due: float, evidence: StepsAndPasses) -> bool:
    """Tell whether the warmup was over this early, even if it counts micro-batches and one step more."""
    peak_step = evidence.series.warmup_steps + 1
    passes = max([1, *evidence.passes[:peak_step]])
    return 1 < peak_step < evidence.series.length and (peak_step + 1) * passes < due
