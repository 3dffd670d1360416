"""Gradient accumulation, and the weight that it gives the loss."""

import math
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.compute import LossScale
from asrun_schema.probe_evidence.data import Loader
from asrun_schema.probe_evidence.optimizer import Gradient, Optimizer
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.length.progress import backward_passes_a_step, micro_batches_a_step, passes_a_batch
from asrun_verify.values.numbers import number
from asrun_verify.values.wording import counted


class Accumulated(NamedTuple):
    number: int
    of: str = "backward pass"
    cut_short: bool = False


class Accumulation(Check[Accumulated], frozen=True):
    """Each optimizer step followed the configured number of micro-batches, but for the end of an epoch.

    They are counted as backward passes, or as batches where a batch has several of those.
    """

    id = "accumulation"
    rules_out = (
        "An optimizer that steps after every micro-batch or after another number of them, as when an epoch "
        "is shorter than a step."
    )
    cannot_see = "A loop of the script's own that splits its batches, or joins them in one backward pass."
    next_step = "Check the condition under which the loop calls the optimizer, and the batches in an epoch."

    def gather(self, sources: Sources) -> Accumulated:
        request, passes = amount_of(sources.request), backward_passes_a_step(sources)
        batches, runs_loop = (
            micro_batches_a_step(sources),
            probes.plan(sources).can(Ability.REPORTS_EARLY_STOP),
        )
        seen = Accumulated(passes) if batches == passes else Accumulated(batches, "batch")
        if batches == request:
            return seen
        if passes == request and not runs_loop:
            return Accumulated(passes)  # The loop splits each batch.
        if not runs_loop and batches * sources.subject.record.world_size == request:
            raise Unobserved(f"steps had {counted(*seen[:2])} on each rank, and it may count those of all")
        if probes.ending(sources).optimizers > 1 or _may_be_miscounted(sources, request, seen):
            raise Unobserved(
                f"steps had {counted(passes, 'backward pass')}, but the loop may not call backward once for "
                "each micro-batch"
            )
        loaders = probes.maybe(sources, Loader)
        is_one_an_epoch = bool(loaders) and len(sources.steps()[0]) <= loaders[-1].passes
        return seen._replace(cut_short=batches < request and is_one_an_epoch)

    def judge(self, request: Any, evidence: Accumulated) -> Outcome:
        cause = ", which is all that an epoch has" * evidence.cut_short
        return Outcome(float(request) == evidence.number, f"{counted(*evidence[:2])} per step{cause}")


def _may_be_miscounted(sources: Sources, request: float, seen: Accumulated) -> bool:
    passes, loader = backward_passes_a_step(sources), next(reversed(probes.maybe(sources, Loader)), None)
    if probes.plan(sources).can(Ability.REPORTS_EARLY_STOP):
        # Batches are counted over the whole run, and a short one may have fewer backward passes.
        return passes_a_batch(sources) % 1 > 0 and abs(seen.number - request) < 0.25 * request
    if passes < request:
        drawn = sum(loader.sizes.values()) if loader else 0
        return drawn >= max(1.5 * passes, 0.9 * request) * len(sources.steps()[0]) and passes == 1
    if loader and loader.fed_sizes:
        return seen.number < passes
    # With no batches to count, only passes that each start from a whole loss are surely micro-batches.
    return not any(len(step.totals) == passes for step in probes.maybe(sources, LossScale))


class LossWeights(NamedTuple):
    totals: list[float]
    passes: int
    clearing: str | None
    """What is wrong with when the gradients are cleared."""


class LossWeight(Check[LossWeights], frozen=True):
    """Over a step's micro-batches the weights of the loss's items add up to 1, and old gradients are cleared.

    The weights are read from the gradient that enters the criterion, in the first steps.
    """

    id = "loss_weight"
    guard = True
    rules_out = (
        "An accumulated loss that is not divided, or is divided twice, and a `zero_grad` out of place."
    )
    cannot_see = "A loss that is not one cross-entropy, MSE or BCE, rescaled, or is compiled or loss-scaled."
    next_step = "Divide the loss once: by the accumulation, or by the step's tokens, and clear once a step."
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> LossWeights:
        steps = next(iter(probes.by_rank(sources, LossScale).values()))
        accumulates = (
            number(sources.request) or 1
        ) > 1  # Otherwise several backward passes are several losses, each at full weight.
        passes = max(len(step.totals) for step in steps) if accumulates else 0
        if passes and passes != number(sources.request) and passes_a_batch(sources) > 1:
            passes = 0
        totals = [sum(step.totals) for step in steps if len(step.totals) == passes]
        held = [step.had_gradients for step in steps if step.had_gradients]
        if not held or len(probes.maybe(sources, Optimizer)) > sources.subject.record.world_size:
            return LossWeights(totals, passes, None)
        if all(step[0] for step in held):
            return LossWeights(
                totals, passes, "each step began with the gradients of the last one still in place"
            )
        moved = any(gradient.norm for gradient in probes.maybe(sources, Gradient))
        dropped = accumulates and moved and any(len(step) > 1 for step in held) and not any(map(any, held))
        return LossWeights(totals, passes, "each micro-batch began with no gradients" if dropped else None)

    def judge(self, request: Any, evidence: LossWeights) -> Outcome:
        totals, passes, clearing = evidence
        if clearing:
            return Outcome(False, clearing)
        for factor, fault in ((passes, "is not divided"), (1 / max(1, passes), "is divided twice")):
            if passes > 1 and all(math.isclose(total, factor, rel_tol=0.2) for total in totals):
                return Outcome(
                    False, f"a loss of weight {totals[0]:.3g} over {passes} micro-batches: it {fault}"
                )
        return Outcome(
            True, f"a total loss weight of {totals[0]:.3g} per step" if passes else "gradients cleared"
        )


class TokenWeight(Check[list[list[float]]], frozen=True):
    """In each sampled step, a token weighs the same on every rank if tokens are averaged across devices."""

    id = "token_weight"
    rules_out = "Ranks with few tokens weighing as much as ranks with many."
    cannot_see = "One rank, ranks with equally many tokens, and a loss that is not a plain cross-entropy."
    next_step = "Use `num_items_in_batch` in a loss of your own."

    def gather(self, sources: Sources) -> list[list[float]]:
        if sources.subject.record.world_size == 1 or sources.field.origin == "default":
            raise NotApplicable("there is one rank, or nothing is configured")
        ranks = [
            [s.per_item[0] for s in steps if s.per_item]
            for steps in probes.by_rank(sources, LossScale).values()
        ]
        by_step = [list(step) for step in zip(*ranks, strict=False)]
        if not by_step or (not sources.request and not self.judge(False, by_step).agrees):
            raise Unobserved("the ranks' weights could not be told apart")
        return by_step

    def judge(self, request: Any, evidence: list[list[float]]) -> Outcome:
        even = all(math.isclose(min(step), max(step), rel_tol=1e-3) for step in evidence)
        return Outcome(
            even == bool(request),
            "the same weight per token on every rank" if even else "weights that differ by rank",
        )
