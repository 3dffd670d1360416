"""The stage of a training, told from what its loss is made of."""

from collections.abc import Iterable
from typing import Any

from asrun_schema.probe_evidence.compute import Graph, Rewards
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context import probes
from asrun_verify.context.examples import tokens_fed
from asrun_verify.context.probes import graphs_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved

_MASKED = "a next-token loss on a part of each text"
_PLAIN = "a next-token loss on every token"
_PAIRS = "a loss that compares the likelihoods of two answers"
_ODDS = "a loss on the odds ratio of two answers"
_SCORES = "a loss that compares the scores of two answers"
_SINGLES = "a loss on single answers, against a reference"
_REWARDS = "a loss on completions that reward functions scored"
_STAGES = {
    "sft": (_MASKED, _PLAIN),
    "pt": (_PLAIN,),
    "dpo": (_PAIRS,),
    "ipo": (_PAIRS,),
    "simpo": (_PAIRS,),
    "cpo": (_PAIRS,),
    "orpo": (_ODDS,),
    "rm": (_SCORES,),
    "kto": (_SINGLES,),
    "grpo": (_REWARDS,),
    "gdpo": (_REWARDS,),
}


def _has(graph: Graph, *kinds: str) -> bool:
    return any(node.startswith(kinds) for node in graph.head)


def _objective(sources: Sources) -> str:
    if probes.maybe(sources, Rewards):
        return _REWARDS
    graph = graphs_of(sources)[0]
    if _has(graph, "Sigmoid"):
        return _SINGLES
    if _has(graph, "LogSigmoid", "Relu", "Pow"):
        if _has(graph, "Log1P"):
            return _ODDS
        return _PAIRS if _has(graph, "LogSoftmax", "Logsumexp", "SumBackward") else _SCORES
    if not _has(graph, "NllLoss", "EvenItems", "WeightedItems"):
        raise Unobserved("asrun cannot recognise this loss in the autograd graph")
    tokens = tokens_fed(sources)
    return _MASKED if tokens.prompt_masked > tokens.causal / 2 else _PLAIN


class Objective(Check[str], frozen=True):
    """The loss is that of the configured stage: next tokens, a preference, a reward model's, or rewards."""

    id = "objective"
    rules_out = (
        "Supervised training where a preference was asked, or the reverse; pre-training on masked texts."
    )
    cannot_see = "PPO, fused losses, and what tells DPO from IPO, SimPO and CPO."
    next_step = "Look for prepared data of another stage, and for a second key that chooses the trainer."

    def gather(self, sources: Sources) -> str:
        if (wanted := _STAGES.get(str(sources.request).lower())) is None:
            raise Unobserved("asrun cannot recognise this stage's loss")
        seen = _objective(sources)
        if seen not in wanted and {_MASKED, _PLAIN}.isdisjoint({seen, *wanted}):
            raise Unobserved(f"{seen}, which may be one of this stage's forms")
        if str(sources.request).lower() in ("ipo", "simpo", "cpo", "gdpo"):
            sources.gap = "other methods have such a loss too"
        return seen

    def judge(self, request: Any, evidence: str) -> Outcome:
        return Outcome(evidence in _STAGES[str(request).lower()], evidence)

    def failures(self, request: Any, evidence: str) -> Iterable[Failure]:
        yield Failure("another stage", "dpo" if evidence in (_MASKED, _PLAIN) else "sft", evidence)
