"""Checks a learning rate that is multiplied by a factor at intervals, or at milestones."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.requests import amount_of, is_typed, unless_continued
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.settings.naming.related import ABOUT_RATE_DROPS
from asrun_verify.topics.learning_rate import reading
from asrun_verify.topics.learning_rate.decay import is_round, waits_for_a_plateau
from asrun_verify.topics.learning_rate.series import RateSeries, same_rate
from asrun_verify.values.numbers import finite
from asrun_verify.values.wording import listed

_NOT_YET_DUE = "the run ended before the learning rate was due to drop"


def _all_drop_by(factor: float, series: RateSeries) -> bool:
    """Tell whether every drop is by this factor. The last of several may stop at a floor."""
    return bool(series.drops) and all(same_rate(d.factor, factor) for d in series.drops[:-1] or series.drops)


def _no_step_schedule_ran(judged: Judged[Any]) -> None:
    series = reading.recorded_series(judged.sources)
    if not (series.drops and is_round(first := series.drops[0].factor) and _all_drop_by(first, series)):
        raise Unobserved("the learning rate did not drop by one factor, as under a step schedule")


def _may_mean_another_thing(judged: Judged[Any]) -> None:
    """Excuse an ambiguous name: `gamma` is also a discount, and an attack or a solver has a `step_size`."""
    sources = judged.sources
    together = is_typed(sources, "lr_decay_factor") and is_typed(sources, "lr_decay_interval")
    if not (together or ABOUT_RATE_DROPS.search(sources.field.name)):
        raise Unobserved(f"{judged.outcome.observed}, and the setting may mean another thing")


def _no_drop_came(judged: Judged[RateSeries]) -> None:
    sources, series = judged.sources, judged.evidence
    if series.drops:
        return
    unless_continued(sources)
    if waits_for_a_plateau(sources) or _ends_before_a_drop(sources, series):
        raise NeverReached(_NOT_YET_DUE)
    raise Unobserved("the learning rate never dropped")


def _is_the_share_lost(judged: Judged[RateSeries]) -> None:
    if same_rate(1 - float(judged.sources.request), judged.evidence.drops[0].factor):
        raise Unobserved("the learning rate lost this share at each drop, and did not keep it")


class DecayFactor(Check[RateSeries], frozen=True):
    """Each drop of the learning rate multiplied it by the configured factor."""

    id = "decay_factor"
    rules_out = "A step or exponential scheduler that was built with another factor, or with its default."
    cannot_see = reading.OTHER_GROUPS
    next_step = "Pass it to the scheduler, as `gamma` or `factor`."
    excuses = (_no_drop_came, _no_step_schedule_ran, _may_mean_another_thing, _is_the_share_lost)

    def gather(self, sources: Sources) -> RateSeries:
        if not 0 < amount_of(sources.request) < 1:
            raise NotApplicable("this value would not lower the learning rate")
        return reading.recorded_series(sources)

    def judge(self, request: Any, evidence: RateSeries) -> Outcome:
        observed = f"drops by a factor of {evidence.drops[0].factor:.6g}" if evidence.drops else "no drop"
        return Outcome(_all_drop_by(float(request), evidence), observed)


def _ends_before_a_drop(sources: Sources, series: RateSeries) -> bool:
    first = min(_positions(sources.setting("lr_decay_interval", 1)), default=0)
    return first * reading.steps_an_epoch(sources) >= series.length


def _positions(request: Any) -> list[float]:
    """Read an interval or milestones from a number, a list, or a text with commas or spaces."""
    given = request if isinstance(request, list) else re.split(r"[,\s]+", str(request))
    return [amount for amount in map(finite, given) if amount and amount > 0]


class TimedDrops(NamedTuple):
    """The series of a whole run, and how the configured positions of its drops may be counted."""

    series: RateSeries
    units: list[float]
    """The numbers of steps that a configured value of 1 may stand for. The first is an epoch."""
    repeats: bool
    """Whether the setting is an interval, and not a list of milestones."""

    def due(self, positions: list[float], unit: float, offset: float) -> list[int]:
        """List the steps after which the learning rate should drop, between the peak and the end."""
        length, warmup = self.series.length, self.series.peak.start
        if self.repeats:
            most = min(int(length / max(1, positions[0] * unit)), warmup + len(self.series.drops)) + 1
            positions = [positions[0] * times for times in range(1, most + 1)]
        steps = {round(math.ceil(at - 1e-9) * unit + offset) for at in positions}
        return sorted(step for step in steps if warmup < step < length)


def _no_drop_was_due(judged: Judged[TimedDrops]) -> None:
    series = judged.evidence.series
    if not series.drops and _ends_before_a_drop(judged.sources, series):
        raise NeverReached(_NOT_YET_DUE)


def _may_be_a_share(judged: Judged[TimedDrops]) -> None:
    if min(_positions(judged.sources.request)) < 1:
        raise Unobserved(f"{judged.outcome.observed}, and the setting may be a share of the run")


class DecayInterval(Check[TimedDrops], frozen=True):
    """The learning rate dropped at the configured interval, or at the configured milestones, and nowhere
    else. They count epochs, or also steps if the name does not say, from the start or from the warmup's end.
    """

    id = "decay_interval"
    rules_out = "Another interval, or one in epochs whose scheduler is stepped after every batch."
    cannot_see = "A mistaken unit where the name gives none."
    next_step = "Check what the scheduler is built with, and how often it is stepped."
    excuses = (_no_drop_was_due, _no_step_schedule_ran, _may_mean_another_thing, _may_be_a_share)
    doubts = (_no_step_schedule_ran,)

    def gather(self, sources: Sources) -> TimedDrops:
        if not (positions := _positions(sources.request)):
            raise NotApplicable("no interval is configured")
        series, name = reading.whole_series(sources), sources.field.name
        units = [reading.steps_an_epoch(sources), *([] if "epoch" in name else [1])]
        repeats = len(positions) == 1 and not isinstance(sources.request, list) and "milestone" not in name
        return TimedDrops(series, units, repeats)

    def judge(self, request: Any, evidence: TimedDrops) -> Outcome:
        after, warmup = [drop.after for drop in evidence.series.drops], evidence.series.peak.start
        agrees = bool(after) and any(
            evidence.due(_positions(request), unit, offset) == after
            for unit in evidence.units
            for offset in (0, 1, -1, -unit, warmup, warmup + unit * bool(warmup))
        )
        steps = listed(f"{step:,}" for step in after)
        return Outcome(agrees, f"drops after steps {steps}, at {evidence.units[0]:.4g} steps an epoch")

    def failures(self, request: Any, evidence: TimedDrops) -> Iterable[Failure]:
        series, peak = evidence.series, evidence.series.peak
        held = RateSeries(
            series.steps, [*series.rates[: peak.start], *[peak.rate] * (series.length - peak.start)]
        )
        yield Failure("a learning rate that never dropped", request, evidence._replace(series=held))
        yield Failure("drops that come later", [3 * at for at in _positions(request)], evidence)
