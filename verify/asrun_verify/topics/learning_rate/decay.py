"""Checks how the learning rate of the recorded steps came down after its peak, whatever set it."""

import math
import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.checks.requests import amount_of, unless_continued
from asrun_verify.context import probes, resumes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.learning_rate import reading
from asrun_verify.topics.learning_rate.fit import name_of
from asrun_verify.topics.learning_rate.rate_scaling import is_scaled
from asrun_verify.topics.learning_rate.series import Level, RateSeries, same_rate
from asrun_verify.values.wording import counted

_NEAR_THE_FLOOR = 1.5
_STEPPED = "stepped or exponential"
_NAMES = {
    "cosine": re.compile(r"(\w*warmup_?)?cos(ine)?(_?(annealing|decay))?(_?lr)?(_(with_)?warmup)?"),
    "linear": re.compile(r"(\w*warmup_?)?linear(_decay)?(_(with_)?warmup)?"),
    _STEPPED: re.compile(r"(multi_?)?step(_?lr)?|exp(onential)?(_?lr)?|\w*plateau"),
}
_CURVES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    _STEPPED: lambda progress: 0.01**progress,
}
"""Each gives the share of the peak that is left, from the share of the decay that is done."""
_FEWEST_LEVELS = 5
_MOST_LEVELS = 24
_MOST_SIMULATED_LEVELS = 200


class Descent(NamedTuple):
    """The peak of a series, and the lowest learning rate that it fell to. That is infinite without a fall."""

    peak: float
    lowest: float


def _descent(series: RateSeries, has_ended: bool) -> Descent:
    rates = [level.rate for level in series.decay]
    # A fall that is followed by a rise may be the jump to the start of another warmup.
    falls = zip(rates, rates[1:], [*rates[2:], 0.0 if has_ended else math.inf], strict=False)
    lowest = min((rate for before, rate, later in falls if before > rate >= later), default=math.inf)
    return Descent(series.peak.rate, lowest)


def _stayed_above_floor(judged: Judged[Descent]) -> bool:
    return judged.evidence.lowest >= _NEAR_THE_FLOOR * float(judged.sources.request)


def _decay_goes_on_later(judged: Judged[Descent]) -> None:
    if _stayed_above_floor(judged):
        unless_continued(judged.sources)


def _floor_may_be_scaled(judged: Judged[Descent]) -> None:
    if is_scaled(judged.sources) and (lowest := judged.evidence.lowest) < math.inf:
        raise Unobserved(f"the learning rate came down to {lowest:.4g}, and its minimum may be scaled too")


def _floor_was_not_reached(judged: Judged[Descent]) -> None:
    if _stayed_above_floor(judged):
        raise NeverReached("the learning rate did not come down that far")


class RateFloor(Check[Descent], frozen=True):
    """The decay brought the learning rate down to the configured minimum and not below it. A warmup may
    start lower.
    """

    id = "rate_floor"
    rules_out = "A minimum learning rate that never reached the scheduler, which then decayed to 0."
    cannot_see = "A run that ends well above its minimum."
    next_step = "Pass it to the scheduler, as `eta_min` or in `lr_scheduler_kwargs`."
    excuses = (_decay_goes_on_later, _floor_may_be_scaled, _floor_was_not_reached)

    def gather(self, sources: Sources) -> Descent:
        if amount_of(sources.request) <= 0:
            raise NotApplicable("no minimum learning rate is configured")
        return _descent(reading.recorded_series(sources), has_ended=bool(sources.context.files))

    def judge(self, request: Any, evidence: Descent) -> Outcome:
        agrees = 0.999 * float(request) <= evidence.lowest < _NEAR_THE_FLOOR * float(request)
        return Outcome(agrees, f"a learning rate that came down to {evidence.lowest:.4g}")

    def failures(self, request: Any, evidence: Descent) -> Iterable[Failure]:
        """Take the decay just as far along its way, but from the peak to 0."""
        (peak, lowest), floor = evidence, float(request)
        left = (lowest - floor) / (peak - floor) if lowest > floor else 0.0
        yield Failure("the same decay with no minimum", request, Descent(peak, peak * left))


