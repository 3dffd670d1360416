"""Checks that the values of the loss gave a training signal."""

import math
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.compute import Losses
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.context import probes
from asrun_verify.context.directory import first_step, log_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.topics.loss.learning_signal import flat_rewards, why_no_signal
from asrun_verify.values.wording import counted, listed

_LONGEST_SEARCH_FOR_A_SCALE = 40
"""The steps for which a loss scaler may overflow while it lowers its scale."""
_BEYOND_RECOVERY = 20
"""A callback that restores the weights after a NaN would have done so within this many losses."""
_EARLY = 0.1
"""A log entry within this share of the run shows where the loss began."""


class LoggedSignal(NamedTuple):
    """The columns of the log, each by step, that show whether there was anything to learn from."""

    losses: dict[int, float]
    norms: dict[int, float]
    evaluated: dict[int, float]
    flat_groups: dict[int, float]
    """The share of the prompts whose completions all had the same reward."""
    has_rewards: bool
    flat_functions: list[str]
    """The reward functions that never told two completions apart."""


def _last(column: dict[int, float], default: float = 1.0) -> float:
    return next(reversed(column.values()), default)


def _since(column: dict[int, float], holds: Callable[[float], bool]) -> int:
    """Return the first step from which the condition holds until the end."""
    before = max((step for step, value in column.items() if not holds(value)), default=-1)
    return min(step for step in column if step > before)


def _not_finite(value: float) -> bool:
    return not math.isfinite(value)


def _reward_loss_may_be_zero(judged: Judged[LoggedSignal]) -> None:
    signal = judged.evidence
    if signal.has_rewards and not signal.norms and not any(signal.losses.values()):
        raise Unobserved("the loss is 0 throughout, as a reward's can be, and no gradient norm is logged")


class LossSignal(Check[LoggedSignal], frozen=True):
    """The training loss and gradients were finite at the end, and were not zero throughout.

    The Trainer logs a NaN loss as 0. A loss of 0 beside real gradients is normal, as in GRPO.
    """

    id = "loss_signal"
    rules_out = "Labels that are all masked, and a run that diverged behind the log's NaN filter."
    cannot_see = "Whether it was the right loss, on the right tokens."
    next_step = (
        "For a NaN, keep the weights in float32. For a 0 from the start, count the labels that are not -100."
    )
    excuses = (_reward_loss_may_be_zero,)

    def gather(self, sources: Sources) -> LoggedSignal:
        log, start = log_of(sources), first_step(sources)
        losses, norms, evaluated, flat_groups = (
            {step: value for step, value in log.column(name).items() if step > start}
            for name in ("loss", "grad_norm", "eval_loss", "frac_reward_zero_std")
        )
        if not losses and _not_finite(_last(evaluated)):
            sources.gap = "no training loss is logged"
            return LoggedSignal({}, {}, evaluated, {}, False, [])
        if not losses:
            raise Unobserved("the log has no entry with a training loss")
        has_rewards = any("reward" in key for row in log.rows[:5] for key in row)
        signal = LoggedSignal(losses, norms, evaluated, flat_groups, has_rewards, flat_rewards(sources))
        no_gradient = norms and not any(norms.values())
        sources.gap = "every logged gradient norm is 0" if no_gradient else why_no_signal(sources)
        return signal

    def judge(self, request: Any, evidence: LoggedSignal) -> Outcome:
        if fault := _fault(evidence):
            return Outcome(False, fault)
        if not (losses := list(evidence.losses.values())):
            return Outcome(True, f"an evaluation loss of {_last(evidence.evaluated)}", _warning(evidence))
        seen = f"a loss from {losses[0]:.4g} to {losses[-1]:.4g}, in {counted(len(losses), 'logged step')}"
        return Outcome(True, seen, _warning(evidence))

    def failures(self, request: Any, evidence: LoggedSignal) -> Iterable[Failure]:
        losses, norms = dict.fromkeys(evidence.losses or [1], 0.0), dict.fromkeys(evidence.norms, 0.0)
        yield Failure("a loss and gradients of 0", request, evidence._replace(losses=losses, norms=norms))


