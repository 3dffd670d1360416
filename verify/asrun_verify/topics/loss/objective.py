"""Checks what the loss is made of, which tells its type and the stage of the training."""

from collections.abc import Iterable
from enum import Enum
from typing import Any

from msgspec.structs import replace

from asrun_schema.probe_evidence.compute import Graph, Rewards
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.context import probes
from asrun_verify.context.examples import tokens_fed
from asrun_verify.context.probes import graphs_of, is_fused
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.values.wording import listed


class LossKind(Enum):
    """A family of losses that the probes can tell from the others, with its description."""

    MASKED = "a next-token loss on a part of each text"
    PLAIN = "a next-token loss on every token"
    PAIRS = "a loss that compares the likelihoods of two answers"
    ODDS = "a loss on the odds ratio of two answers"
    SCORES = "a loss that compares the scores of two answers"
    SINGLES = "a loss on single answers, against a reference"
    REWARDS = "a loss on completions that reward functions scored"


_NEXT_TOKEN = {LossKind.MASKED, LossKind.PLAIN}
_STAGES = {
    "sft": _NEXT_TOKEN,
    "pt": {LossKind.PLAIN},
    "dpo": {LossKind.PAIRS},
    "ipo": {LossKind.PAIRS},
    "simpo": {LossKind.PAIRS},
    "cpo": {LossKind.PAIRS},
    "orpo": {LossKind.ODDS},
    "rm": {LossKind.SCORES},
    "kto": {LossKind.SINGLES},
    "grpo": {LossKind.REWARDS},
    "gdpo": {LossKind.REWARDS},
}
_VARIANTS = ("ipo", "simpo", "cpo", "gdpo")
"""The stages whose loss looks like that of DPO or GRPO."""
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
"""For each loss type, how the name of its node in the autograd graph begins."""


def _has(graph: Graph, *kinds: str) -> bool:
    return any(node.startswith(kinds) for node in graph.head)


def _stage(request: Any) -> str:
    return str(request).lower()


def _loss_kind(sources: Sources) -> LossKind:
    if probes.maybe(sources, Rewards):
        return LossKind.REWARDS
    graph = graphs_of(sources)[0]
    if _has(graph, "Sigmoid"):
        return LossKind.SINGLES
    if _has(graph, "LogSigmoid", "Relu", "Pow"):
        if _has(graph, "Log1P"):
            return LossKind.ODDS
        return LossKind.PAIRS if _has(graph, "LogSoftmax", "Logsumexp", "SumBackward") else LossKind.SCORES
    if not _has(graph, "NllLoss", "EvenItems", "WeightedItems"):
        raise Unobserved("asrun cannot recognise this loss in the autograd graph")
    tokens = tokens_fed(sources)
    return LossKind.MASKED if tokens.prompt_masked > tokens.causal / 2 else LossKind.PLAIN


def _may_be_a_form_of_the_stage(judged: Judged[LossKind]) -> None:
    """Abstain between two losses on preferences or rewards, each of which has many forms."""
    if _NEXT_TOKEN.isdisjoint({judged.evidence, *_STAGES[_stage(judged.sources.request)]}):
        raise Unobserved(f"{judged.outcome.observed}, which may be one of this stage's forms")


def _other_methods_look_alike(judged: Judged[LossKind]) -> None:
    if _stage(judged.sources.request) in _VARIANTS:
        raise Unobserved(f"{judged.outcome.observed}, but other methods have such a loss too")


class Objective(Check[LossKind], frozen=True):
    """The loss is that of the configured stage: next tokens, a preference, a reward model's, or rewards."""

    id = "objective"
    rules_out = (
        "Supervised training where a preference was configured, or the reverse; pre-training on masked texts."
    )
    cannot_see = "PPO, fused losses, and what tells DPO from IPO, SimPO and CPO."
    next_step = "Look for prepared data of another stage, and for a second key that chooses the trainer."
    excuses = (_may_be_a_form_of_the_stage,)
    doubts = (_other_methods_look_alike,)

    def gather(self, sources: Sources) -> LossKind:
        if _stage(sources.request) not in _STAGES:
            raise Unobserved("asrun cannot recognise this stage's loss")
        return _loss_kind(sources)

    def judge(self, request: Any, evidence: LossKind) -> Outcome:
        return Outcome(evidence in _STAGES[_stage(request)], evidence.value)

    def failures(self, request: Any, evidence: LossKind) -> Iterable[Failure]:
        yield Failure("another stage", "dpo" if evidence in _NEXT_TOKEN else "sft", evidence)


def _nodes_of(request: Any) -> list[str]:
    """Return the nodes that the configured loss types are made of, or raise `Unobserved`."""
    names = request if isinstance(request, list) else [request]
    if not names or not all(isinstance(name, str) and name in _LOSS_NODES for name in names):
        raise Unobserved("asrun cannot recognise this loss in the autograd graph")
    return [_LOSS_NODES[name] for name in names]


def _loss_is_no_plain_sum(judged: Judged[list[Graph]]) -> None:
    """Abstain on SFT's loss types unless the probe could read the weights of the tokens."""
    is_weighed = all(_has(graph, "EvenItems", "WeightedItems") for graph in judged.evidence)
    if "Items" in _nodes_of(judged.sources.request)[0] and not is_weighed:
        raise Unobserved("the loss is not a plain sum over log-probabilities")


def _loss_is_fused(judged: Judged[list[Graph]]) -> None:
    if any(is_fused(graph) and not _has(graph, *_LOSS_NODES.values()) for graph in judged.evidence):
        raise Unobserved("the loss is computed inside a fused or compiled function")
    if not all(graph.head for graph in judged.evidence):
        raise Unobserved("the loss is differentiated apart from the model, where asrun cannot see it")


class LossForm(CountsFlaws[list[Graph]], frozen=True):
    """The operations nearest to the loss include the one that the named loss is made of."""

    id = "loss_form"
    tolerated = 0.0
    rules_out = "A loss type or a problem type that was ignored."
    cannot_see = (
        "Losses other than SFT's nll and dft, DPO's sigmoid, hinge and IPO, and the three problem types."
    )
    next_step = "Look for a `compute_loss` of your own, or labels of a dtype that chooses another loss."
    is_final = finality.always
    excuses = (_loss_is_no_plain_sum, _loss_is_fused)

    def gather(self, sources: Sources) -> list[Graph]:
        if sources.field.origin == "default":
            raise Unobserved("left at its default, which a loss of the script's own may replace")
        _nodes_of(sources.request)
        return graphs_of(sources)

    def count(self, request: Any, evidence: list[Graph]) -> Fraction:
        nodes = _nodes_of(request)
        lacking = sum(not all(_has(graph, node) for node in nodes) for graph in evidence)
        return Fraction(
            lacking, len(evidence), f"sampled backward passes have no {listed(nodes)} near the loss"
        )

    def failures(self, request: Any, evidence: list[Graph]) -> Iterable[Failure]:
        for node in _nodes_of(request):
            without = [
                replace(graph, head=[kind for kind in graph.head if not kind.startswith(node)])
                for graph in evidence
            ]
            yield Failure(f"a loss without {node}", request, without)
