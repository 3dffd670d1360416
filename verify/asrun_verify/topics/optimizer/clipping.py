"""Checks gradient clipping against the sampled gradients, and against Adam's saved second moments."""

import math
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.optimizer import Gradient
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.requests import amount_of, unless_continued
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of, first_step
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.optimizer.saved import (
    SavedOptimizer,
    block_sums,
    optimizer_of,
    second_moments,
)
from asrun_verify.values.numbers import finite
from asrun_verify.values.plain_data import dig
from asrun_verify.values.wording import counted, shown


class MomentSum(NamedTuple):
    """The sum of Adam's second moments, which is a moving average of the squared gradient norm."""

    total: float
    bias_correction: float
    """The share of that average that the steps so far have filled: `1 - beta2 ** steps`."""


class SecondMoments(Check[MomentSum], frozen=True):
    """Adam's second moments are no larger than gradients clipped at the configured norm could make them."""

    id = "second_moments"
    guard = True
    rules_out = "Clipping that never ran, where gradients were larger than the limit."
    cannot_see = (
        "Missing clipping under small gradients, state that is not float32, and Adam with coupled weight "
        "decay, which it adds to the clipped gradients."
    )
    next_step = "Clip after the backward pass and before the optimizer's step."

    def gather(self, sources: Sources) -> MomentSum:
        by_value = sources.setting("gradient_clip_algorithm", "norm") != "norm"
        if amount_of(sources.request) <= 0 or by_value or first_step(sources):
            raise NotApplicable("not every step was clipped by norm")
        optimizer = optimizer_of(sources)
        betas = [finite(dig(group, "betas", 1)) or 0 for group in optimizer.groups]
        moments = second_moments(optimizer)
        several = optimizer.bundled and len(optimizer.all_groups) > 2
        if not (moments and optimizer.step and 0 < min(betas) < 1) or several:
            raise NotApplicable("the optimizer keeps no float32 second moments of the gradients")
        if _adds_decay(sources, optimizer):
            raise NotApplicable("the second moments hold the weight decay too")
        total = sum(block_sums(moments, sources, optimizer.path))
        return MomentSum(total, 1 - min(betas) ** optimizer.step)

    def judge(self, request: Any, evidence: MomentSum) -> Outcome:
        norm = (evidence.total / evidence.bias_correction) ** 0.5
        return Outcome(not norm > float(request) * 1.02, f"gradients whose mean norm was at least {norm:.4g}")


def _adds_decay(sources: Sources, optimizer: SavedOptimizer) -> bool:
    """Tell whether the optimizer adds its weight decay to the gradients.

    Before torch 2.6 the groups of Adam and AdamW look alike, but Trainer's optimizer is AdamW.
    """
    trainers = directory_of(sources).arguments is not None
    return any(
        g.get("weight_decay") and not g.get("decoupled_weight_decay", trainers) for g in optimizer.groups
    )


class AppliedGradients(NamedTuple):
    """The finite gradients, other than zero, that the sampled steps applied."""

    gradients: list[Gradient]
    by_value: bool
    """Whether another setting says that the limit is on each element."""

    @property
    def slack(self) -> float:
        """The share by which rounding may leave a clipped gradient off its limit."""
        return 0.02 if any(one.low_precision for one in self.gradients) else 0.002

    def sizes(self, limit: float) -> list[float]:
        """List the norms, unless the elements or the norms of single parameters stop right at the limit."""
        elements = [one.largest for one in self.gradients]
        if self.by_value:
            return elements
        for sizes in (elements, [one.largest_norm or 0 for one in self.gradients]):
            if math.isclose(max(sizes), limit, rel_tol=1e-4):
                return sizes
        return [one.norm for one in self.gradients]

    def optimizers_over(self, limit: float) -> set[int]:
        """Number the optimizers that applied a gradient above the limit."""
        sized = zip(self.gradients, self.sizes(limit), strict=True)
        return {one.optimizer for one, size in sized if size > limit * (1 + self.slack)}

    def stopped_clipping(self, limit: float) -> bool:
        """Tell whether an optimizer's gradients were right at the limit three times, and only then went over.

        The limit is then known to be that optimizer's.
        """
        sized = list(zip(self.gradients, self.sizes(limit), strict=True))
        for optimizer in self.optimizers_over(limit):
            own = (size for one, size in sized if one.optimizer == optimizer)
            within = takewhile(lambda size: size <= limit * (1 + self.slack), own)
            if sum(math.isclose(size, limit, rel_tol=self.slack / 20) for size in within) >= 3:
                return True
        return False


def _may_mean_another_thing(judged: Judged[AppliedGradients]) -> None:
    assert isinstance(judged.check, Clipping)
    if judged.check.may_be_other:
        raise Unobserved(f"{judged.outcome.observed}, and the setting may mean another thing")


def _limit_was_not_reached(judged: Judged[AppliedGradients]) -> None:
    limit, slack = float(judged.sources.request), judged.evidence.slack
    sizes = judged.evidence.sizes(limit)
    if max(sizes) < limit * (1 - slack) and not _share_a_round_norm(sizes, slack):
        unless_continued(judged.sources)
        raise NeverReached(f"no sampled gradient reached the limit; the largest was {max(sizes):.4g}")


