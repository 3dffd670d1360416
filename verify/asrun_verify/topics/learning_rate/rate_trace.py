"""The learning rate of every step of a launch, whatever set it."""

import math
from itertools import groupby
from typing import NamedTuple

from asrun_schema.probe_evidence.optimizer import Optimizer
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.context import probes
from asrun_verify.context.directory import first_step
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import Unobserved


class Level(NamedTuple):
    """Consecutive steps at one learning rate."""

    start: int
    """The steps of the launch that came before them."""
    rate: float


class RateTrace(NamedTuple):
    levels: list[Level]
    top: int
    """The index of the first level with the highest learning rate."""
    steps: int

    @property
    def peak(self) -> Level:
        return self.levels[self.top]

    @property
    def rise(self) -> list[Level]:
        return self.levels[: self.top + 1]

    @property
    def decay(self) -> list[Level]:
        return self.levels[self.top :]

    @property
    def is_rising(self) -> bool:
        """Whether the last level is a step up to the highest, and no longer than the one before it."""
        if not 0 < self.top == len(self.levels) - 1:
            return False
        return self.steps - self.peak.start <= self.peak.start - self.levels[-2].start + 1


def rate_trace(sources: Sources) -> RateTrace:
    """That of the group whose learning rate is nearest to the configured one."""
    sources.steps()
    if (trace := sources.once(_trace)) is None:
        raise Unobserved("the optimizer's learning rate could not be read at its steps")
    return trace


def _trace(subject: LaunchContext) -> RateTrace | None:
    rates = Sources(subject, subject.fields[0]).steps()[0].figures.get("lr.0", ())
    known = (Level(index, rate) for index, rate in enumerate(rates) if not math.isnan(rate))
    levels = [next(alike) for _, alike in groupby(known, lambda level: level.rate)]
    if not levels:
        return None
    # A loop that sets the learning rate after the update runs its first step at the peak, before the warmup.
    if len(levels) > 2 and levels[1].start == 1 and levels[0].rate > levels[1].rate < levels[2].rate:
        levels = levels[1:]
    return RateTrace(levels, max(range(len(levels)), key=lambda index: levels[index].rate), len(rates))


def whole_trace(sources: Sources) -> RateTrace:
    """For a check that needs the run from its first step to its last."""
    probes.ending(sources)
    if first_step(sources):
        raise Unobserved("the launch resumed, so it holds only a part of the schedule")
    return rate_trace(sources)


def steps_an_epoch(sources: Sources) -> float:
    ending, steps = probes.ending(sources), len(sources.steps()[0])
    in_fractions = probes.plan(sources).can(Ability.COUNTS_STEPS)
    if not ending.epochs or (ending.stopped_early and not in_fractions):
        raise Unobserved("the number of steps in an epoch was not seen")
    return steps / ending.epochs


def has_scheduler(sources: Sources) -> bool:
    """Schedulers, also those that are not torch's, leave the learning rate they began with in each group."""
    groups = (group for optimizer in probes.maybe(sources, Optimizer) for group in optimizer.groups)
    return any("initial_lr" in group.options for group in groups)
