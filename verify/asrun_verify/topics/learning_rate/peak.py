"""The highest learning rate."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from asrun_schema.probe_evidence.optimizer import Rates
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import amount_of, is_typed, unless_library_default, unless_stepped_at
from asrun_verify.context import probes
from asrun_verify.context.directory import first_step
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.learning_rate.fit import OTHER_GROUPS, CurveCheck, CurveFit, same_rate
from asrun_verify.topics.learning_rate.learning_rates import step_curve
from asrun_verify.topics.learning_rate.rate_scaling import (
    batch_factors,
    batch_scaling,
    is_scaled,
    stated_factors,
)
from asrun_verify.topics.learning_rate.rate_trace import has_scheduler, rate_trace
from asrun_verify.topics.learning_rate.reach import is_reached, unless_peak_missed, why_not_reached
from asrun_verify.topics.optimizer.options import BUILT_BY_HAND, FLOAT32, in_groups
from asrun_verify.topics.optimizer.saved import SavedOptimizer, optimizer_of
from asrun_verify.values.compare import same
from asrun_verify.values.numbers import finite
from asrun_verify.values.plain_data import dig
from asrun_verify.values.schedules import Curve
from asrun_verify.values.wording import listed, shown

_MISSED_BETWEEN_STEPS = 0.8
"""Where a short warmup crosses a decay, no step falls on the peak."""
Evidence = TypeVar("Evidence")


def _unless_scaled(check: Check[Evidence], sources: Sources, evidence: Evidence) -> Evidence:
    if is_scaled(sources) and not (outcome := check.judge(sources.request, evidence)).agrees:
        raise Unobserved(f"{outcome.observed}, which may be the configured value, scaled as was asked")
    return unless_stepped_at(check, sources, evidence)


class OptimizerRate(Check[list[float]], frozen=True):
    """A group of the saved optimizer began at the configured learning rate. Others may differ, as
    in LoRA+. A peak that the schedule never came to is not confirmed.
    """

    id = "optimizer_rate"
    rules_out = "An optimizer that ran at another learning rate, whatever the log says."
    cannot_see = "Which parameters each group holds."
    next_step = BUILT_BY_HAND

    def gather(self, sources: Sources) -> list[float]:
        request, optimizer = amount_of(sources.request), optimizer_of(sources)
        groups = optimizer.groups
        held = (finite(group.get("max_lr", group.get("initial_lr", group.get("lr")))) for group in groups)
        rates = [rate for rate in held if rate is not None]
        if not rates:
            raise Unobserved("the optimizer sets its own learning rate")
        if not self.judge(request, rates).agrees:
            if any("max_lr" in group for group in groups):
                raise Unobserved(f"a cyclic scheduler sets the learning rate, up to {shown(max(rates))}")
            if any("swa_lr" in group for group in groups):
                raise Unobserved("weight averaging has set a learning rate of its own")
            if max(rates) < request and _may_have_been_lowered(optimizer, max(rates)):
                raise Unobserved(f"the optimizer keeps only its last learning rate, {shown(max(rates))}")
        elif not any(same(request, group.get("lr"), FLOAT32) for group in groups):
            unless_peak_missed(sources, request)
            if optimizer.bundled and "lr_lambdas" in (dig(optimizer.scheduler, 0) or ()):
                sources.gap = "a function of the script's own turns that into each step's learning rate"
        return _unless_scaled(self, sources, rates)

    def judge(self, request: Any, evidence: list[float]) -> Outcome:
        return Outcome(any(same(request, rate, FLOAT32) for rate in evidence), in_groups(evidence))


def _may_have_been_lowered(optimizer: SavedOptimizer, rate: float) -> bool:
    if all("initial_lr" in group for group in optimizer.groups) or dig(optimizer.scheduler, "base_lrs"):
        return False
    typed = float(f"{rate:.3g}") == rate
    return not (optimizer.bundled and not optimizer.scheduler and typed)


class RateCurve(CurveCheck, frozen=True):
    """The logged learning rates are the configured learning rate times a schedule. Where they follow no known
    schedule, the highest of them must be the configured value."""

    id = "rate_curve"
    rules_out = (
        "An optimizer that was built with another learning rate, or a resume that restored the old one."
    )
    next_step = (
        "Look for an optimizer built by hand, or a resume: a checkpoint's learning rate overrides a new one."
    )

    def gather(self, sources: Sources) -> CurveFit:
        request, reading = amount_of(sources.request), self.reading(sources)
        highest = max(reading.curve.rates)
        if reading.ran is None and not same_rate(highest, request):
            raise Unobserved(f"the learning rates follow no known schedule; the highest is {shown(highest)}")
        if self.judge(request, reading).agrees:
            unless_peak_missed(sources, request)
        return _unless_scaled(self, sources, reading)

    def judge(self, request: Any, evidence: CurveFit) -> Outcome:
        if evidence.ran is None:
            highest = max(evidence.curve.rates)
            return evidence.outcome(
                same_rate(highest, float(request)), f"a highest learning rate of {highest:.6g}"
            )
        agrees = evidence.fits_with(peak=float(request))
        return evidence.outcome(agrees, f"a schedule whose peak is {evidence.ran.peak:.6g}")

    def failures(self, request: Any, evidence: CurveFit) -> Iterable[Failure]:
        for name, factor in (
            ("twice the learning rate", 2),
            ("half the learning rate", 0.5),
            ("a learning rate 1% higher", 1.01),
        ):
            yield Failure(name, float(request) * factor, evidence)


class StepRateCurve(RateCurve, frozen=True):
    """The learning rates that the optimizer's steps used are the configured learning rate times a schedule of
    transformers.
    """

    id = "step_rate_curve"
    cannot_see = OTHER_GROUPS
    is_final = finality.if_trainer_schedules

    def curve(self, sources: Sources) -> Curve:
        if not probes.plan(sources).can(Ability.OWNS_SCHEDULE):
            raise NotApplicable("outside Trainer, the check step_rate covers this")
        return step_curve(sources)


def _near(left: float, right: float) -> bool:
    return math.isclose(left, right, rel_tol=1e-5)


class Stepped(NamedTuple):
    spans: list[tuple[list[float], float, float]]
    factor: float = 1.0
    """What another setting asks the script to multiply the learning rate by."""


class StepRate(Check[Stepped], frozen=True):
    """A group of parameters really stepped at the configured learning rate, or came within 2% of it at the
    peak of a schedule. Where a setting such as `scale_lr` asks for it, that learning rate is scaled.

    Other groups may differ, as in LoRA+ or layer-wise decay. With `may_be_scaled`, another learning rate is
    unobserved: a base learning rate is often multiplied by the batch size.
    """

    id = "step_rate"
    rules_out = "An optimizer at another learning rate than the log or the config says."
    cannot_see = (
        "A learning rate that is kept on an accelerator, or that the optimizer adapts inside its step."
    )
    next_step = BUILT_BY_HAND

    may_be_scaled: bool = False

    def gather(self, sources: Sources) -> Stepped:
        request, plain = amount_of(sources.request), Stepped(probes.latest(sources, Rates).groups)
        factors = [1.0, *stated_factors(sources)]
        for factor in (*factors, *batch_factors(sources)):
            if self.judge(request, plain._replace(factor=factor)).agrees:
                return plain._replace(factor=factor)
        observed = self.judge(request, plain).observed
        if self.may_be_scaled or batch_scaling(sources):
            raise Unobserved(f"{observed}, which may be the configured value, scaled")
        for rate in (request * factor for factor in factors):
            if any(_may_be_built_on(sources, rate, *span) for span in plain.spans):
                raise why_not_reached(sources, max(high for _, _, high in plain.spans))
        return unless_library_default(self, sources, plain)

    def judge(self, request: Any, evidence: Stepped) -> Outcome:
        spans, factor = evidence
        agrees = any(is_reached(float(request) * factor, low, high) for _, low, high in spans)
        highest = listed(dict.fromkeys(f"{high:.6g}" for _, _, high in spans))
        scaled = "" if factor == 1 else f", scaled by {factor:.4g} as was asked"
        return Outcome(agrees, f"steps at a learning rate of up to {highest}{scaled}")

    def is_final(self, sources: Sources) -> bool:
        """Call only a learning rate that is too high final: a lower one may be that of a warmup."""
        lowest = min(high for _, _, high in probes.latest(sources, Rates).groups)
        exceeded = lowest > (finite(sources.request) or lowest) and not is_scaled(sources)
        return exceeded and finality.if_no_later_phase(self, sources)


def _may_be_built_on(sources: Sources, rate: float, bases: list[float], low: float, high: float) -> bool:
    """Whether a schedule may have this learning rate as its base, although no step ran at it."""
    if any(_near(base, rate) for base in bases):
        return low < high or high < rate
    if high > rate or (has_scheduler(sources) and 1 not in bases):
        return False
    # The script computes each learning rate itself, so what the optimizer was built with says nothing.
    if low == high:
        return not any(_near(base, high) for base in bases) and is_typed(sources, "warmup_epochs")
    partial = sources.subject.files is None or first_step(sources) > 0 or rate_trace(sources).is_rising
    return partial or high >= _MISSED_BETWEEN_STEPS * rate
