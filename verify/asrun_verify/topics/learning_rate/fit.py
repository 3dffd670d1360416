"""Finds the schedule that gives a series of learning rates, and is nearest to the configured one."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.shards import EngineSchedule
from asrun_verify.checks.base import Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved, Unreadable
from asrun_verify.readers.documents import read_json
from asrun_verify.topics.learning_rate.series import RateSeries, same_rate
from asrun_verify.values.numbers import count, finite, number
from asrun_verify.values.schedules import SCHEDULES, Schedule, most_skips, warmup_length
from asrun_verify.values.wording import counted

BETWEEN_LOGGED_STEPS = "Steps between the logged ones, and a scheduler that drives no optimizer."
"""This is what a check cannot see in a log."""
_MOST_DRAWN = 400
_FEWEST_RATES = 3
"""One or two learning rates always fit some schedule."""


class ScheduleFit(NamedTuple):
    """A series, the configured schedule, and the nearest schedule that gives the series, if any does."""

    series: RateSeries
    configured: Schedule
    ran: Schedule | None
    warning: str | None = None

    def fits_with(self, **changes: Any) -> bool:
        """Tell whether the series also fits with these values, and the other settings as they ran."""
        return self.ran is not None and fits(self.series, self.ran._replace(**changes))

    def outcome(self, agrees: bool, observed: str) -> Outcome:
        """Complete an outcome with the number of learning rates, the warning and the chart's figures."""
        figures = {"curve": self._curve()} if self.configured.name in SCHEDULES else {}
        observed = f"{observed}, in {counted(self.series.length, 'learning rate')}"
        return Outcome(agrees, observed, self.warning, figures)

    def _curve(self) -> dict[str, list[float]]:
        series = self.series
        lags = (self.ran and _lags(series, self.ran)) or [1] * series.length
        drawn = sorted({(series.length - 1) * i // (_MOST_DRAWN - 1) for i in range(_MOST_DRAWN)})
        return {
            "steps": [series.steps[i] for i in drawn],
            "observed": [series.rates[i] for i in drawn],
            "asked": [self.configured.rate(series.steps[i] - lags[i]) for i in drawn],
        }


def fitted(sources: Sources, series: RateSeries) -> ScheduleFit:
    """Find the schedule that ran, beginning with the one that the launch configured."""
    configured = configured_schedule(sources, series)
    series = _of_the_group_at(configured.peak, series)
    ran = _nearest(series, configured)
    if ran is None and (part := _last_part(series, configured)):
        warning = (
            f"the learning rates before step {part.steps[0]:,} follow another schedule, as after a resume "
            "with other arguments; only those from there on were judged"
        )
        return ScheduleFit(part, configured, configured, warning)
    is_known = series.scheduler.is_exact and configured.name in SCHEDULES
    if ran != configured and series.length < _FEWEST_RATES and not is_known:
        ran = None
    return ScheduleFit(series, configured, ran)


def configured_schedule(sources: Sources, series: RateSeries) -> Schedule:
    """Build the schedule that the launch's settings describe, with this field's own value among them."""

    def setting(name: str) -> Any:
        return sources.request if sources.field.setting == name else sources.setting(name)

    total = series.scheduler.planned_steps or count(setting("max_steps")) or series.steps[-1]
    steps, ratio = finite(setting("warmup_steps")), finite(setting("warmup_ratio"))
    warmup = max(0, warmup_length(steps or ratio or 0, total, not steps))
    peak = finite(setting("learning_rate")) or series.highest
    for engine in probes.maybe(sources, EngineSchedule)[:1]:
        return Schedule(name_of(engine.kind), peak, warmup, total, scheduler_kwargs(engine.options))
    name = name_of(setting("lr_scheduler_type"))
    return Schedule(name, peak, warmup, total, scheduler_kwargs(setting("lr_scheduler_kwargs")))


def name_of(request: Any) -> str:
    """Spell a configured schedule as the tables of formulas do."""
    return str(request).lower().removeprefix("schedulertype.")


def scheduler_kwargs(given: Any) -> tuple[tuple[str, Any], ...]:
    """Read a scheduler's scalar options from a mapping, or from its JSON text."""
    if isinstance(given, str) and re.match(r"\s*\{", given):
        try:
            given = read_json(given.encode())
        except Unreadable as error:
            raise Unobserved(f"lr_scheduler_kwargs is {error}") from None
    items = given.items() if isinstance(given, dict) else ()
    scalars = ((key, value) for key, value in items if isinstance(value, (str, int, float)))
    return tuple((key, value if number(value) is None else number(value)) for key, value in scalars)


def _of_the_group_at(peak: float, series: RateSeries) -> RateSeries:
    """Scale the series to the group that has this peak. The first group may correctly run at a multiple."""
    bases = series.scheduler.bases
    if not (bases and bases[0] and any(same_rate(base, peak) for base in bases)):
        return series
    if same_rate(scale := peak / bases[0], 1):
        return series
    rates = [rate * scale for rate in series.rates]
    return RateSeries(series.steps, rates, scheduler=series.scheduler._replace(bases=()))


def fits(series: RateSeries, schedule: Schedule) -> bool:
    """Tell whether the schedule gives these learning rates, with a lag that never falls."""
    return bool(_lags(series, schedule))


def _lags(series: RateSeries, schedule: Schedule) -> list[int] | None:
    if schedule not in series.known_lags:
        series.known_lags[schedule] = _find_lags(series, schedule)
    return series.known_lags[schedule]


def _find_lags(series: RateSeries, schedule: Schedule) -> list[int] | None:
    """Find by how many steps the schedule is behind at each step, or None if it does not fit."""
    scheduler = series.scheduler
    lags, lag, started = [], scheduler.lag or 0, False
    for step, rate in zip(series.steps, series.rates, strict=True):
        longest = _longest_lag(series, step)
        allowed = range(lag, longest + 1)
        found = next((n for n in allowed if _close(schedule.rate(step - n), rate, schedule.peak)), None)
        # DeepSpeed logs a learning rate of 0 until its first step that is not skipped.
        waiting = not (started or rate) and scheduler.lag is None and step <= longest
        if found is None and not (waiting and scheduler.may_skip):
            return None
        lag, started = lag if found is None else found, started or rate != 0
        lags.append(lag)
    return lags


def _longest_lag(series: RateSeries, step: int) -> int:
    scheduler = series.scheduler
    unseen_skips = min(most_skips(step), series.steps[-1] // 2) if scheduler.may_skip else 0
    return min(step, (1 if scheduler.lag is None else scheduler.lag) + max(scheduler.skipped, unseen_skips))


def _close(expected: float, observed: float, peak: float) -> bool:
    """Compare to the precision of a float32, in which some loggers keep the learning rate."""
    return abs(expected - observed) <= 1e-6 * abs(observed) + 1e-12 * peak


def _last_part(series: RateSeries, schedule: Schedule) -> RateSeries | None:
    """Find the longest end of the series that fits, as one does after a resume with other arguments."""
    first = bisect_left(range(series.length), True, key=lambda start: fits(series.since(start), schedule))
    part = series.since(first)
    return part if len(set(part.rates)) >= _FEWEST_RATES else None


def _nearest(series: RateSeries, configured: Schedule) -> Schedule | None:
    """Find the schedule that fits with the fewest changes to the configured one."""
    if fits(series, configured):
        return configured
    if configured not in series.known_nearest:
        candidates = dict.fromkeys(_candidates(series, configured))
        ranked = sorted(candidates, key=lambda other: _distance(configured, other))
        series.known_nearest[configured] = next((other for other in ranked if fits(series, other)), None)
    return series.known_nearest[configured]


class _Point(NamedTuple):
    step: int
    rate: float


def _candidates(series: RateSeries, configured: Schedule) -> Iterator[Schedule]:
    """Yield each known schedule with the peaks, warmups and lengths that the series suggests."""
    lags = (0, 1) if series.scheduler.lag is None else (series.scheduler.lag,)
    bases = series.scheduler.bases
    positive = [_Point(step, rate) for step, rate in zip(series.steps, series.rates, strict=True) if rate > 0]
    if not positive:
        yield configured._replace(peak=0.0)
        return
    top = _Point(series.steps[series.rates.index(series.highest)], series.highest)
    for schedule in [configured, *(configured._replace(name=name, kwargs=()) for name in SCHEDULES)]:
        for lag in lags:
            for peak in bases[:1] or (configured.peak, top.rate):
                yield from _solved(schedule._replace(peak=peak), positive, top.step, lag)
            for warmup in () if bases else (configured.warmup, 0):
                share = schedule._replace(warmup=warmup).rate(top.step - lag) / (schedule.peak or math.nan)
                if share > 0:
                    yield schedule._replace(warmup=warmup, peak=top.rate / share)


def _solved(schedule: Schedule, points: list[_Point], top: int, lag: int) -> Iterator[Schedule]:
    """Yield the schedule with each warmup and length that the first, highest or middle point implies."""
    first, middle = points[0], points[len(points) // 2]
    done, least = middle.step - lag, middle.rate * (1 - 1e-9)
    ramp = min(schedule.peak * (first.step - lag) / first.rate, 1e15)
    late = bisect_left(range(done + 1), least, key=lambda n: schedule._replace(warmup=n).rate(done))
    for warmup in (schedule.warmup, 0, round(ramp), top - lag, late):
        yield schedule._replace(warmup=warmup)
    if len(points) >= _FEWEST_RATES:
        totals = range(done, 1000 * (done + 1))
        longer = bisect_left(totals, least, key=lambda n: schedule._replace(total=n).rate(done))
        if longer < len(totals):
            yield schedule._replace(total=totals[longer])


def _distance(configured: Schedule, other: Schedule) -> float:
    """Weigh the changes from the configured schedule. Any peak fits a few points, so that weighs most."""
    other_peak = not same_rate(other.peak, configured.peak)
    other_shape = 1.0 if other.name != configured.name else 0.99 * (other.kwargs != configured.kwargs)
    other_warmup = (other.warmup != configured.warmup) + 0.01 * (other.warmup not in (0, configured.warmup))
    unused_warmup = other.name == "constant" and other.warmup != 0
    return (
        1.3 * other_peak
        + 1.2 * (other.total != configured.total)
        + 1.1 * other_shape
        + other_warmup
        + 9 * unused_warmup
    )