def _share_a_round_norm(sizes: list[float], slack: float) -> bool:
    """Tell whether three steps or more had the same round norm, which shows that they were clipped to it."""
    top = max(sizes)
    is_round = math.isclose(top, float(f"{top:.2g}"), rel_tol=slack / 20)
    return is_round and sum(math.isclose(size, top, rel_tol=slack / 20) for size in sizes) >= 3


def _one_optimizer_kept_within(judged: Judged[AppliedGradients]) -> None:
    applied, limit = judged.evidence, float(judged.sources.request)
    over = applied.optimizers_over(limit)
    if (
        over
        and any(one.optimizer not in over for one in applied.gradients)
        and not applied.stopped_clipping(limit)
    ):
        raise Unobserved("the gradients of one optimizer kept within the limit, and it may be for those")


class Clipping(Check[AppliedGradients], frozen=True):
    """The gradients that sampled steps applied were within the limit, and some were right at it.

    The limit may be on their norm, on each parameter's norm, or on each element. One that no sampled step
    reached is unobserved. With `may_be_other`, so is any disagreement: `clip` is also PPO's ratio.
    """

    id = "clipping"
    rules_out = "Clipping that never ran, ran after the step or on scaled gradients, or used another limit."
    cannot_see = "Steps that were not sampled, and DeepSpeed's tensor, pipeline and expert parallelism."
    next_step = "Clip after the backward pass and any unscaling, and before the optimizer's step."
    excuses = (_may_mean_another_thing, _limit_was_not_reached, _one_optimizer_kept_within)

    may_be_other: bool = False

    def gather(self, sources: Sources) -> AppliedGradients:
        if amount_of(sources.request) <= 0:
            raise NotApplicable("no clipping is configured")
        if (mode := sources.setting("gradient_clip_algorithm", "norm")) not in ("norm", "value"):
            raise Unobserved(f"the limit of {shown(mode)} clipping is not one on a norm or an element")
        gradients = [one for one in probes.every(sources, Gradient) if math.isfinite(one.norm) and one.norm]
        if not gradients:
            raise Unobserved("no sampled step had a finite gradient that was not zero")
        return AppliedGradients(gradients, by_value=mode == "value")

    def judge(self, request: Any, evidence: AppliedGradients) -> Outcome:
        sizes = evidence.sizes(float(request))
        agrees = math.isclose(max(sizes), float(request), rel_tol=evidence.slack)
        return Outcome(
            agrees,
            f"the optimizer applied gradients of size up to {max(sizes):.4g}, in "
            f"{counted(len(sizes), 'sampled step')}",
        )

    def failures(self, request: Any, evidence: AppliedGradients) -> Iterable[Failure]:
        doubled = [
            replace(one, norm=2 * one.norm, largest=2 * one.largest, largest_norm=2 * (one.largest_norm or 0))
            for one in evidence.gradients
        ]
        yield Failure(
            "gradients that were clipped at twice the limit", request, evidence._replace(gradients=doubled)
        )

    def is_final(self, sources: Sources) -> bool:
        """Call a gradient above the limit final, unless the limit may be for a later optimizer."""
        largest = max(gradient.norm for gradient in probes.every(sources, Gradient))
        if largest <= (limit := finite(sources.request) or largest):
            return False
        return self.gather(sources).stopped_clipping(limit) or finality.if_no_later_phase(self, sources)


class LargestGradient(NamedTuple):
    """The largest element and the largest norm of the sampled gradients, and the configured limit."""

    element: float
    norm: float
    limit: float

    @property
    def kinds(self) -> list[str]:
        """The kinds of clipping that would leave these sizes."""
        sizes = {"value": self.element, "norm": self.norm}
        return [kind for kind, size in sizes.items() if math.isclose(size, self.limit, rel_tol=0.002)]


def _none_was_at_the_limit(judged: Judged[LargestGradient]) -> None:
    largest = judged.evidence
    if largest.kinds:
        return
    if largest.norm < largest.limit:
        raise NeverReached("no sampled gradient reached the limit")
    raise Unobserved("no sampled gradient was at the limit")


def _both_kinds_fit(judged: Judged[LargestGradient]) -> None:
    if len(judged.evidence.kinds) > 1:
        raise NeverReached("one element made up the clipped gradients, so both kinds of clipping act alike")


class ClippingKind(Check[LargestGradient], frozen=True):
    """Sampled gradients were cut off at the limit in their largest element, or in their norm, as was
    configured."""

    id = "clipping_kind"
    rules_out = "Clipping by norm where clipping by value was configured, or the reverse."
    cannot_see = "A limit that no sampled step reached."
    next_step = "Check which clipping function the loop calls."
    excuses = (_none_was_at_the_limit,)
    doubts = (_both_kinds_fit,)

    def gather(self, sources: Sources) -> LargestGradient:
        if sources.request not in ("norm", "value"):
            raise Unobserved("asrun knows only clipping by norm and by value")
        limit, gradients = amount_of(sources.setting("max_grad_norm")), probes.every(sources, Gradient)
        return LargestGradient(max(g.largest for g in gradients), max(g.norm for g in gradients), limit)

    def judge(self, request: Any, evidence: LargestGradient) -> Outcome:
        return Outcome(request in evidence.kinds, f"clipping by {' or '.join(evidence.kinds) or 'neither'}")

    def failures(self, request: Any, evidence: LargestGradient) -> Iterable[Failure]:
        other = "norm" if request == "value" else "value"
        yield Failure(f"a configured value of {other}", other, evidence)