class WholeRun(NamedTuple):
    """The recorded series of a run that came to its end, and the epochs that it took, if they were seen."""

    series: RateSeries
    epochs: float | None

    @property
    def decay_steps(self) -> int:
        return self.series.length - self.series.peak.start

    @property
    def longest_stride(self) -> int:
        """The most steps for which a smooth schedule holds a learning rate: an epoch, in a run of several."""
        return math.ceil(self.series.length / self.epochs) if self.epochs and self.epochs >= 2 else 1


def _run_ended_inside_warmup(judged: Judged[WholeRun]) -> None:
    if (series := judged.evidence.series).is_rising:
        raise NeverReached(f"the run ended inside its warmup, after {counted(series.length, 'step')}")


def _no_plateau_came(judged: Judged[WholeRun]) -> None:
    if len(judged.evidence.series.decay) == 1 and waits_for_a_plateau(judged.sources):
        raise NeverReached("the learning rate never dropped, as it does not before a plateau")


def _one_drop_fits_every_curve(judged: Judged[WholeRun]) -> None:
    series = judged.evidence.series
    is_one_round_drop = len(series.decay) == 2 and is_round(series.drops[0].factor)
    if is_one_round_drop and _shape_named(judged.sources.request) == _STEPPED:
        raise NeverReached("the run is so short that a cosine or a line would have made the same drop")


def _curve_is_unclear(judged: Judged[WholeRun]) -> None:
    if _shape_of(judged.evidence) is None or len(_inner_levels(judged.evidence.series)) < _FEWEST_LEVELS:
        raise Unobserved("the learning rates after the peak show no curve that asrun knows")


def _line_ends_high(judged: Judged[WholeRun]) -> None:
    series = judged.evidence.series
    before, last = (level.rate for level in series.levels[-2:])
    if _shape_named(judged.sources.request) == "linear" and last > 0.1 * series.peak.rate + 1.01 * (
        before - last
    ):
        raise Unobserved(
            f"{judged.outcome.observed}, but it ends so high that it may have been built for a longer run"
        )


class DecayShape(Check[WholeRun], frozen=True):
    """Outside Trainer, the learning rate fell along the named curve: half a cosine over the run, a straight
    line, or by one factor again and again. It may change once an epoch, and end above 0.
    """

    id = "decay_shape"
    rules_out = "A scheduler of another kind, as one of timm's or torch's, or one written by hand."
    cannot_see = "Restarts, and a run with too few learning rates to show a curve."
    next_step = "Check which scheduler the script builds for this name."
    excuses = (_run_ended_inside_warmup, _no_plateau_came, _one_drop_fits_every_curve, _curve_is_unclear)
    doubts = (_line_ends_high,)

    def gather(self, sources: Sources) -> WholeRun:
        if not _shape_named(sources.request) or probes.plan(sources).can(Ability.OWNS_SCHEDULE):
            raise NotApplicable("the name is not that of a curve, or Trainer's formula for it is checked")
        return WholeRun(reading.whole_series(sources), reading.all_epochs(sources))

    def judge(self, request: Any, evidence: WholeRun) -> Outcome:
        shape, drops = _shape_of(evidence), counted(len(evidence.series.decay) - 1, "drop")
        return Outcome(shape == _shape_named(request), f"a {shape or 'different'} decay, in {drops}")

    def failures(self, request: Any, evidence: WholeRun) -> Iterable[Failure]:
        for name, curve in _CURVES.items():
            if name != _shape_named(request):
                yield Failure(f"a {name} decay", request, _with_decay(evidence, curve))


