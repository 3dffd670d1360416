"""Checks a run that was to train only some layers, or only some modules of each layer."""

from collections.abc import Iterable
from typing import Any

from asrun_schema.probe_evidence.weights import Parameter, Weights
from asrun_verify.artifacts import lora
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, Unobserved
from asrun_verify.tensors.trained_model import is_lora
from asrun_verify.topics.weights.model_parts import Stack, stacks_of
from asrun_verify.values.wording import counted, listed


def _layers(sources: Sources) -> Stack:
    """Return the layers of the stack in which the most tensors moved."""
    tensors = probes.latest(sources, Weights).tensors
    if any(map(is_lora, tensors)):
        raise NeverReached("an adapter was trained, and no layer of the model")
    if not (stacks := stacks_of(tensors)):
        raise Unobserved("the model has no numbered layers")
    return max(stacks.values(), key=lambda layers: sum(t.moved > 0 for layer in layers for t in layer))


def _number_covers_every_layer(judged: Judged[list[bool]]) -> None:
    moved = judged.evidence
    if all(moved) and abs(int(judged.sources.request)) >= len(moved):
        raise NeverReached(f"the model has only {counted(len(moved), 'layer')}")


class TrainableLayers(Check[list[bool]], frozen=True):
    """The configured number of layers moved: the last ones, or for a negative number the first."""

    id = "trainable_layers"
    rules_out = "A number of layers to train that was ignored."
    cannot_see = "Parts outside the numbered layers."
    next_step = "Check that the kind of tuning is the one that reads this key."
    excuses = doubts = (_number_covers_every_layer,)

    anywhere: bool = False
    """Whether they may lie anywhere in the stack, as blocks that were put in between the others do."""

    def gather(self, sources: Sources) -> list[bool]:
        """Tell of each layer whether any of its tensors moved."""
        return [any(t.moved for t in layer) for layer in _layers(sources)]

    def judge(self, request: Any, evidence: list[bool]) -> Outcome:
        configured = int(request)
        ends = evidence[-configured:] if configured > 0 else evidence[:-configured]
        agrees = sum(evidence) == abs(configured) and (self.anywhere or all(ends))
        return Outcome(agrees, f"{sum(evidence)} of {counted(len(evidence), 'layer')} moved")

    def failures(self, request: Any, evidence: list[bool]) -> Iterable[Failure]:
        yield from super().failures(request, evidence)
        yield Failure("a run that trained every layer", request, [True] * len(evidence))


class TrainableModules(Check[list[Parameter]], frozen=True):
    """In the layers that moved, the matrices that moved are those of the configured modules, or `all`."""

    id = "trainable_modules"
    rules_out = "A list of modules to train that was ignored."
    cannot_see = "Parts outside the numbered layers."
    next_step = TrainableLayers.next_step

    def gather(self, sources: Sources) -> list[Parameter]:
        moving = [layer for layer in _layers(sources) if any(t.moved for t in layer)]
        if not (matrices := [t for layer in moving for t in layer if len(t.shape) > 1]):
            raise Unobserved("no matrix of a numbered layer moved")
        return matrices

    def judge(self, request: Any, evidence: list[Parameter]) -> Outcome:
        names = lora.names_of(request) or []
        wrong = [
            t for t in evidence if ("t" in t.role) != any(n == "all" or f".{n}." in t.name for n in names)
        ]
        if wrong:
            return Outcome(
                False, f"{listed((t.name for t in wrong), 2)} trained, or frozen, against the list"
            )
        return Outcome(
            True, f"{sum(t.moved > 0 for t in evidence)} of those layers' {len(evidence)} matrices moved"
        )

    def failures(self, request: Any, evidence: list[Parameter]) -> Iterable[Failure]:
        yield Failure("other modules", ["nothing"], evidence)
