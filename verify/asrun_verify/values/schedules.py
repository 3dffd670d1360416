"""The learning-rate schedules of transformers and DeepSpeed, as pure functions."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_MOST_FIRST_SKIPS = 40  # A loss scale halves at each skipped step, from at most 2**32.
_STEPS_A_SKIP = 200
FOLLOW_A_METRIC = ("reduce_lr_on_plateau", "greedy")


def points(curve: dict[str, Any], series: str) -> list[tuple[float, float]]:
    """List the steps and values of one line of a report's curve, where the value is finite."""
    pairs = zip(curve["steps"], curve.get(series) or (), strict=False)
    return [(step, rate) for step, rate in pairs if isinstance(rate, (int, float)) and math.isfinite(rate)]


class Schedule(NamedTuple):
    """A named schedule with its peak, its warmup and length in steps, and its options."""

    name: str
    peak: float
    warmup: int
    total: int
    kwargs: tuple[tuple[str, Any], ...] = ()
    """The items of `lr_scheduler_kwargs`."""

    def option(self, key: str, default: Any = None) -> Any:
        return next((value for name, value in self.kwargs if name == key and value is not None), default)

    def rate(self, done: int) -> float:
        """Compute the learning rate of the update after `done` others, or NaN if transformers would raise."""
        try:
            formula = SCHEDULES.get(self.name) or ENGINE_SCHEDULES[self.name][0]
            return float(self.peak * formula(self, done))
        except (ArithmeticError, LookupError, TypeError, ValueError):
            return math.nan


Formula = Callable[[Schedule, int], float]


def _after_warmup(formula: Formula) -> Formula:
    return lambda schedule, done: (
        done / schedule.warmup if done < schedule.warmup else formula(schedule, done)
    )


def _progress(schedule: Schedule, done: int) -> float:
    return (done - schedule.warmup) / max(1, schedule.total - schedule.warmup)


def _wave(schedule: Schedule, progress: float) -> float:
    return (1 + math.cos(math.pi * schedule.option("num_cycles", 0.5) * 2 * progress)) / 2


def _above(floor: float, share: float) -> float:
    return max(0.0, share * (1 - floor) + floor)


def _floor(schedule: Schedule) -> float:
    least = schedule.option("min_lr")
    return float(schedule.option("min_lr_rate") if least is None else least / schedule.peak)


def _restarts(schedule: Schedule, done: int) -> float:
    progress = _progress(schedule, done)
    within = schedule.option("num_cycles", 1) * progress % 1
    return 0.0 if progress >= 1 else (1 + math.cos(math.pi * within)) / 2


def _polynomial(schedule: Schedule, done: int) -> float:
    left = max(0.0, 1 - _progress(schedule, done))
    return _above(schedule.option("lr_end", 1e-7) / schedule.peak, left ** schedule.option("power", 1.0))


def _inverse_sqrt(schedule: Schedule, done: int) -> float:
    timescale = schedule.option("timescale", schedule.warmup or 10_000)
    return 1 / math.sqrt((done + timescale - schedule.warmup) / timescale)


def _cosine_from_above_zero(schedule: Schedule, done: int) -> float:
    if done >= schedule.warmup:
        return _above(_floor(schedule), _wave(schedule, _progress(schedule, done + 1)))
    start = schedule.option("warmup_lr_rate")
    return (
        (done + 1) / schedule.warmup if start is None else _above(start, done / max(1, schedule.warmup - 1))
    )


def _warmup_stable_decay(schedule: Schedule, done: int) -> float:
    floor, decay = schedule.option("min_lr_ratio", 0.0), schedule.option("num_decay_steps")
    stable_until = schedule.warmup + schedule.option(
        "num_stable_steps", schedule.total - schedule.warmup - decay
    )
    if done < schedule.warmup:
        x = done / schedule.warmup
        rising = {"linear": x, "cosine": (1 - math.cos(math.pi * x)) / 2, "1-sqrt": 1 - math.sqrt(1 - x)}
        return _above(floor, rising[schedule.option("warmup_type", "linear")])
    if done < stable_until or done >= stable_until + decay:
        return 1.0 if done < stable_until else float(floor)
    x = (done - stable_until) / decay
    falling = {"linear": 1 - x, "cosine": _wave(schedule, x), "1-sqrt": 1 - math.sqrt(x)}
    return _above(floor, falling[schedule.option("decay_type", "cosine")])


def _deepspeed(after: Formula) -> Formula:
    """Put DeepSpeed's warmup before a formula. It runs one step behind, and is logarithmic by default."""

    def formula(schedule: Schedule, done: int) -> float:
        schedule, done = schedule._replace(warmup=max(2, schedule.warmup)), done - 1
        if done >= schedule.warmup:
            return after(schedule, done)
        is_linear = schedule.option("warmup_type") == "linear"
        share = done / schedule.warmup if is_linear else math.log(max(1, done + 1), schedule.warmup)
        start = schedule.option("warmup_min_ratio", schedule.option("warmup_min_lr", 0.0) / schedule.peak)
        return (
            0.0
            if done < 0 and schedule.option("cos_min_ratio") is not None
            else _above(start, max(0.0, share))
        )

    return formula


ENGINE_SCHEDULES: dict[str, tuple[Formula, tuple[str, ...]]] = {
    "warmuplr": (_deepspeed(lambda schedule, done: 1.0), ("constant_with_warmup", "constant")),
    "warmupdecaylr": (
        _deepspeed(
            lambda schedule, done: _above(
                schedule.option("warmup_min_lr", 0.0) / schedule.peak, max(0.0, 1 - _progress(schedule, done))
            )
        ),
        ("linear",),
    ),
    "warmupcosinelr": (
        _deepspeed(
            lambda schedule, done: _above(
                schedule.option("cos_min_ratio", 0.0),
                _wave(schedule, min(1.0, _progress(schedule, done + 1))),
            )
        ),
        ("cosine", "cosine_with_min_lr"),
    ),
}
"""DeepSpeed's schedules, each with the schedules of transformers that it stands in for."""
SCHEDULES: dict[str, Formula] = {
    "constant": lambda schedule, done: 1.0,
    "constant_with_warmup": _after_warmup(lambda schedule, done: 1.0),
    "linear": _after_warmup(lambda schedule, done: max(0.0, 1 - _progress(schedule, done))),
    "cosine": _after_warmup(lambda schedule, done: _wave(schedule, _progress(schedule, done))),
    "cosine_with_restarts": _after_warmup(_restarts),
    "polynomial": _after_warmup(_polynomial),
    "inverse_sqrt": _after_warmup(_inverse_sqrt),
    "cosine_with_min_lr": _after_warmup(
        lambda schedule, done: _above(_floor(schedule), _wave(schedule, _progress(schedule, done)))
    ),
    "cosine_warmup_with_min_lr": _cosine_from_above_zero,
    "warmup_stable_decay": _warmup_stable_decay,
}
"""Each formula gives a share of the peak learning rate. The two schedules that follow a metric have none."""
WITHOUT_WARMUP = ("constant", *FOLLOW_A_METRIC)


def warmup_length(configured: float, total: int, is_ratio: bool = False) -> int:
    """Convert a warmup to steps. A `warmup_steps` below 1 is a share of the run, as `warmup_ratio` is."""
    return math.ceil(total * configured) if is_ratio or configured < 1 else int(configured)


def most_skips(step: int) -> int:
    """Estimate how many of the steps up to this one a loss scaler may have skipped, at most."""
    return min(_MOST_FIRST_SKIPS + step // _STEPS_A_SKIP, 5000)
