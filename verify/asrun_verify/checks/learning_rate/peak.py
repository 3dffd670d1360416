"""The highest and the lowest learning rate."""

import math
from collections.abc import Iterable
from typing import Any

from asrun_schema.probe_evidence.optimizer import Rates
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.learning_rate.fit import OTHER_GROUPS, CurveCheck, CurveFit, same_rate
from asrun_verify.checks.optimizer.options import BUILT_BY_HAND, FLOAT32, in_groups
from asrun_verify.checks.requests import amount_of, unless_library_default, unless_stepped_at
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.facts import probes
from asrun_verify.facts.context import Sources
from asrun_verify.facts.learning_rates import step_curve
from asrun_verify.facts.optimizer import SavedOptimizer, optimizer_of
from asrun_verify.values.compare import same
from asrun_verify.values.numbers import finite
from asrun_verify.values.plain_data import dig
from asrun_verify.values.schedules import Curve
from asrun_verify.values.wording import listed, shown

_NEAR_THE_FLOOR = 1.5
Spans = list[tuple[list[float], float, float]]


class OptimizerRate(Check[list[float]], frozen=True):
    """A group of the saved optimizer began at the configured learning rate. Others may differ, as
    in LoRA+.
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
        return unless_stepped_at(self, sources, rates)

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
        return unless_stepped_at(self, sources, reading)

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

    def curve(self, sources: Sources) -> Curve:
        if not probes.plan(sources).can(Ability.OWNS_SCHEDULE):
            raise NotApplicable("outside Trainer, the check step_rate covers this")
        return step_curve(sources)


class RateFloor(Check[float], frozen=True):
    """After its peak, the learning rate came down to the configured minimum and not below it."""

    id = "rate_floor"
    rules_out = "A minimum learning rate that never reached the scheduler, which then decayed to 0."
    cannot_see = "A run that ends well above its minimum."
    next_step = "Pass it to the scheduler, as `eta_min` or in `lr_scheduler_kwargs`."

    def gather(self, sources: Sources) -> float:
        if (floor := amount_of(sources.request)) <= 0:
            raise NotApplicable("no minimum learning rate is configured")
        rates = [rate for rate in sources.steps()[0].figures.get("lr.0", ()) if not math.isnan(rate)]
        least = min(rates[rates.index(max(rates)) :]) if rates else math.inf
        if least >= _NEAR_THE_FLOOR * floor:
            raise Unobserved("the learning rate did not come down that far")
        return least

    def judge(self, request: Any, evidence: float) -> Outcome:
        agrees = 0.999 * float(request) <= evidence < _NEAR_THE_FLOOR * float(request)
        return Outcome(agrees, f"a learning rate that came down to {evidence:.4g}")

    def failures(self, request: Any, evidence: float) -> Iterable[Failure]:
        yield Failure("the same decay with no minimum", request, evidence - float(request))


def _near(left: float, right: float) -> bool:
    return math.isclose(left, right, rel_tol=1e-5)


class StepRate(Check[Spans], frozen=True):
    """A group of parameters really stepped at the configured learning rate, or at a schedule built on it.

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

    def gather(self, sources: Sources) -> Spans:
        request, spans = amount_of(sources.request), probes.latest(sources, Rates).groups
        if not self.judge(request, spans).agrees:
            if self.may_be_scaled:
                raise Unobserved(
                    f"{self.judge(request, spans).observed}, which may be the configured value, scaled"
                )
            if any(
                _near(base, request) and (low < high or high < request)
                for bases, low, high in spans
                for base in bases
            ):
                raise Unobserved(
                    "a scheduler was built with this value, and the learning rate peaked at "
                    f"{shown(max(s[2] for s in spans))}"
                )
            if all(low < high <= request for _, low, high in spans) and sources.subject.files is None:
                raise Unobserved("the learning rate may still be warming up")
        return unless_library_default(self, sources, spans)

    def judge(self, request: Any, evidence: Spans) -> Outcome:
        asked = float(request)
        agrees = any(
            _near(high, asked)
            or (
                low < high
                and (0.98 if not any(_near(base, asked) for base in bases) else 0.6) * asked <= high <= asked
            )
            for bases, low, high in evidence
        )
        return Outcome(
            agrees,
            f"steps at a learning rate of up to {listed(dict.fromkeys(f'{s[2]:.6g}' for s in evidence))}",
        )
