"""A learning rate that the script multiplies on request."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.optimizer import Rates
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import is_typed
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.learning_rate.fit import same_rate
from asrun_verify.topics.learning_rate.rate_scaling import batch_factors, batch_scaling
from asrun_verify.values.numbers import finite


class Scaling(NamedTuple):
    seen: list[float]
    """Each group's highest learning rate, over the configured one."""
    due: list[float]


class RateScaled(Check[Scaling], frozen=True):
    """The optimizer stepped at the configured learning rate times the examples in a step, or times their
    ratio to 256 or to a configured base batch size.
    """

    id = "rate_scaled"
    rules_out = "A learning rate that stayed as it was configured, although there were several ranks."
    cannot_see = "A rule of the script's own. On one rank, that may leave the learning rate as it is."
    next_step = "Multiply the learning rate before the optimizer is built."

    def gather(self, sources: Sources) -> Scaling:
        if not sources.request or not batch_scaling(sources):
            raise NotApplicable("no scaling is configured")
        rate = finite(sources.setting("learning_rate"))
        if not (rate and is_typed(sources, "learning_rate")):
            raise Unobserved("no learning rate was typed, so the one before the scaling is not known")
        spans = probes.latest(sources, Rates).groups
        evidence = Scaling([high / rate for _, _, high in spans], batch_factors(sources))
        unscaled = same_rate(max(evidence.seen), 1)
        if unscaled and 1 in evidence.due:
            raise NeverReached("with this batch size, the scaling leaves the learning rate as it is")
        outcome = self.judge(sources.request, evidence)
        if not outcome.agrees and not (unscaled and evidence.due and sources.subject.record.world_size > 1):
            raise Unobserved(f"{outcome.observed}, which may follow a rule of the script's own")
        return evidence

    def judge(self, request: Any, evidence: Scaling) -> Outcome:
        found = [seen for seen in evidence.seen if any(same_rate(seen, due) for due in evidence.due)]
        return Outcome(bool(found), f"{max(found or evidence.seen):.4g} times the configured learning rate")

    def failures(self, request: Any, evidence: Scaling) -> Iterable[Failure]:
        yield Failure("a learning rate that was not scaled", request, evidence._replace(seen=[1.0]))
