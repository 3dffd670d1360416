"""Gradient clipping."""

import math
from typing import Any

from asrun_schema.probe_evidence.optimizer import Gradient
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.checks.requests import amount_of, unless_continued
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of, first_step
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.optimizer.saved import (
    MOST_MOMENT_BYTES,
    SavedOptimizer,
    optimizer_of,
    second_moments,
    sum_of,
)
from asrun_verify.values.numbers import finite
from asrun_verify.values.plain_data import dig
from asrun_verify.values.wording import counted, shown


class SecondMoments(Check[tuple[float, float]], frozen=True):
    """Adam's second moments are no larger than gradients clipped at the configured norm could make them.

    At most 64 MiB of them are read: a part that is over the bound puts the whole over it.
    """

    id = "second_moments"
    guard = True
    rules_out = "Clipping that never ran, where gradients were larger than the limit."
    cannot_see = (
        "Missing clipping under small gradients, state that is not float32, and Adam with coupled weight "
        "decay, which it adds to the clipped gradients."
    )
    next_step = "Clip after the backward pass and before the optimizer's step."

    def gather(self, sources: Sources) -> tuple[float, float]:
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
        return sum_of(moments, sources, optimizer.path, MOST_MOMENT_BYTES), 1 - min(betas) ** optimizer.step

    def judge(self, request: Any, evidence: tuple[float, float]) -> Outcome:
        norm = (evidence[0] / evidence[1]) ** 0.5
        return Outcome(not norm > float(request) * 1.02, f"gradients whose mean norm was at least {norm:.4g}")


def _adds_decay(sources: Sources, optimizer: SavedOptimizer) -> bool:
    """Before torch 2.6 the groups of Adam and AdamW look alike, but Trainer's is AdamW."""
    trainers = directory_of(sources).arguments is not None
    return any(
        g.get("weight_decay") and not g.get("decoupled_weight_decay", trainers) for g in optimizer.groups
    )


class Clipping(Check[tuple[list[float], float]], frozen=True):
    """The gradients that sampled steps applied were within the limit, and some were right at it.

    The limit may be on their norm, on each parameter's norm, or on each element. One that no sampled step
    reached is unobserved. With `may_be_other`, so is any disagreement: `clip` is also PPO's ratio.
    """

    id = "clipping"
    rules_out = "Clipping that never ran, ran after the step or on scaled gradients, or used another limit."
    cannot_see = "Steps that were not sampled, and DeepSpeed's tensor, pipeline and expert parallelism."
    next_step = "Clip after the backward pass and any unscaling, and before the optimizer's step."

    may_be_other: bool = False

    def gather(self, sources: Sources) -> tuple[list[float], float]:
        limit = amount_of(sources.request)
        if limit <= 0:
            raise NotApplicable("no clipping is configured")
        if (mode := sources.setting("gradient_clip_algorithm", "norm")) not in ("norm", "value"):
            raise Unobserved(f"the limit of {shown(mode)} clipping is not one on a norm or an element")
        gradients = [one for one in probes.every(sources, Gradient) if math.isfinite(one.norm) and one.norm]
        if not gradients:
            raise Unobserved("no sampled step had a finite gradient that was not zero")
        slack = 0.02 if any(one.low_precision for one in gradients) else 0.002
        sizes = [one.largest for one in gradients] if mode == "value" else _clipped_sizes(gradients, limit)
        if self.may_be_other and not (outcome := self.judge(limit, (sizes, slack))).agrees:
            raise Unobserved(f"{outcome.observed}, and the setting may mean another thing")
        if max(sizes) < limit * (1 - slack) and not _share_a_round_norm(sizes, slack):
            unless_continued(sources)
            raise NeverReached(f"no sampled gradient reached the limit; the largest was {max(sizes):.4g}")
        if max(sizes) > limit * (1 + slack) and _one_keeps_within(gradients, sizes, limit * (1 + slack)):
            raise Unobserved("the gradients of one optimizer kept within the limit, and it may be for those")
        return sizes, slack

    def judge(self, request: Any, evidence: tuple[list[float], float]) -> Outcome:
        sizes, slack = evidence
        agrees = math.isclose(max(sizes), float(request), rel_tol=slack)
        return Outcome(
            agrees,
            f"the optimizer applied gradients of size up to {max(sizes):.4g}, in "
            f"{counted(len(sizes), 'sampled step')}",
        )

    def is_final(self, sources: Sources) -> bool:
        """Call a gradient above the limit final."""
        largest = max(gradient.norm for gradient in probes.every(sources, Gradient))
        return largest > (finite(sources.request) or largest) and finality.if_no_later_phase(self, sources)


def _clipped_sizes(gradients: list[Gradient], limit: float) -> list[float]:
    """The norms, unless the elements or single parameters' norms stop right at the limit."""
    for sizes in ([one.largest for one in gradients], [one.largest_norm or 0 for one in gradients]):
        if math.isclose(max(sizes), limit, rel_tol=1e-4):
            return sizes
    return [one.norm for one in gradients]


def _one_keeps_within(gradients: list[Gradient], sizes: list[float], limit: float) -> bool:
    over = {one.optimizer for one, size in zip(gradients, sizes, strict=True) if size > limit}
    return any(one.optimizer not in over for one in gradients)


def _share_a_round_norm(sizes: list[float], slack: float) -> bool:
    """Steps at one and the same round norm were clipped to it."""
    top = max(sizes)
    is_round = math.isclose(top, float(f"{top:.2g}"), rel_tol=slack / 20)
    return is_round and sum(math.isclose(size, top, rel_tol=slack / 20) for size in sizes) >= 3


class ClippingKind(Check[str], frozen=True):
    """Sampled gradients were cut off at the limit in their largest element, or in their norm, as was
    asked."""

    id = "clipping_kind"
    rules_out = "Clipping by norm where clipping by value was configured, or the reverse."
    cannot_see = "A limit that no sampled step reached."
    next_step = "Check which clipping function the loop calls."

    def gather(self, sources: Sources) -> str:
        if sources.request not in ("norm", "value"):
            raise Unobserved("asrun knows only clipping by norm and by value")
        limit, gradients = amount_of(sources.setting("max_grad_norm")), probes.every(sources, Gradient)
        for kind, sizes in (("value", [g.largest for g in gradients]), ("norm", [g.norm for g in gradients])):
            if math.isclose(max(sizes), limit, rel_tol=0.002):
                return kind
        if max(gradient.norm for gradient in gradients) < limit:
            raise NeverReached("no sampled gradient reached the limit")
        raise Unobserved("no sampled gradient was at the limit")

    def judge(self, request: Any, evidence: str) -> Outcome:
        return Outcome(request == evidence, f"clipping by {evidence}")
