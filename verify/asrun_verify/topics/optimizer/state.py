"""Checks that gradients reached the optimizer's state."""

import math
from typing import Any, NamedTuple

from asrun_verify.checks.base import Check, Judged, Outcome
from asrun_verify.context.directory import directory_of, first_step, log_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable
from asrun_verify.topics.optimizer.saved import (
    SavedOptimizer,
    any_optimizer_of,
    block_sums,
    is_idle,
    saved_optimizer,
    second_moments,
)
from asrun_verify.values.numbers import finite
from asrun_verify.values.plain_data import dig
from asrun_verify.values.wording import counted

_FEW = 0.75
_MOST_OF_IT = 0.95
_MEMORY = 5
"""After this many time constants, a step has all but left the second moments."""
_BETWEEN_ENTRIES = 0.8
"""Steps that were not logged may have had norms this much below the smaller logged ones."""
_FEWEST_NORMS = 2
_FEWEST_NORMS_COMPARED = 4


class ReceivedUpdates(NamedTuple):
    """A saved optimizer, and how much of the gradient it received."""

    optimizer: SavedOptimizer
    holds_whole_model: bool
    """Whether it is Trainer's and not sharded, so that it should have all of the logged gradient."""
    share: float | None = None
    """Its share of the logged squared gradient norm. That is measured only if few parameters have state."""


class OptimizerStepped(Check[ReceivedUpdates], frozen=True):
    """The saved optimizer holds parameters and has state for some of them.

    Parameters that are frozen or unused have no state either, but add nothing to the gradient. So where many
    have none, Adam's second moments must account for the gradient norms that Trainer logged.
    """

    id = "optimizer_stepped"
    guard = True
    rules_out = "An optimizer with no parameters, only frozen ones, or tensors that the model has replaced."
    cannot_see = "Trainable parameters that it lacks, and optimizers that keep no state."
    next_step = "Build the optimizer after the model is wrapped, frozen and moved."

    def gather(self, sources: Sources) -> ReceivedUpdates:
        optimizer = any_optimizer_of(sources)
        if not optimizer.states and not dig(optimizer.scheduler, "last_epoch"):
            raise NotApplicable("it may have been saved before the first update")
        arguments = directory_of(sources).arguments
        is_whole = arguments is not None and not arguments.fact.sharded
        share = _share_received(sources, optimizer) if is_whole and _few_have_state(optimizer) else None
        return ReceivedUpdates(optimizer, is_whole, share)

    def judge(self, request: Any, evidence: ReceivedUpdates) -> Outcome:
        optimizer, holds_whole_model, share = evidence
        if not optimizer.groups:
            return Outcome(False, "an optimizer that holds no parameter")
        observed = (
            f"optimizer state for {len(optimizer.states):,} of {counted(_held(optimizer), 'parameter')}"
        )
        if share is not None and share < _MOST_OF_IT:
            return Outcome(False, f"{observed}, which got at most {share:.0%} of the squared gradient norm")
        unexplained = f"{observed}: the others were frozen, unused, or not the model's own tensors"
        warns = holds_whole_model and _few_have_state(optimizer) and share is None
        return Outcome(not is_idle(optimizer), observed, unexplained if warns else None)


def _few_have_state(optimizer: SavedOptimizer) -> bool:
    return 0 < len(optimizer.states) <= _FEW * _held(optimizer)


def _held(optimizer: SavedOptimizer) -> int:
    return sum(len(group["params"]) for group in optimizer.groups)


def _share_received(sources: Sources, optimizer: SavedOptimizer) -> float | None:
    """Measure the second moments as a share of what the logged gradient norms should have left in them.

    The result is an upper bound, since the log may hold only some of the steps.
    """
    directory, beta = directory_of(sources), finite(dig(optimizer.groups[0], "betas", 1)) or 0
    moments, last = second_moments(optimizer), int(optimizer.step)
    if not (directory.log and 0 < beta < 1 and len(moments) == len(optimizer.states)):
        return None
    recent = range(max(1, last - int(_MEMORY / (1 - beta))), last + 1)
    norms = {s: n for s, n in directory.log.fact.column("grad_norm").items() if s in recent and 0 < n < 1e100}
    if len(norms) < _FEWEST_NORMS_COMPARED or sources.files.tree.skips(optimizer.path):
        return None
    limit = max(0, finite(directory.argument("max_grad_norm")) or 0) or math.inf
    if len(norms) == len(recent):
        due = sum((1 - beta) * beta ** (last - step) * min(norm, limit) ** 2 for step, norm in norms.items())
    else:
        small = _BETWEEN_ENTRIES * sorted(norms.values())[len(norms) // 10]
        due = (1 - beta**last) * min(small, limit) ** 2
    return sum(block_sums(moments, sources, optimizer.path)) / due if due > 1e-24 else None


class LoggedNorms(NamedTuple):
    """The gradient norms that Trainer logged in this launch."""

    norms: list[float]


def _optimizer_received_gradients(judged: Judged[LoggedNorms]) -> None:
    optimizer = saved_optimizer(directory_of(judged.sources))
    moments = second_moments(optimizer) if optimizer else []
    if optimizer and moments and any(block_sums(moments, judged.sources, optimizer.path)):
        raise NotApplicable("the optimizer received gradients that the log does not show")


class GradientsFlowed(Check[LoggedNorms], frozen=True):
    """Beside a loss that is not 0, some gradient norm that Trainer logged is not 0."""

    id = "gradients_flowed"
    guard = True
    rules_out = "A run in which nothing was trainable, as with an adapter that was loaded for inference."
    cannot_see = "Sharded runs and optimizers that step inside the backward pass, whose logged norm may be 0."
    next_step = "Count the parameters with `requires_grad`; load an adapter with `is_trainable=True`."
    excuses = (_optimizer_received_gradients,)

    def gather(self, sources: Sources) -> LoggedNorms:
        log, directory = log_of(sources), directory_of(sources)
        norms = [norm for step, norm in log.column("grad_norm").items() if step > first_step(sources)]
        if len(norms) < _FEWEST_NORMS or not all(log.column("loss").values()) or not directory.arguments:
            raise NotApplicable("the log has too few gradient norms beside a loss")
        name = str(directory.argument("optim"))
        in_backward = "lomo" in name or "layerwise" in name
        rewarded = any("reward_std" in key for row in log.rows[:5] for key in row)
        if directory.arguments.fact.sharded or in_backward or rewarded:
            raise NotApplicable("the logged gradient norm may be 0 in a healthy run")
        return LoggedNorms(norms)

    def judge(self, request: Any, evidence: LoggedNorms) -> Outcome:
        zero = f"{evidence.norms.count(0):,} of {counted(len(evidence.norms), 'logged step')}"
        return Outcome(any(evidence.norms), f"a gradient norm of 0 in {zero}")