def _fault(signal: LoggedSignal) -> str | None:
    """Describe the first fault that the log shows, if any."""
    losses, norms, evaluated = signal.losses, signal.norms, signal.evaluated
    if _not_finite(_last(losses)):
        return f"a loss that is not finite from step {_since(losses, _not_finite):,} on"
    if _last(losses) == 0 and not signal.has_rewards:
        zero = f"a loss of 0 from step {_since(losses, lambda loss: loss == 0):,} on"
        if _not_finite(_last(norms)):
            return f"{zero} beside a gradient norm of {_last(norms)}: the log hides a NaN"
        if math.isnan(_last(evaluated)) and not _last(norms, 0.0):
            return f"{zero} beside an evaluation loss of nan"
    if losses and not any(losses.values()) and not any(norms.values()):
        return (
            f"a loss{' and a gradient norm' * bool(norms)} of 0 in all {counted(len(losses), 'logged step')}"
        )
    if len(norms) > 2 and max(norms) > _LONGEST_SEARCH_FOR_A_SCALE and all(map(_not_finite, norms.values())):
        return f"a gradient norm that is not finite in all {counted(len(norms), 'logged step')}"
    return None


def _warning(signal: LoggedSignal) -> str | None:
    """Describe the first sign of trouble that a healthy run could show too, if any."""
    losses, norms, evaluated = signal.losses, signal.norms, signal.evaluated
    later = list(signal.flat_groups.values())[len(signal.flat_groups) // 2 :]
    if later and sum(later) / len(later) > 0.8:
        return f"{sum(later) / len(later):.0%} of the later groups had equal rewards, and so gave no gradient"
    if signal.flat_functions:
        return f"{listed(signal.flat_functions)} gave the same reward to all completions, and so no gradient"
    if _not_finite(_last(evaluated)):
        return "the last evaluation loss is not finite"
    if norms and not any(norms.values()):
        return "every logged gradient norm is 0"
    if _last(losses) == 0 and not norms and not signal.has_rewards:
        return "the loss ends at exactly 0, which is also how the Trainer logs a NaN"
    began = [next(iter(column.values()), 0.0) for column in (losses, evaluated)]
    # A log entry is the mean since the last one, so only an early entry shows where the loss began.
    if len(evaluated) > 1 and _last(evaluated) > max(0.0, *began) and min(losses) <= _EARLY * max(losses):
        return f"the evaluation loss ends at {_last(evaluated):.4g}, above where the training loss began"
    return None


def _later_steps_may_outweigh_them(judged: Judged[Losses]) -> None:
    """Wait for the end of a launch in which only some losses were not finite."""
    losses = judged.evidence
    if (
        0 < losses.not_finite < losses.count
        and not losses.nan_weights
        and judged.sources.context.files is None
    ):
        probes.ending(judged.sources)


def _every_loss_was_zero(judged: Judged[Losses]) -> None:
    if judged.evidence.zero == judged.evidence.count:
        raise Unobserved("every loss was 0, which a policy gradient can be")


class LossFinite(CountsFlaws[Losses], frozen=True):
    """Most of the losses that were differentiated were finite, whatever the log shows.

    Under Trainer, which never goes back to earlier weights, the training also did not end with NaN weights.
    """

    id = "loss_finite"
    noted = 0.0
    rules_out = "A NaN loss that the log's filter shows as 0."
    cannot_see = "A finite loss that teaches nothing."
    next_step = "Look for examples with no labels, and for float16 weights under Adam."
    excuses = (_later_steps_may_outweigh_them,)
    doubts = (_every_loss_was_zero, _later_steps_may_outweigh_them)

    def gather(self, sources: Sources) -> Losses:
        reports = probes.every(sources, Losses)
        sources.gap = sources.gap or why_no_signal(sources)
        of_a_rank = next(iter(probes.by_rank(sources, Losses).values()))
        in_vain = sum(one.not_finite for one in takewhile(lambda one: one.nan_weights, reversed(of_a_rank)))
        return Losses(
            count=sum(one.count for one in reports),
            not_finite=sum(one.not_finite for one in reports),
            zero=sum(one.zero for one in reports),
            nan_weights=finality.if_built_once(self, sources) and in_vain >= _BEYOND_RECOVERY,
        )

    def count(self, request: Any, evidence: Losses) -> Fraction:
        return Fraction(evidence.not_finite, evidence.count, "losses were NaN or infinite")

    def judge(self, request: Any, evidence: Losses) -> Outcome:
        outcome = super().judge(request, evidence)
        if evidence.nan_weights:
            return Outcome(False, f"{outcome.observed}, and the weights became NaN")
        return outcome

    def is_final(self, sources: Sources) -> bool:
        """Call it final once the training has gone on with NaN weights."""
        return self.gather(sources).nan_weights

    def failures(self, request: Any, evidence: Losses) -> Iterable[Failure]:
        diverged = replace(evidence, not_finite=evidence.count, zero=0)
        yield Failure("a loss of NaN in every step", request, diverged)
