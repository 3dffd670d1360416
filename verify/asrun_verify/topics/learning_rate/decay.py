"""How the learning rate came down after its peak, whatever set it."""

import math
import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import amount_of, unless_continued
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.learning_rate.fit import name_of
from asrun_verify.topics.learning_rate.rate_scaling import is_scaled
from asrun_verify.topics.learning_rate.rate_trace import (
    Level,
    RateTrace,
    rate_trace,
    whole_trace,
)
from asrun_verify.values.wording import counted

_NEAR_THE_FLOOR = 1.5
_SHAPES = {
    "cosine": re.compile(r"(\w*warmup_?)?cos(ine)?(_?(annealing|decay))?(_?lr)?(_(with_)?warmup)?"),
    "linear": re.compile(r"(\w*warmup_?)?linear(_decay)?(_(with_)?warmup)?"),
    "stepped or exponential": re.compile(r"(multi_?)?step(_?lr)?|exp(onential)?(_?lr)?|\w*plateau"),
}
_FEWEST_LEVELS = 5
_MOST_LEVELS = 24


class RateFloor(Check[float], frozen=True):
    """The decay brought the learning rate down to the configured minimum and not below it. A warmup may
    start lower.
    """

    id = "rate_floor"
    rules_out = "A minimum learning rate that never reached the scheduler, which then decayed to 0."
    cannot_see = "A run that ends well above its minimum."
    next_step = "Pass it to the scheduler, as `eta_min` or in `lr_scheduler_kwargs`."

    def gather(self, sources: Sources) -> float:
        if (floor := amount_of(sources.request)) <= 0:
            raise NotApplicable("no minimum learning rate is configured")
        rates = [level.rate for level in rate_trace(sources).decay]
        # A fall that is followed by a rise may be the jump to the start of another warmup.
        after = [*rates[2:], 0.0 if sources.subject.files else math.inf]
        falls = zip(rates, rates[1:], after, strict=False)
        least = min((rate for before, rate, later in falls if before > rate >= later), default=math.inf)
        if least >= _NEAR_THE_FLOOR * floor:
            unless_continued(sources)
        if is_scaled(sources) and least < math.inf and not self.judge(floor, least).agrees:
            raise Unobserved(f"the learning rate came down to {least:.4g}, and its minimum may be scaled too")
        if least >= _NEAR_THE_FLOOR * floor:
            raise NeverReached("the learning rate did not come down that far")
        return least

    def judge(self, request: Any, evidence: float) -> Outcome:
        agrees = 0.999 * float(request) <= evidence < _NEAR_THE_FLOOR * float(request)
        return Outcome(agrees, f"a learning rate that came down to {evidence:.4g}")

    def failures(self, request: Any, evidence: float) -> Iterable[Failure]:
        yield Failure("the same decay with no minimum", request, evidence - float(request))


class Shape(NamedTuple):
    name: str
    drops: int


class DecayShape(Check[Shape], frozen=True):
    """Outside Trainer, the learning rate fell along the named curve: half a cosine over the run, a straight
    line, or by one factor again and again. It may change once an epoch, and end above 0.
    """

    id = "decay_shape"
    rules_out = "A scheduler of another kind, as one of timm's or torch's, or one written by hand."
    cannot_see = "Restarts, a resumed run, and a run with too few learning rates to show a curve."
    next_step = "Check which scheduler the script builds for this name."

    def gather(self, sources: Sources) -> Shape:
        if not _shape_named(sources.request) or probes.plan(sources).can(Ability.OWNS_SCHEDULE):
            raise NotApplicable("the name is not that of a curve, or Trainer's formula for it is checked")
        trace = whole_trace(sources)
        if trace.is_rising:
            raise NeverReached(f"the run ended inside its warmup, after {counted(trace.steps, 'step')}")
        if len(trace.decay) == 1 and waits_for_a_plateau(sources):
            raise NeverReached("the learning rate never dropped, as it does not before a plateau")
        # The peak may still belong to the warmup, and the last level may be a floor.
        levels = trace.decay[1:-1] if len(trace.decay) >= _FEWEST_LEVELS + 2 else trace.decay
        found = _shape_of(levels, trace)
        if found is None or (len(levels) < _FEWEST_LEVELS and found != _shape_named(sources.request)):
            raise Unobserved("the learning rates after the peak show no curve that asrun knows")
        if found == "linear" == _shape_named(sources.request) and not _ends_low(trace):
            sources.gap = "it ends so high that it may have been built for a longer run"
        return Shape(found, len(trace.decay) - 1)

    def judge(self, request: Any, evidence: Shape) -> Outcome:
        observed = f"a {evidence.name} decay, in {counted(evidence.drops, 'drop')}"
        return Outcome(_shape_named(request) == evidence.name, observed)

    def failures(self, request: Any, evidence: Shape) -> Iterable[Failure]:
        for name in _SHAPES.keys() - {evidence.name}:
            yield Failure(f"a {name} decay", request, evidence._replace(name=name))


def _shape_named(request: Any) -> str | None:
    name = name_of(request).rpartition(".")[2]
    return next((shape for shape, names in _SHAPES.items() if names.fullmatch(name)), None)


def waits_for_a_plateau(sources: Sources) -> bool:
    return name_of(sources.setting("lr_scheduler_type")).endswith("plateau")


def _ends_low(trace: RateTrace) -> bool:
    last, before = trace.levels[-1].rate, trace.levels[-2].rate
    return last <= 0.1 * trace.peak.rate + 1.01 * (before - last)


def _alike(values: list[float]) -> bool:
    return math.isclose(min(values), max(values), rel_tol=1e-3)


def _shape_of(levels: list[Level], trace: RateTrace) -> str | None:
    if len(levels) < 2 or any(a.rate < b.rate for a, b in pairwise(levels)):
        return None
    factors = [b.rate / a.rate for a, b in pairwise(levels)]
    if len(factors) == 1:
        return "stepped or exponential" if is_round(factors[0]) else None
    chosen = levels[:: len(levels) // _MOST_LEVELS + 1]
    falls = [a.rate - b.rate for a, b in pairwise(chosen)]
    if _alike([math.log(b.rate / a.rate) if b.rate else -math.inf for a, b in pairwise(chosen)]):
        return "stepped or exponential"
    if len(chosen) < _FEWEST_LEVELS:
        return None
    if _alike(falls):
        return "linear"
    # Along a cosine, each fall is the same share below the mean of its neighbours.
    bends = [1 - (a + c) / (2 * b) for a, b, c in zip(falls, falls[1:], falls[2:], strict=False)]
    if not (_alike(bends) and 0 < bends[0] < 1):
        return None
    half_period = math.pi / math.acos(1 - bends[0]) * (chosen[2].start - chosen[1].start)
    spans_the_run = 0.8 * (trace.steps - trace.peak.start) <= half_period <= 1.1 * trace.steps
    return "cosine" if spans_the_run else None


def is_round(factor: float) -> bool:
    """Whether somebody may have typed it."""
    return 0 < factor < 1 and math.isclose(factor, float(f"{factor:.3g}"), rel_tol=1e-6)
