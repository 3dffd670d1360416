"""Checks a learning rate that the script is configured to multiply by the batch size or the ranks."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.requests import is_typed
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.learning_rate import reading
from asrun_verify.topics.learning_rate.rate_scaling import batch_factors, batch_scaling
from asrun_verify.topics.learning_rate.series import same_rate
from asrun_verify.values.numbers import finite


class ScaledPeaks(NamedTuple):
    """Each group's highest learning rate as a multiple of the configured one, and the usual factors."""

    multiples: list[float]
    factors: list[float]

    @property
    def is_unscaled(self) -> bool:
        return same_rate(max(self.multiples), 1)

    @property
    def following_a_rule(self) -> list[float]:
        return [seen for seen in self.multiples if any(same_rate(seen, factor) for factor in self.factors)]


def _scaling_changes_nothing(judged: Judged[ScaledPeaks]) -> None:
    if judged.evidence.is_unscaled and 1 in judged.evidence.factors:
        raise NeverReached("with this batch size, the scaling leaves the learning rate as it is")


def _script_has_its_own_rule(judged: Judged[ScaledPeaks]) -> None:
    """Excuse every learning rate but one that stayed as it was configured, on several ranks."""
    peaks = judged.evidence
    if not (peaks.is_unscaled and peaks.factors and judged.sources.context.record.world_size > 1):
        raise Unobserved(f"{judged.outcome.observed}, which may follow a rule of the script's own")


class RateScaled(Check[ScaledPeaks], frozen=True):
    """The optimizer stepped at the configured learning rate times the examples in a step, or times their
    ratio to 256 or to a configured base batch size.
    """

    id = "rate_scaled"
    rules_out = "A learning rate that stayed as it was configured, although there were several ranks."
    cannot_see = "A rule of the script's own. On one rank, that may leave the learning rate as it is."
    next_step = "Multiply the learning rate before the optimizer is built."
    excuses = (_scaling_changes_nothing, _script_has_its_own_rule)
    doubts = (_scaling_changes_nothing,)

    def gather(self, sources: Sources) -> ScaledPeaks:
        if not sources.request or not batch_scaling(sources):
            raise NotApplicable("no scaling is configured")
        rate = finite(sources.setting("learning_rate"))
        if not (rate and is_typed(sources, "learning_rate")):
            raise Unobserved("no learning rate was typed, so the one before the scaling is not known")
        groups = reading.series_with_groups(sources).groups
        return ScaledPeaks([group.highest / rate for group in groups], batch_factors(sources))

    def judge(self, request: Any, evidence: ScaledPeaks) -> Outcome:
        found = evidence.following_a_rule
        return Outcome(
            bool(found), f"{max(found or evidence.multiples):.4g} times the configured learning rate"
        )

    def failures(self, request: Any, evidence: ScaledPeaks) -> Iterable[Failure]:
        factor = max(evidence.following_a_rule)
        unscaled = evidence._replace(multiples=[seen / factor for seen in evidence.multiples])
        yield Failure("a learning rate that was not scaled", request, unscaled)
