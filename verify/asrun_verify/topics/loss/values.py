"""Loss: whether it gave a training signal, and is the configured kind."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.compute import Losses
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.fraction import Fraction, FractionCheck
from asrun_verify.context import probes
from asrun_verify.context.directory import first_step, log_of
from asrun_verify.context.probes import graphs_of, is_fused
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.topics.loss.learning_signal import flat_rewards, why_no_signal
from asrun_verify.values.wording import counted, listed

_LONGEST_SEARCH_FOR_A_SCALE = 40
_EARLY = 0.1
_LOSS_NODES = {
    "sigmoid": "LogSigmoid",
    "hinge": "Relu",
    "nll": "EvenItems",
    "dft": "WeightedItems",
    "ipo": "Pow",
    "regression": "MseLoss",
    "single_label_classification": "NllLoss",
    "multi_label_classification": "BinaryCrossEntropy",
}


class Signal(NamedTuple):
    """Columns of the log, by step."""

    losses: dict[int, float]
    norms: dict[int, float]
    evaluated: dict[int, float]
    flat_rewards: dict[int, float]
    rewarded: bool
    dead_rewards: Sequence[str] = ()


def _last(column: dict[int, float], default: float = 1.0) -> float:
    return next(reversed(column.values()), default)


def _since(column: dict[int, float], holds: Any) -> int:
    """The first step of the closing stretch in which it holds."""
    before = max((step for step, value in column.items() if not holds(value)), default=-1)
    return min(step for step in column if step > before)


def _not_finite(value: float) -> bool:
    return not math.isfinite(value)


class LossSignal(Check[Signal], frozen=True):
    """The training loss and gradients were finite at the end, and were not zero throughout.

    The Trainer logs a NaN loss as 0. A loss of 0 beside real gradients is normal, as in GRPO.
    """

    id = "loss_signal"
    rules_out = "Labels that are all masked, and a run that diverged behind the log's NaN filter."
    cannot_see = "Whether it was the right loss, on the right tokens."
    next_step = (
        "For a NaN, keep the weights in float32. For a 0 from the start, count the labels that are not -100."
    )

    def gather(self, sources: Sources) -> Signal:
        log, start = log_of(sources), first_step(sources)
        names = ("loss", "grad_norm", "eval_loss", "frac_reward_zero_std")
        losses, norms, evaluated, flat = (
            {s: v for s, v in log.column(n).items() if s > start} for n in names
        )
        if not losses and _not_finite(_last(evaluated)):
            sources.gap = "no training loss is logged"
            return Signal({}, {}, evaluated, {}, False)
        if not losses:
            raise Unobserved("the log has no entry with a training loss")
        rewarded = any("reward" in key for row in log.rows[:5] for key in row)
        signal = Signal(losses, norms, evaluated, flat, rewarded, flat_rewards(sources)[0])
        if not _fault(signal) and not any(losses.values()) and not any(norms.values()):
            raise Unobserved("the loss is 0 throughout, as a reward's can be, and no gradient norm is logged")
        no_gradient = norms and not any(norms.values())
        sources.gap = "every logged gradient norm is 0" if no_gradient else why_no_signal(sources)
        return signal

    def judge(self, request: Any, evidence: Signal) -> Outcome:
        if fault := _fault(evidence):
            return Outcome(False, fault)
        if not (losses := list(evidence.losses.values())):
            return Outcome(True, f"an evaluation loss of {_last(evidence.evaluated)}", _warning(evidence))
        seen = f"a loss from {losses[0]:.4g} to {losses[-1]:.4g}, in {counted(len(losses), 'logged step')}"
        return Outcome(True, seen, _warning(evidence))

    def failures(self, request: Any, evidence: Signal) -> Iterable[Failure]:
        zeros = dict.fromkeys(evidence.losses or [1], 0.0)
        yield Failure("a loss and gradients of 0", request, Signal(zeros, zeros, {}, {}, False))


def _fault(signal: Signal) -> str | None:
    losses, norms, evaluated = signal[:3]
    if _not_finite(_last(losses)):
        return f"a loss that is not finite from step {_since(losses, _not_finite):,} on"
    if _last(losses) == 0 and not signal.rewarded:
        zero = f"a loss of 0 from step {_since(losses, lambda loss: loss == 0):,} on"
        if _not_finite(_last(norms)):
            return f"{zero} beside a gradient norm of {_last(norms)}: the log hides a NaN"
        if math.isnan(_last(evaluated)) and not _last(norms, 0.0):
            return f"{zero} beside an evaluation loss of nan"
    if losses and not any(losses.values()) and not any(norms.values()) and (norms or not signal.rewarded):
        return (
            f"a loss{' and a gradient norm' * bool(norms)} of 0 in all {counted(len(losses), 'logged step')}"
        )
    if len(norms) > 2 and max(norms) > _LONGEST_SEARCH_FOR_A_SCALE and all(map(_not_finite, norms.values())):
        return f"a gradient norm that is not finite in all {counted(len(norms), 'logged step')}"
    return None


def _warning(signal: Signal) -> str | None:
    losses, norms, evaluated, flat = signal[:4]
    later = list(flat.values())[len(flat) // 2 :]
    if later and sum(later) / len(later) > 0.8:
        return f"{sum(later) / len(later):.0%} of the later groups had equal rewards, and so gave no gradient"
    if signal.dead_rewards:
        return f"{listed(signal.dead_rewards)} gave the same reward to all completions, and so no gradient"
    if _not_finite(_last(evaluated)):
        return "the last evaluation loss is not finite"
    if norms and not any(norms.values()):
        return "every logged gradient norm is 0"
    if _last(losses) == 0 and not norms and not signal.rewarded:
        return "the loss ends at exactly 0, which is also how the Trainer logs a NaN"
    began = [next(iter(column.values()), 0.0) for column in (losses, evaluated)]
    # A log entry is the mean since the last one, so only an early entry shows where the loss began.
    if len(evaluated) > 1 and _last(evaluated) > max(0.0, *began) and min(losses) <= _EARLY * max(losses):
        return f"the evaluation loss ends at {_last(evaluated):.4g}, above where the training loss began"
    return None


class LossForm(FractionCheck, frozen=True):
    """The operations nearest to the loss include the one that the named loss is made of."""

    id = "loss_form"
    tolerated = 0.0
    rules_out = "A loss type or a problem type that was ignored."
    cannot_see = (
        "Losses other than SFT's nll and dft, DPO's sigmoid, hinge and IPO, and the three problem types."
    )
    next_step = "Look for a `compute_loss` of your own, or labels of a dtype that chooses another loss."
    is_final = finality.always

    def gather(self, sources: Sources) -> Fraction:
        if sources.field.origin == "default":
            raise Unobserved("left at its default, which a loss of the script's own may replace")
        names = sources.request if isinstance(sources.request, list) else [sources.request]
        if not names or not all(isinstance(name, str) and name in _LOSS_NODES for name in names):
            raise Unobserved("asrun cannot recognise this loss in the autograd graph")
        graphs, nodes = graphs_of(sources), [_LOSS_NODES[name] for name in names]
        if "Items" in nodes[0] and not all(any("Items" in kind for kind in graph.head) for graph in graphs):
            raise Unobserved("the loss is not a plain sum over log-probabilities")
        known = tuple(_LOSS_NODES.values())
        if any(
            is_fused(graph) and not any(kind.startswith(known) for kind in graph.head) for graph in graphs
        ):
            raise Unobserved("the loss is computed inside a fused or compiled function")
        lacking = sum(
            not all(any(re.match(node, kind) for kind in graph.head) for node in nodes) for graph in graphs
        )
        return Fraction(
            lacking, len(graphs), f"sampled backward passes have no {listed(nodes)} near the loss"
        )


class LossFinite(FractionCheck, frozen=True):
    """Most of the losses that were differentiated were finite, whatever the log shows."""

    id = "loss_finite"
    noted = 0.0
    rules_out = "A NaN loss that the log's filter shows as 0."
    cannot_see = "A finite loss that teaches nothing."
    next_step = "Look for examples with no labels, and for float16 weights under Adam."

    def gather(self, sources: Sources) -> Fraction:
        losses = probes.every(sources, Losses)
        total, flawed = sum(one.count for one in losses), sum(one.not_finite for one in losses)
        if sum(one.zero for one in losses) == total:
            raise Unobserved("every loss was 0, which a policy gradient can be")
        if 0 < flawed < total and sources.subject.files is None:
            probes.ending(sources)  # Later steps may yet outweigh them.
        sources.gap = sources.gap or why_no_signal(sources)
        return Fraction(flawed, total, "losses were NaN or infinite")
