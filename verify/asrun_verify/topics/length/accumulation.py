"""Checks gradient accumulation, and the weight that it gives the loss."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.compute import LossScale
from asrun_schema.probe_evidence.data import Loader, ModelInput
from asrun_schema.probe_evidence.optimizer import Gradient, Optimizer
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.length.progress import (
    backward_passes_a_step,
    micro_batches_a_step,
    passes_a_batch,
)
from asrun_verify.values.numbers import number
from asrun_verify.values.wording import counted

_NOT_TOLD_APART = "the ranks' weights could not be told apart"


class StepMakeup(NamedTuple):
    """What went into one optimizer step."""

    batches: int
    passes: int
    """The backward passes, which are more than the batches where a batch has several."""
    framework_runs_loop: bool
    is_whole_epoch: bool
    """Whether the run took no more than one step in each epoch."""
    is_split: bool | None = None
    """Whether a backward pass had only a part of its batch. None if that was not seen."""

    def describe(self) -> str:
        return counted(self.batches, "backward pass" if self.batches == self.passes else "batch")


def _number_may_count_all_ranks(judged: Judged[StepMakeup]) -> None:
    sources, step = judged.sources, judged.evidence
    on_all_ranks = step.batches * sources.context.record.world_size
    if not step.framework_runs_loop and on_all_ranks == amount_of(sources.request):
        raise Unobserved(f"steps had {step.describe()} on each rank, and it may count those of all")


def _passes_may_not_be_micro_batches(judged: Judged[StepMakeup]) -> None:
    sources, step = judged.sources, judged.evidence
    if probes.ending(sources).optimizers > 1 or _may_be_miscounted(sources, step):
        raise Unobserved(
            f"steps had {counted(step.passes, 'backward pass')}, but the loop may not call backward once for "
            "each micro-batch"
        )


def _may_be_miscounted(sources: Sources, step: StepMakeup) -> bool:
    configured, loader = amount_of(sources.request), next(reversed(probes.maybe(sources, Loader)), None)
    if step.framework_runs_loop:
        # Batches are counted over the whole run, and a short one may have fewer backward passes.
        return passes_a_batch(sources) % 1 > 0 and abs(step.batches - configured) < 0.25 * configured
    if step.passes < configured:
        # The loop may add up the losses of its batches before one backward pass.
        drawn = sum(loader.sizes.values()) if loader else 0
        return step.passes == 1 and drawn >= max(1.5, 0.9 * configured) * len(sources.steps()[0])
    if loader and loader.fed_sizes:
        return step.batches < step.passes and (step.is_split is not False or step.passes != configured)
    # With no batches to count, only passes that each start from a whole loss are surely micro-batches.
    return not any(len(scale.totals) == step.passes for scale in probes.maybe(sources, LossScale))


def _is_split(sources: Sources, loader: Loader) -> bool | None:
    """Tell from the shapes that reached the model whether the loop cuts its batches into micro-batches."""
    inputs, size = probes.maybe(sources.aside(), ModelInput), max(loader.fed_sizes, default=0)
    if not inputs or not size:
        return None
    if max(each.rows for each in inputs) < size:
        return True
    # A sequence may be cut along its length, and a batch may hold several views or crops of each example.
    is_whole = all(each.length is None for each in inputs) and max(each.rows for each in inputs) == size
    return False if is_whole else None


class Accumulation(Check[StepMakeup], frozen=True):
    """Each optimizer step followed the configured number of micro-batches, but for the end of an epoch.

    They are counted as backward passes, or as batches where a batch has several of those.
    """

    id = "accumulation"
    rules_out = (
        "An optimizer that steps after every micro-batch or after another number of them, as when an epoch "
        "is shorter than a step."
    )
    cannot_see = "A loop of the script's own that cuts its sequences, or joins batches in one backward pass."
    next_step = "Check the condition under which the loop calls the optimizer, and the batches in an epoch."
    excuses = (_number_may_count_all_ranks, _passes_may_not_be_micro_batches)

    def gather(self, sources: Sources) -> StepMakeup:
        amount_of(sources.request)
        loaders = probes.maybe(sources.aside(), Loader)
        return StepMakeup(
            micro_batches_a_step(sources),
            backward_passes_a_step(sources),
            framework_runs_loop=probes.plan(sources).can(Ability.REPORTS_EARLY_STOP),
            is_whole_epoch=bool(loaders) and len(sources.steps()[0]) <= loaders[-1].passes,
            is_split=_is_split(sources, loaders[-1]) if loaders else None,
        )

    def judge(self, request: Any, evidence: StepMakeup) -> Outcome:
        configured = float(request)
        are_micro_batches = evidence.batches == evidence.passes or evidence.is_split
        if evidence.passes == configured and are_micro_batches and not evidence.framework_runs_loop:
            return Outcome(True, f"{counted(evidence.passes, 'backward pass')} per step")
        cut_short = evidence.is_whole_epoch and evidence.batches < configured
        cause = ", which is all that an epoch has" if cut_short else ""
        if evidence.batches < evidence.passes and evidence.is_split is False:
            cause += f", in {evidence.passes} backward passes that each had a whole batch"
        return Outcome(evidence.batches == configured, f"{evidence.describe()} per step{cause}")

    def failures(self, request: Any, evidence: StepMakeup) -> Iterable[Failure]:
        yield Failure("more micro-batches than a step had backward passes", evidence.passes + 1, evidence)


class LossWeights(NamedTuple):
    """The weight of the loss in the sampled steps, and the gradients that their backward passes found."""

    totals: list[float]
    """The sum of the weights in each step that had all its micro-batches."""
    micro_batches: int
    """Their number in such a step, or 0 where the backward passes are not micro-batches."""
    had_gradients: list[list[bool]]
    """For each step, whether each pass began with gradients in place. Several optimizers leave it empty."""
    gradients_arrived: bool
    """Whether any step had a gradient other than 0."""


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
    next_step = (
        "Divide the loss once, by the accumulation or by the step's tokens. "
        "Call `zero_grad()` once per optimizer step."
    )
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> LossWeights:
        steps = next(iter(probes.by_rank(sources, LossScale).values()))
        micro_batches = _weighed_micro_batches(sources, steps)
        totals = [sum(step.totals) for step in steps if len(step.totals) == micro_batches]
        had_gradients = [step.had_gradients for step in steps if step.had_gradients]
        if not had_gradients or len(probes.maybe(sources, Optimizer)) > sources.context.record.world_size:
            return LossWeights(totals, micro_batches, [], gradients_arrived=False)
        arrived = any(gradient.norm for gradient in probes.maybe(sources, Gradient))
        return LossWeights(totals, micro_batches, had_gradients, arrived)

    def judge(self, request: Any, evidence: LossWeights) -> Outcome:
        totals, micro_batches, had_gradients, gradients_arrived = evidence
        if had_gradients and all(step[0] for step in had_gradients):
            return Outcome(False, "each step began with the gradients of the last one still in place")
        should_add_up = _accumulates(request) and any(len(step) > 1 for step in had_gradients)
        if should_add_up and gradients_arrived and not any(map(any, had_gradients)):
            return Outcome(False, "each micro-batch began with no gradients")
        if micro_batches > 1:
            for weight, fault in ((micro_batches, "is not divided"), (1 / micro_batches, "is divided twice")):
                if all(math.isclose(total, weight, rel_tol=0.2) for total in totals):
                    observed = (
                        f"a loss of weight {totals[0]:.3g} over {micro_batches} micro-batches: it {fault}"
                    )
                    return Outcome(False, observed)
        return Outcome(
            True, f"a total loss weight of {totals[0]:.3g} per step" if micro_batches else "gradients cleared"
        )


def _accumulates(request: Any) -> bool:
    return (number(request) or 1) > 1


def _weighed_micro_batches(sources: Sources, steps: list[LossScale]) -> int:
    """Return the number of losses whose weights should add up to 1 in a step, or 0 if none should.

    Without accumulation, several backward passes are several losses, each at full weight.
    """
    if not _accumulates(sources.request):
        return 0
    passes = max(len(step.totals) for step in steps)
    has_several_losses = passes and passes != number(sources.request) and passes_a_batch(sources) > 1
    return 0 if has_several_losses else passes


class TokenWeights(NamedTuple):
    by_step: list[tuple[float, ...]]
    """For each sampled step, the weight of one token on each rank."""


def _ranks_may_have_equal_tokens(judged: Judged[TokenWeights]) -> None:
    """Abstain on even weights without averaging, which ranks with equally many tokens have too."""
    if not judged.sources.request:
        raise Unobserved(_NOT_TOLD_APART)


class TokenWeight(Check[TokenWeights], frozen=True):
    """In each sampled step, a token weighs the same on every rank if tokens are averaged across devices."""

    id = "token_weight"
    rules_out = "Ranks with few tokens weighing as much as ranks with many."
    cannot_see = "One rank, ranks with equally many tokens, and a loss that is not a plain cross-entropy."
    next_step = "Use `num_items_in_batch` in a loss of your own."
    excuses = (_ranks_may_have_equal_tokens,)

    def gather(self, sources: Sources) -> TokenWeights:
        if sources.context.record.world_size == 1 or sources.field.origin == "default":
            raise NotApplicable("there is one rank, or nothing is configured")
        by_rank = [
            [step.per_item[0] for step in steps if step.per_item]
            for steps in probes.by_rank(sources, LossScale).values()
        ]
        if not (by_step := list(zip(*by_rank, strict=False))):
            raise Unobserved(_NOT_TOLD_APART)
        return TokenWeights(by_step)

    def judge(self, request: Any, evidence: TokenWeights) -> Outcome:
        even = all(math.isclose(min(step), max(step), rel_tol=1e-3) for step in evidence.by_step)
        observed = "the same weight per token on every rank" if even else "weights that differ by rank"
        return Outcome(even == bool(request), observed)
