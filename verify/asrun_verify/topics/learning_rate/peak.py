"""Checks the configured learning rate against the recorded steps, the log and the saved optimizer."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.excuses import default_is_not_applied, default_was_replaced
from asrun_verify.checks.requests import amount_of, is_typed, unless_continued
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of, first_step
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.learning_rate import reading
from asrun_verify.topics.learning_rate.first_group import why_lower
from asrun_verify.topics.learning_rate.fit import BETWEEN_LOGGED_STEPS, ScheduleFit, fitted
from asrun_verify.topics.learning_rate.rate_scaling import (
    batch_factors,
    batch_scaling,
    is_scaled,
    stated_factors,
)
from asrun_verify.topics.learning_rate.series import NEARLY, GroupRange, RateSeries, same_rate
from asrun_verify.topics.optimizer.described import BUILT_BY_HAND, FLOAT32, in_groups
from asrun_verify.topics.optimizer.saved import SavedOptimizer, optimizer_of
from asrun_verify.values.compare import another, same
from asrun_verify.values.numbers import finite
from asrun_verify.values.plain_data import dig
from asrun_verify.values.schedules import WITHOUT_WARMUP
from asrun_verify.values.wording import listed, shown

_MISSED_BETWEEN_STEPS = 0.8
"""Where a short warmup crosses a decay, the steps may come only to this share of the peak."""


class SteppedRates(NamedTuple):
    """The recorded series, and what other settings may ask the script to multiply the learning rate by."""

    series: RateSeries
    factors: tuple[float, ...] = (1.0,)

    def factor_for(self, rate: float) -> float | None:
        """Find the first factor with which some group reaches this learning rate."""
        return next((f for f in self.factors if any(g.reaches(rate * f) for g in self.series.groups)), None)


def _scaled_by_own_rule(judged: Judged[SteppedRates]) -> None:
    assert isinstance(judged.check, StepRate)
    if judged.check.may_be_scaled or batch_scaling(judged.sources):
        raise Unobserved(f"{judged.outcome.observed}, which may be the configured value, scaled")


def _schedule_stayed_below(judged: Judged[SteppedRates]) -> None:
    sources, series = judged.sources, judged.evidence.series
    rates = [float(sources.request) * factor for factor in judged.evidence.factors]
    if any(_may_be_built_on(sources, rate, group) for rate in rates for group in series.groups):
        raise _why_not_reached(sources)


def _may_be_built_on(sources: Sources, rate: float, group: GroupRange) -> bool:
    """Tell whether a group's schedule may have this learning rate as its base, although no step ran at it."""
    bases, lowest, highest = group
    if any(math.isclose(base, rate, rel_tol=1e-5) for base in bases):
        return lowest < highest or highest < rate
    if highest > rate or (reading.has_scheduler(sources) and 1 not in bases):
        return False
    # The script computes each learning rate itself, so what the optimizer was built with says nothing.
    if lowest == highest:
        is_as_built = any(math.isclose(base, highest, rel_tol=1e-5) for base in bases)
        return not is_as_built and is_typed(sources, "warmup_epochs")
    is_a_part = sources.context.files is None or first_step(sources) > 0
    return is_a_part or reading.recorded_series(sources).is_rising or highest >= _MISSED_BETWEEN_STEPS * rate


def _why_not_reached(sources: Sources) -> Unobserved:
    """Explain why none of the recorded steps came to the peak."""
    unless_continued(sources)
    series = reading.recorded_series(sources)
    highest = max((group.highest for group in series.groups), default=0.0)
    seen = f"no step ran at a learning rate above {highest:.6g}"
    if series.is_rising or (len(series.levels) == 1 and sources.setting("warmup_epochs")):
        return NeverReached(f"the run ended inside its warmup, and {seen}")
    if first_step(sources) and not series.warmup_steps:
        return NeverReached(f"the launch resumed after the peak, and {seen}")
    return Unobserved(f"the schedule may be built on this value, but {seen}")


