"""The learning rates of a launch as one series, with its peak, its warmup and its decay."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from asrun_verify.values.schedules import Schedule

NEARLY = 0.98
"""A schedule's steps may fall on either side of its peak, so this share of the peak counts as reached."""


def same_rate(left: float, right: float) -> bool:
    return math.isclose(left, right, rel_tol=1e-6)


class GroupRange(NamedTuple):
    """The lowest and the highest learning rate that one parameter group stepped at."""

    bases: Sequence[float]
    """What its schedule is built on: `max_lr` and `initial_lr`, or else the optimizer's default."""
    lowest: float
    highest: float

    def reaches(self, peak: float) -> bool:
        """Tell whether the group peaked at this learning rate, or just below it under a schedule."""
        just_below = self.lowest < self.highest and NEARLY * peak <= self.highest <= peak
        return just_below or math.isclose(self.highest, peak, rel_tol=1e-5)


class Level(NamedTuple):
    """Consecutive steps at one learning rate."""

    start: int
    """How many steps of the series came before them."""
    rate: float


class Drop(NamedTuple):
    """A fall of the learning rate from one level to the next."""

    after: int
    """How many steps of the series came before it."""
    factor: float


class SchedulerFacts(NamedTuple):
    """What is known of the scheduler behind a series. Step `s`, counted from 1, has `rate(s - lag)`."""

    planned_steps: int | None = None
    lag: int | None = None
    """The lag is 1 for the learning rate that each update used. None means 0 or 1, as it is in a log,
    depending on the library's version. Each skipped step adds to it.
    """
    may_skip: bool = True
    """Whether a loss scaler may have skipped steps, which holds the schedule back."""
    skipped: int = 0
    """How many steps a loss scaler was seen to skip."""
    bases: Sequence[float] = ()
    """The peak learning rate of each parameter group, if known. The series is that of the first group."""
    is_exact: bool = True
    """Whether a schedule's name means the formula of transformers, and its options are known."""


@dataclass(frozen=True, eq=False)
class RateSeries:
    """The learning rates of one parameter group, at every recorded step or at each logged one."""

    steps: Sequence[int]
    rates: Sequence[float]
    """The learning rate at each of the steps, or NaN where it could not be read."""
    other_rates: Sequence[Sequence[float]] = ()
    """The learning rates of up to two more groups, which only recorded steps have."""
    groups: Sequence[GroupRange] = ()
    """The range of every group of every optimizer, which only a recorded launch has."""
    scheduler: SchedulerFacts = field(default_factory=SchedulerFacts)
    known_lags: dict[Schedule, list[int] | None] = field(default_factory=dict, init=False, repr=False)
    known_nearest: dict[Schedule, Schedule | None] = field(default_factory=dict, init=False, repr=False)
    """These two keep the results of `fit`, because several checks try the same schedules."""

    @property
    def length(self) -> int:
        return len(self.rates)

    def since(self, index: int) -> "RateSeries":
        return RateSeries(self.steps[index:], self.rates[index:], scheduler=self.scheduler)

    @cached_property
    def highest(self) -> float:
        """The highest learning rate of any step, even of one that ran before the warmup."""
        return max(rate for rate in self.rates if not math.isnan(rate))

    @cached_property
    def levels(self) -> list[Level]:
        """The course of the schedule. It is empty if no learning rate could be read."""
        levels, last = [], math.nan
        for index, rate in enumerate(self.rates):
            if rate != last and not math.isnan(rate):
                levels.append(Level(index, last := rate))
        # A loop that sets the learning rate after the update runs one step at the peak before its warmup.
        if len(levels) > 2 and levels[1].start == 1 and levels[0].rate > levels[1].rate < levels[2].rate:
            return levels[1:]
        return levels

    @cached_property
    def _top(self) -> int:
        return max(range(len(self.levels)), key=lambda index: self.levels[index].rate)

    @property
    def peak(self) -> Level:
        """The first level with the highest learning rate, where the warmup ends and the decay begins."""
        return self.levels[self._top]

    @cached_property
    def warmup(self) -> list[Level]:
        """The levels up to and including the peak."""
        return self.levels[: self._top + 1]

    @property
    def warmup_steps(self) -> int:
        """The number of steps before the peak, or 0 if the series begins there."""
        return self.peak.start if self._top else 0

    @property
    def warmup_stride(self) -> int:
        """The number of steps at the last level before the peak, or 0 if there is none."""
        return self.peak.start - self.warmup[-2].start if self._top else 0

    @property
    def is_rising(self) -> bool:
        """Whether the series ends on a step up to its peak, which lasted no longer than the level before."""
        ends_at_peak = 0 < self._top == len(self.levels) - 1
        return ends_at_peak and self.length - self.peak.start <= self.warmup_stride + 1

    @cached_property
    def decay(self) -> list[Level]:
        """The levels from the peak on."""
        return self.levels[self._top :]

    @cached_property
    def drops(self) -> list[Drop]:
        """The falls of the learning rate after its peak."""
        return [Drop(b.start, b.rate / a.rate) for a, b in pairwise(self.decay) if b.rate < a.rate]
