"""The learning-rate schedules of transformers as pure functions, and their fit to observed learning rates."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_MOST_FIRST_SKIPS = 40  # A loss scale halves at each skipped step, from at most 2**32.
_STEPS_A_SKIP = 200
_FEWEST_RESUMED_RATES = 3
FOLLOW_A_METRIC = ("reduce_lr_on_plateau", "greedy")


def points(curve: dict[str, Any], series: str) -> list[tuple[float, float]]:
    """The steps at which a series has a finite value."""
    pairs = zip(curve["steps"], curve.get(series) or (), strict=False)
    return [(step, rate) for step, rate in pairs if isinstance(rate, (int, float)) and math.isfinite(rate)]


class Schedule(NamedTuple):
    """A schedule with all its numbers."""

    name: str
    peak: float
    warmup: int
    total: int
    kwargs: tuple[tuple[str, Any], ...] = ()
    """The items of `lr_scheduler_kwargs`."""

    def option(self, key: str, default: Any = None) -> Any:
        return next((value for name, value in self.kwargs if name == key and value is not None), default)

    def rate(self, done: int) -> float:
        """The learning rate of the update that follows `done` others; NaN where transformers would raise."""
        try:
            shape = SCHEDULES.get(self.name) or ENGINE_SCHEDULES[self.name][0]
            return float(self.peak * shape(self, done))
        except (ArithmeticError, LookupError, TypeError, ValueError):
            return math.nan


Shape = Callable[[Schedule, int], float]


def _after_warmup(shape: Shape) -> Shape:
    return lambda plan, done: done / plan.warmup if done < plan.warmup else shape(plan, done)


def _progress(plan: Schedule, done: int) -> float:
    return (done - plan.warmup) / max(1, plan.total - plan.warmup)


def _wave(plan: Schedule, progress: float) -> float:
    return (1 + math.cos(math.pi * plan.option("num_cycles", 0.5) * 2 * progress)) / 2


def _above(floor: float, share: float) -> float:
    return max(0.0, share * (1 - floor) + floor)


def _floor(plan: Schedule) -> float:
    least = plan.option("min_lr")
    return float(plan.option("min_lr_rate") if least is None else least / plan.peak)


def _restarts(plan: Schedule, done: int) -> float:
    progress = _progress(plan, done)
    within = plan.option("num_cycles", 1) * progress % 1
    return 0.0 if progress >= 1 else (1 + math.cos(math.pi * within)) / 2


def _polynomial(plan: Schedule, done: int) -> float:
    left = max(0.0, 1 - _progress(plan, done))
    return _above(plan.option("lr_end", 1e-7) / plan.peak, left ** plan.option("power", 1.0))


def _inverse_sqrt(plan: Schedule, done: int) -> float:
    timescale = plan.option("timescale", plan.warmup or 10_000)
    return 1 / math.sqrt((done + timescale - plan.warmup) / timescale)


def _cosine_from_above_zero(plan: Schedule, done: int) -> float:
    if done >= plan.warmup:
        return _above(_floor(plan), _wave(plan, _progress(plan, done + 1)))
    start = plan.option("warmup_lr_rate")
    return (done + 1) / plan.warmup if start is None else _above(start, done / max(1, plan.warmup - 1))


def _warmup_stable_decay(plan: Schedule, done: int) -> float:
    floor, decay = plan.option("min_lr_ratio", 0.0), plan.option("num_decay_steps")
    stable_until = plan.warmup + plan.option("num_stable_steps", plan.total - plan.warmup - decay)
    if done < plan.warmup:
        x = done / plan.warmup
        rising = {"linear": x, "cosine": (1 - math.cos(math.pi * x)) / 2, "1-sqrt": 1 - math.sqrt(1 - x)}
        return _above(floor, rising[plan.option("warmup_type", "linear")])
    if done < stable_until or done >= stable_until + decay:
        return 1.0 if done < stable_until else float(floor)
    x = (done - stable_until) / decay
    falling = {"linear": 1 - x, "cosine": _wave(plan, x), "1-sqrt": 1 - math.sqrt(x)}
    return _above(floor, falling[plan.option("decay_type", "cosine")])


def _deepspeed(after: Shape) -> Shape:
    """DeepSpeed's schedulers run one step behind, and by default warm up along a logarithm."""

    def shape(plan: Schedule, done: int) -> float:
        plan, done = plan._replace(warmup=max(2, plan.warmup)), done - 1
        if done >= plan.warmup:
            return after(plan, done)
        is_linear = plan.option("warmup_type") == "linear"
        share = done / plan.warmup if is_linear else math.log(max(1, done + 1), plan.warmup)
        start = plan.option("warmup_min_ratio", plan.option("warmup_min_lr", 0.0) / plan.peak)
        return (
            0.0 if done < 0 and plan.option("cos_min_ratio") is not None else _above(start, max(0.0, share))
        )

    return shape