class StepRate(Check[SteppedRates], frozen=True):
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
    excuses = (_scaled_by_own_rule, _schedule_stayed_below, default_is_not_applied)

    may_be_scaled: bool = False

    def gather(self, sources: Sources) -> SteppedRates:
        amount_of(sources.request)
        series = reading.series_with_groups(sources)
        return SteppedRates(series, (1.0, *stated_factors(sources), *batch_factors(sources)))

    def judge(self, request: Any, evidence: SteppedRates) -> Outcome:
        factor = evidence.factor_for(float(request))
        highest = listed(dict.fromkeys(f"{group.highest:.6g}" for group in evidence.series.groups))
        scaled = "" if factor in (None, 1) else f", scaled by {factor:.4g} as was asked"
        return Outcome(factor is not None, f"steps at a learning rate of up to {highest}{scaled}")

    def failures(self, request: Any, evidence: SteppedRates) -> Iterable[Failure]:
        """Double the configured value until no scaling turns it into the learning rate that ran."""
        ran, other = float(request) * (evidence.factor_for(float(request)) or 1), another(request)
        while ran and any(math.isclose(other * factor, ran, rel_tol=0.05) for factor in evidence.factors):
            other = another(other)
        yield Failure(f"a configured value of {shown(other)}", other, evidence)

    def is_final(self, sources: Sources) -> bool:
        """Call only a learning rate that is too high final: a lower one may be that of a warmup.

        In a plain loop, one that is still rising may be that of a search for the learning rate.
        """
        if not finality.if_built_once(self, sources) and reading.recorded_series(sources).is_rising:
            return False
        lowest = min(group.highest for group in reading.series_with_groups(sources).groups)
        exceeded = lowest > (finite(sources.request) or lowest) and not is_scaled(sources)
        return exceeded and finality.if_no_later_phase(self, sources)


def _follows_no_schedule(judged: Judged[ScheduleFit]) -> None:
    if judged.evidence.ran is None:
        highest = shown(judged.evidence.series.highest)
        raise Unobserved(f"the learning rates follow no known schedule; the highest is {highest}")


def _scaling_was_configured(judged: Judged[Any]) -> None:
    if is_scaled(judged.sources):
        raise Unobserved(f"{judged.outcome.observed}, which may be the configured value, scaled as was asked")


def _a_group_stepped_at_it(judged: Judged[Any]) -> None:
    """Defer to the probes: a log has only the first group's learning rate, and a checkpoint only the last."""
    sources = judged.sources
    if any(same(sources.request, group.highest, 1e-5) for group in reading.reported_ranges(sources)):
        raise Unobserved(
            f"the files show {judged.outcome.observed}, and a parameter group was seen to step with the "
            "configured value"
        )


def _first_group_runs_lower(judged: Judged[ScheduleFit]) -> None:
    """Abstain if only the first group's learning rate is known, and it follows from the configured one."""
    sources, fit = judged.sources, judged.evidence
    if fit.ran is None or fit.series.scheduler.bases or reading.reported_ranges(sources):
        return
    if reason := why_lower(sources, fit.ran.peak, float(sources.request)):
        raise Unobserved(
            f"the log has only the first parameter group, whose peak of {fit.ran.peak:.6g} is {reason}"
        )


def _peak_was_missed(judged: Judged[Any]) -> None:
    """Abstain if no step came to the peak. A fit or a checkpoint shows only what a schedule is built on."""
    sources, peak = judged.sources, float(judged.sources.request)
    if reading.reported_ranges(sources):
        series = reading.series_with_groups(sources)
        went_past = first_step(sources) and not reading.recorded_series(sources).is_rising
        if not (went_past or any(group.reaches(peak) for group in series.groups)):
            raise _why_not_reached(sources)
    elif sources.context.files and (log := directory_of(sources).log):
        last, warmup = log.fact.step, _unfinished_warmup(sources, peak)
        if last <= NEARLY * warmup:
            raise NeverReached(f"the log ends at step {last:,}, inside a warmup of {warmup:,.0f} steps")


def _unfinished_warmup(sources: Sources, peak: float) -> float:
    """Return the steps of the warmup, or 0 if the log shows that the learning rate came to its peak."""
    try:
        fit = fitted(sources, reading.logged_series(sources.aside()))
    except Unobserved:
        has_warmup = sources.setting("lr_scheduler_type") not in WITHOUT_WARMUP
        return (finite(sources.setting("warmup_steps")) or 0) if has_warmup else 0
    if fit.series.highest >= NEARLY * peak:
        return 0
    if fit.ran is None:
        raise Unobserved(f"the highest logged learning rate is {fit.series.highest:.6g}")
    return fit.ran.warmup


