"""A learning rate that is multiplied by a factor at intervals, or at milestones."""

import math
import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import amount_of, is_typed, unless_continued
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.learning_rate.decay import is_round, waits_for_a_plateau
from asrun_verify.topics.learning_rate.fit import OTHER_GROUPS, same_rate
from asrun_verify.topics.learning_rate.rate_trace import (
    RateTrace,
    rate_trace,
    steps_an_epoch,
    whole_trace,
)
from asrun_verify.values.numbers import finite
from asrun_verify.values.wording import listed

_OF_THE_RATE = re.compile(r"(^|[._])(lr|sched)|milestones|decay_epochs")


def _factors(trace: RateTrace) -> list[float]:
    return [after.rate / before.rate for before, after in pairwise(trace.decay) if after.rate < before.rate]


def _is_stepped(trace: RateTrace) -> bool:
    """Whether every drop is by the same round factor. The last may stop at a floor."""
    factors = _factors(trace)
    return bool(factors) and is_round(factors[0]) and all(same_rate(f, factors[0]) for f in factors[:-1])


def _unless_ambiguous(sources: Sources, trace: RateTrace, observed: str) -> None:
    """`gamma` is also a discount, and `step_size` that of an attack or a solver."""
    together = is_typed(sources, "lr_decay_factor") and is_typed(sources, "lr_decay_interval")
    if not _is_stepped(trace):
        raise Unobserved("the learning rate did not drop by one factor, as under a step schedule")
    if not (together or _OF_THE_RATE.search(sources.field.name)):
        raise Unobserved(f"{observed}, and the setting may mean another thing")


class DecayFactor(Check[float], frozen=True):
    """Each drop of the learning rate multiplied it by the configured factor."""

    id = "decay_factor"
    rules_out = "A step or exponential scheduler that was built with another factor, or with its default."
    cannot_see = OTHER_GROUPS
    next_step = "Pass it to the scheduler, as `gamma` or `factor`."

    def gather(self, sources: Sources) -> float:
        if not 0 < (request := amount_of(sources.request)) < 1:
            raise NotApplicable("this value would not lower the learning rate")
        trace = rate_trace(sources)
        if not (factors := _factors(trace)):
            unless_continued(sources)
            if waits_for_a_plateau(sources) or _ends_before_a_drop(sources, trace):
                raise NeverReached("the run ended before the learning rate was due to drop")
            raise Unobserved("the learning rate never dropped")
        if not all(same_rate(factor, request) for factor in factors[:-1] or factors):
            _unless_ambiguous(sources, trace, self.judge(request, factors[0]).observed)
            if same_rate(1 - request, factors[0]):
                raise Unobserved("the learning rate lost this share at each drop, and did not keep it")
        return factors[0]

    def judge(self, request: Any, evidence: float) -> Outcome:
        return Outcome(same_rate(float(request), evidence), f"drops by a factor of {evidence:.6g}")


def _ends_before_a_drop(sources: Sources, trace: RateTrace) -> bool:
    first = min(_positions(sources.setting("lr_decay_interval", 1)), default=0)
    return first * steps_an_epoch(sources) >= trace.steps


def _positions(request: Any) -> list[float]:
    given = request if isinstance(request, list) else re.split(r"[,\s]+", str(request))
    return [amount for amount in map(finite, given) if amount and amount > 0]


class Drops(NamedTuple):
    after: list[int]
    """The number of steps before each."""
    steps: int
    warmup: int
    units: list[float]
    """The steps that a configured value of 1 may stand for."""
    repeats: bool


class DecayInterval(Check[Drops], frozen=True):
    """The learning rate dropped at the configured interval, or at the configured milestones, and nowhere
    else. They count epochs, or also steps if the name does not say, from the start or from the warmup's end.
    """

    id = "decay_interval"
    rules_out = "Another interval, or one in epochs whose scheduler is stepped after every batch."
    cannot_see = "A resumed run, and a mistaken unit where the name gives none."
    next_step = "Check what the scheduler is built with, and how often it is stepped."

    def gather(self, sources: Sources) -> Drops:
        if not (positions := _positions(sources.request)):
            raise NotApplicable("no interval is configured")
        trace, name = whole_trace(sources), sources.field.name
        units = [steps_an_epoch(sources), *([] if "epoch" in name else [1])]
        after = [later.start for earlier, later in pairwise(trace.decay) if later.rate < earlier.rate]
        repeats = len(positions) == 1 and not isinstance(sources.request, list) and "milestone" not in name
        drops = Drops(after, trace.steps, trace.peak.start, units, repeats)
        if not after and _ends_before_a_drop(sources, trace):
            raise NeverReached("the run ended before the learning rate was due to drop")
        outcome = self.judge(sources.request, drops)
        if not outcome.agrees or not _is_stepped(trace):
            _unless_ambiguous(sources, trace, outcome.observed)
            if min(positions) < 1:
                raise Unobserved(f"{outcome.observed}, and the setting may be a share of the run")
        return drops

    def judge(self, request: Any, evidence: Drops) -> Outcome:
        agrees = bool(evidence.after) and any(
            _due(_positions(request), evidence, unit, offset) == evidence.after
            for unit in evidence.units
            for offset in (0, 1, -1, -unit, evidence.warmup, evidence.warmup + unit * bool(evidence.warmup))
        )
        after = listed(f"{step:,}" for step in evidence.after)
        return Outcome(agrees, f"drops after steps {after}, at {evidence.units[0]:.4g} steps an epoch")

    def failures(self, request: Any, evidence: Drops) -> Iterable[Failure]:
        yield Failure("a learning rate that never dropped", request, evidence._replace(after=[]))
        yield Failure("drops that come later", [3 * at for at in _positions(request)], evidence)


def _due(positions: list[float], drops: Drops, unit: float, offset: float) -> list[int]:
    if drops.repeats:
        most = min(int(drops.steps / max(1, positions[0] * unit)), drops.warmup + len(drops.after)) + 1
        positions = [positions[0] * times for times in range(1, most + 1)]
    steps = {round(math.ceil(at - 1e-9) * unit + offset) for at in positions}
    return sorted(step for step in steps if drops.warmup < step < drops.steps)