ENGINE_SCHEDULES: dict[str, tuple[Shape, tuple[str, ...]]] = {
    "warmuplr": (_deepspeed(lambda plan, done: 1.0), ("constant_with_warmup", "constant")),
    "warmupdecaylr": (
        _deepspeed(
            lambda plan, done: _above(
                plan.option("warmup_min_lr", 0.0) / plan.peak, max(0.0, 1 - _progress(plan, done))
            )
        ),
        ("linear",),
    ),
    "warmupcosinelr": (
        _deepspeed(
            lambda plan, done: _above(
                plan.option("cos_min_ratio", 0.0), _wave(plan, min(1.0, _progress(plan, done + 1)))
            )
        ),
        ("cosine", "cosine_with_min_lr"),
    ),
}
"""DeepSpeed's, each with the schedules of transformers that it stands in for."""
SCHEDULES: dict[str, Shape] = {
    "constant": lambda plan, done: 1.0,
    "constant_with_warmup": _after_warmup(lambda plan, done: 1.0),
    "linear": _after_warmup(lambda plan, done: max(0.0, 1 - _progress(plan, done))),
    "cosine": _after_warmup(lambda plan, done: _wave(plan, _progress(plan, done))),
    "cosine_with_restarts": _after_warmup(_restarts),
    "polynomial": _after_warmup(_polynomial),
    "inverse_sqrt": _after_warmup(_inverse_sqrt),
    "cosine_with_min_lr": _after_warmup(
        lambda plan, done: _above(_floor(plan), _wave(plan, _progress(plan, done)))
    ),
    "cosine_warmup_with_min_lr": _cosine_from_above_zero,
    "warmup_stable_decay": _warmup_stable_decay,
}
"""The share of the peak learning rate. The two schedules that follow a metric have no formula."""
WITHOUT_WARMUP = ("constant", *FOLLOW_A_METRIC)


def warmup_length(asked: float, total: int, is_ratio: bool = False) -> int:
    """In steps. `warmup_steps` below 1 is a share of the run, as `warmup_ratio` is."""
    return math.ceil(total * asked) if is_ratio or asked < 1 else int(asked)