class RateCurve(Check[ScheduleFit], frozen=True):
    """The logged learning rates are the configured learning rate times a schedule. Where they follow no known
    schedule, the highest of them must be the configured value.

    A log has only the first parameter group. Where nothing shows the others, a lower peak is unobserved if it
    is the configured one after a layer-wise decay, or what a key such as `backbone_lr` asks for.
    """

    id = "rate_curve"
    rules_out = (
        "An optimizer that was built with another learning rate, or a resume that restored the old one."
    )
    cannot_see = BETWEEN_LOGGED_STEPS
    next_step = (
        "Look for an optimizer built by hand, or a resume: a checkpoint's learning rate overrides a new one."
    )
    excuses = (
        _follows_no_schedule,
        _scaling_was_configured,
        _a_group_stepped_at_it,
        default_was_replaced,
        _first_group_runs_lower,
    )
    doubts = (_peak_was_missed,)

    def series(self, sources: Sources) -> RateSeries:
        return reading.logged_series(sources)

    def gather(self, sources: Sources) -> ScheduleFit:
        amount_of(sources.request)
        return fitted(sources, self.series(sources))

    def judge(self, request: Any, evidence: ScheduleFit) -> Outcome:
        if evidence.ran is None:
            highest = evidence.series.highest
            agrees = same_rate(highest, float(request))
            return evidence.outcome(agrees, f"a highest learning rate of {highest:.6g}")
        agrees = evidence.fits_with(peak=float(request))
        return evidence.outcome(agrees, f"a schedule whose peak is {evidence.ran.peak:.6g}")

    def failures(self, request: Any, evidence: ScheduleFit) -> Iterable[Failure]:
        yield Failure("twice the learning rate", float(request) * 2, evidence)
        yield Failure("half the learning rate", float(request) * 0.5, evidence)
        yield Failure("a learning rate 1% higher", float(request) * 1.01, evidence)

    def advice(self, evidence: ScheduleFit) -> str | None:
        """Mention the other groups if the log is too low, and no saved scheduler lists them."""
        if (
            evidence.series.scheduler.bases
            or not evidence.ran
            or evidence.ran.peak > evidence.configured.peak
        ):
            return None
        return (
            f"{self.next_step} If only the first parameter group is meant to run lower, keep a checkpoint's "
            "scheduler.pt or record the run: a log does not show the other groups."
        )


class StepRateCurve(RateCurve, frozen=True):
    """The learning rates that the optimizer's steps used are the configured learning rate times a schedule of
    transformers.
    """

    id = "step_rate_curve"
    cannot_see = reading.OTHER_GROUPS
    is_final = finality.if_trainer_schedules

    def series(self, sources: Sources) -> RateSeries:
        if not probes.plan(sources).can(Ability.OWNS_SCHEDULE):
            raise NotApplicable("outside Trainer, the check step_rate covers this")
        return reading.sampled_series(sources)


def _base_rates(optimizer: SavedOptimizer) -> list[float]:
    """List the learning rate that each group's schedule is built on, or else the one that it has now."""
    held = (finite(g.get("max_lr", g.get("initial_lr", g.get("lr")))) for g in optimizer.groups)
    return [rate for rate in held if rate is not None]


def _base_was_overwritten(judged: Judged[SavedOptimizer]) -> None:
    optimizer, highest = judged.evidence, max(_base_rates(judged.evidence))
    if any("max_lr" in group for group in optimizer.groups):
        raise Unobserved(f"a cyclic scheduler sets the learning rate, up to {shown(highest)}")
    if any("swa_lr" in group for group in optimizer.groups):
        raise Unobserved("weight averaging has set a learning rate of its own")
    if highest < float(judged.sources.request) and _may_have_been_lowered(optimizer, highest):
        raise Unobserved(f"the optimizer keeps only its last learning rate, {shown(highest)}")


def _may_have_been_lowered(optimizer: SavedOptimizer, rate: float) -> bool:
    if all("initial_lr" in group for group in optimizer.groups) or dig(optimizer.scheduler, "base_lrs"):
        return False
    is_round = float(f"{rate:.3g}") == rate
    return not (optimizer.bundled and not optimizer.scheduler and is_round)


def _base_may_be_unused(judged: Judged[SavedOptimizer]) -> None:
    """Abstain if no group is at the configured learning rate now, and no step is known to have used it."""
    optimizer = judged.evidence
    if any(same(judged.sources.request, group.get("lr"), FLOAT32) for group in optimizer.groups):
        return
    _peak_was_missed(judged)
    if optimizer.bundled and "lr_lambdas" in (dig(optimizer.scheduler, 0) or ()):
        raise Unobserved(
            f"{judged.outcome.observed}, but a function of the script's own turns that into each step's "
            "learning rate"
        )


class OptimizerRate(Check[SavedOptimizer], frozen=True):
    """A group of the saved optimizer began at the configured learning rate. Others may differ, as
    in LoRA+. A peak that the schedule never came to is not confirmed.
    """

    id = "optimizer_rate"
    rules_out = "An optimizer that ran at another learning rate, whatever the log says."
    cannot_see = "Which parameters each group holds."
    next_step = BUILT_BY_HAND
    excuses = (_base_was_overwritten, _scaling_was_configured, _a_group_stepped_at_it, default_was_replaced)
    doubts = (_base_may_be_unused,)

    def gather(self, sources: Sources) -> SavedOptimizer:
        amount_of(sources.request)
        if not _base_rates(optimizer := optimizer_of(sources)):
            raise Unobserved("the optimizer sets its own learning rate")
        return optimizer

    def judge(self, request: Any, evidence: SavedOptimizer) -> Outcome:
        rates = _base_rates(evidence)
        return Outcome(any(same(request, rate, FLOAT32) for rate in rates), in_groups(rates))