def _with_decay(run: WholeRun, curve: Callable[[float], float]) -> WholeRun:
    """Build the same run with another curve after its peak, which changes as often, or once an epoch."""
    series, peak, steps = run.series, run.series.peak, run.decay_steps
    stride = max(min(run.longest_stride, series.drops[0].after - peak.start), steps // _MOST_SIMULATED_LEVELS)
    rates = list(series.rates[: peak.start])
    for done in range(0, steps, stride):
        rates += [peak.rate * curve(done / steps)] * min(stride, steps - done)
    return run._replace(series=RateSeries(series.steps, rates))


def _shape_named(request: Any) -> str | None:
    name = name_of(request).rpartition(".")[2]
    return next((shape for shape, names in _NAMES.items() if names.fullmatch(name)), None)


def waits_for_a_plateau(sources: Sources) -> bool:
    return name_of(sources.setting("lr_scheduler_type")).endswith("plateau")


def is_round(factor: float) -> bool:
    """Tell whether a factor has so few digits that a user may have set it."""
    return 0 < factor < 1 and same_rate(factor, float(f"{factor:.3g}"))


def _inner_levels(series: RateSeries) -> list[Level]:
    """Trim a decay that is long enough: its peak may belong to the warmup, and its end may be a floor."""
    return series.decay[1:-1] if len(series.decay) >= _FEWEST_LEVELS + 2 else series.decay


def _shape_of(run: WholeRun) -> str | None:
    """Name the curve that the learning rate fell along, if it shows one."""
    levels = _inner_levels(run.series)
    if len(levels) < 2 or any(a.rate < b.rate for a, b in pairwise(levels)):
        return None
    if len(levels) == 2:
        return _STEPPED if _is_one_step_down(run) else None
    chosen = levels[:: len(levels) // _MOST_LEVELS + 1]
    if _alike([math.log(b.rate / a.rate) if b.rate else -math.inf for a, b in pairwise(chosen)]):
        return _STEPPED
    if len(chosen) < _FEWEST_LEVELS:
        return None
    falls = [a.rate - b.rate for a, b in pairwise(chosen)]
    if _alike(falls):
        return "linear"
    # Along a cosine, each fall is the same share below the mean of its neighbours.
    bends = [1 - (a + c) / (2 * b) for a, b, c in zip(falls, falls[1:], falls[2:], strict=False)]
    if not (_alike(bends) and 0 < bends[0] < 1):
        return None
    half_period = math.pi / math.acos(1 - bends[0]) * (chosen[2].start - chosen[1].start)
    return "cosine" if 0.8 * run.decay_steps <= half_period <= 1.1 * run.series.length else None


def _is_one_step_down(run: WholeRun) -> bool:
    """Tell whether a single drop shows a step schedule. Over two epochs, a cosine and a line halve too."""
    drop, peak = run.series.drops[0], run.series.peak
    progress = (drop.after - peak.start) / run.decay_steps
    is_on_a_curve = any(same_rate(drop.factor, _CURVES[name](progress)) for name in ("cosine", "linear"))
    return is_round(drop.factor) and not (is_on_a_curve and run.decay_steps <= 2 * run.longest_stride)


def _alike(values: list[float]) -> bool:
    return math.isclose(min(values), max(values), rel_tol=1e-3)


class RateLasts(CountsFlaws[WholeRun], frozen=True):
    """The learning rate did not run out: at most a tenth of the steps came after it had fallen to 0 and
    stayed there.
    """

    id = "rate_lasts"
    guard = True
    tolerated = 0.1
    rules_out = "A schedule that was built for fewer steps, or that accelerate steps once for each rank."
    cannot_see = "A schedule that ends early above 0."
    next_step = "Build the scheduler for as many steps as it is stepped."

    def gather(self, sources: Sources) -> WholeRun:
        epochs, series = probes.ending(sources).epochs, reading.series_with_steps(sources)
        if sources.context.earlier and resumes.is_recorded_whole(sources.context) and not series.other_rates:
            epochs, series = reading.all_epochs(sources), sources.once(reading.joined_series)
        if not any(map(any, (series.rates, *series.other_rates))):
            raise NotApplicable("no learning rate was seen")
        return WholeRun(series, epochs)

    def count(self, request: Any, evidence: WholeRun) -> Fraction:
        series, epochs = evidence
        backwards = zip(*map(reversed, (series.rates, *series.other_rates)), strict=False)
        spent = next((index for index, rates in enumerate(backwards) if any(rates)), series.length)
        # A schedule may correctly be at 0 for its last step, or for its last epoch if it changes that seldom.
        by_epoch = 2 * len(set(series.rates)) <= sum(map(bool, series.rates))
        allowed = math.ceil(series.length / (epochs or 1)) if by_epoch else 1
        what = "steps ran after the learning rate had fallen to 0"
        return Fraction(spent if spent > allowed else 0, series.length, what)