def most_skips(step: int) -> int:
    """How many of the steps up to this one a loss scaler may have skipped."""
    return min(_MOST_FIRST_SKIPS + step // _STEPS_A_SKIP, 5000)


@dataclass(eq=False)
class Curve:
    """Observed learning rates. That of step `s`, counted from 1, is `plan.rate(s - lag)`."""

    steps: Sequence[int]
    rates: Sequence[float]
    total: int | None = None
    """The length that the run planned, if it says."""
    lag: int | None = None
    """1 for the learning rate that each update used. None for a log: 0 or 1 by version, and it grows with
    skips.
    """
    skips: bool = True
    """Whether a loss scaler may have skipped steps, which holds the schedule back."""
    bases: Sequence[float] = ()
    """The peak learning rate of each parameter group, if known. The curve is the first group's."""
    exact: bool = True
    """False where a schedule's name need not mean that of transformers, or its options are unknown."""
    skipped: int = 0
    """The steps that a loss scaler was seen to skip."""
    _fits: dict[Schedule, list[int] | None] = field(default_factory=dict, repr=False)
    _nearest: dict[Schedule, Schedule | None] = field(default_factory=dict, repr=False)

    def fit(self, plan: Schedule) -> list[int] | None:
        """The lag at each point, if the plan gives these learning rates with a lag that never falls."""
        if plan not in self._fits:
            self._fits[plan] = self._lags(plan)
        return self._fits[plan]

    def _lags(self, plan: Schedule) -> list[int] | None:
        lags, lag, started = [], self.lag or 0, False
        for step, rate in zip(self.steps, self.rates, strict=True):
            allowed = range(lag, self._longest_lag(step) + 1)
            found = next((n for n in allowed if _close(plan.rate(step - n), rate, plan.peak)), None)
            # DeepSpeed logs a learning rate of 0 until its first step that is not skipped.
            waiting = not (started or rate) and self.lag is None and step <= self._longest_lag(step)
            if found is None and not (waiting and self.skips):
                return None
            lag, started = lag if found is None else found, started or rate != 0
            lags.append(lag)
        return lags

    def _longest_lag(self, step: int) -> int:
        skipped = min(most_skips(step), self.steps[-1] // 2)
        return min(step, (1 if self.lag is None else self.lag) + max(self.skipped, skipped * self.skips))

    def since(self, index: int) -> "Curve":
        steps, rates = self.steps[index:], self.rates[index:]
        return Curve(steps, rates, self.total, self.lag, self.skips, self.bases, self.exact, self.skipped)

    def last_part(self, plan: Schedule) -> "Curve | None":
        """The longest end of the curve that fits, as after a resume with other arguments."""
        first = bisect_left(range(len(self.steps)), True, key=lambda i: bool(self.since(i).fit(plan)))
        part = self.since(first)
        return part if len(set(part.rates)) >= _FEWEST_RESUMED_RATES else None

    def nearest(self, asked: Schedule) -> Schedule | None:
        """The plan that fits with the fewest changes to the configured one."""
        if self.fit(asked):
            return asked
        if asked not in self._nearest:
            ranked = sorted(dict.fromkeys(self._candidates(asked)), key=lambda plan: _distance(asked, plan))
            self._nearest[asked] = next((plan for plan in ranked if self.fit(plan)), None)
        return self._nearest[asked]

    def _candidates(self, asked: Schedule) -> Iterator[Schedule]:
        lags = (0, 1) if self.lag is None else (self.lag,)
        lit = [point for point in zip(self.steps, self.rates, strict=True) if point[1] > 0]
        if not lit:
            yield asked._replace(peak=0.0)
            return
        top = max(lit, key=lambda point: point[1])
        plans = [asked, *(asked._replace(name=name, kwargs=()) for name in SCHEDULES)]
        for plan in plans:
            for lag in lags:
                for peak in self.bases[:1] or (asked.peak, top[1]):
                    yield from _solved(plan._replace(peak=peak), lit, top[0], lag)
                for warmup in () if self.bases else (asked.warmup, 0):
                    share = plan._replace(warmup=warmup).rate(top[0] - lag) / (plan.peak or math.nan)
                    if share > 0:
                        yield plan._replace(warmup=warmup, peak=top[1] / share)


def _solved(plan: Schedule, lit: list[tuple[int, float]], top: int, lag: int) -> Iterator[Schedule]:
    """The plan with each warmup and length that one of the points implies."""
    (first, first_rate), (middle, rate) = lit[0], lit[len(lit) // 2]
    done = middle - lag
    ramp = min(plan.peak * (first - lag) / first_rate, 1e15)
    late = bisect_left(range(done + 1), rate * (1 - 1e-9), key=lambda n: plan._replace(warmup=n).rate(done))
    for warmup in (plan.warmup, 0, round(ramp), top - lag, late):
        yield plan._replace(warmup=warmup)
    if len(lit) >= _FEWEST_RESUMED_RATES:
        totals = range(done, 1000 * (done + 1))
        longer = bisect_left(totals, rate * (1 - 1e-9), key=lambda n: plan._replace(total=n).rate(done))
        if longer < len(totals):
            yield plan._replace(total=totals[longer])


def _distance(asked: Schedule, plan: Schedule) -> float:
    """Few points can be fitted by any peak, so a change of peak is the last explanation of its size."""
    other_peak = not math.isclose(plan.peak, asked.peak, rel_tol=1e-6)
    other_shape = 1.0 if plan.name != asked.name else 0.99 * (plan.kwargs != asked.kwargs)
    other_warmup = (plan.warmup != asked.warmup) + 0.01 * (plan.warmup not in (0, asked.warmup))
    unused_warmup = plan.name == "constant" and plan.warmup != 0
    return (
        1.3 * other_peak
        + 1.2 * (plan.total != asked.total)
        + 1.1 * other_shape
        + other_warmup
        + 9 * unused_warmup
    )


def _close(expected: float, observed: float, peak: float) -> bool:
    """To the precision of a float32, in which some loggers keep the learning rate."""
    return abs(expected - observed) <= 1e-6 * abs(observed) + 1e-12 * peak
