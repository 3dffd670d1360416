"""Checks that a configured number of the model's first layers stayed frozen."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from asrun_schema.probe_evidence.weights import Parameter
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.requests import amount_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.weights.model_parts import Stack, held_tensors, modules_of, stacks_of
from asrun_verify.topics.weights.movement import (
    Movement,
    abstain_if_buffers_changed,
    abstain_if_thawed,
    frozen_state,
    stayed,
    trained_tensors,
)
from asrun_verify.values.wording import counted


def _stacks(movement: Movement) -> list[Stack]:
    return list(stacks_of(movement.without_lora()).values())


def _frozen_starts(movement: Movement) -> list[Stack]:
    """Return the layers of each stack that come before the first one that moved."""
    return [list(takewhile(stayed, stack)) for stack in _stacks(movement)]


def _fitting_starts(request: Any, movement: Movement) -> list[Stack]:
    return [start for start in _frozen_starts(movement) if len(start) == request]


def _tensors_of(layers: Iterable[list[Parameter]]) -> list[Parameter]:
    return [tensor for layer in layers for tensor in layer]


def _layers_may_be_counted_otherwise(judged: Judged[Movement]) -> None:
    """Abstain if something was frozen, and the script may count other things than one stack's layers.

    With several stacks, such as a ResNet's stages, it may count the model's children instead.
    """
    movement, configured = judged.evidence, amount_of(judged.sources.request)
    if movement.nothing_frozen():
        return
    stacks = _stacks(movement)
    if configured >= max(map(len, stacks), default=0):
        raise Unobserved("the model's numbered layers are too few to be split there")
    layers = sum(stayed(layer) for stack in stacks for layer in stack)
    if layers >= configured or (len(stacks) > 1 and held_tensors(movement.tensors)):
        raise Unobserved(
            f"{counted(layers, 'layer')} did not change, but the setting may count layers differently"
        )


def _layers_may_have_been_thawed(judged: Judged[Movement]) -> None:
    abstain_if_thawed(judged.sources, "fewer layers stayed")


def _buffers_changed(judged: Judged[Movement]) -> None:
    movement = judged.evidence
    frozen = _tensors_of(_fitting_starts(judged.sources.request, movement)[0])
    abstain_if_buffers_changed(judged, movement.state, modules_of(frozen, movement.tensors))


class FrozenLayers(Check[Movement], frozen=True):
    """The configured number of layers, from the first of some stack, stayed, and the next one moved."""

    id = "frozen_layers"
    rules_out = "A number of layers to freeze that froze none, or too few."
    cannot_see = "Layers that are frozen for a part of the run, or that are counted from the last."
    next_step = "Call `requires_grad_(False)` on those layers before the optimizer is built."
    excuses = (_layers_may_be_counted_otherwise, _layers_may_have_been_thawed)
    doubts = (_buffers_changed,)

    def gather(self, sources: Sources) -> Movement:
        if amount_of(sources.request) <= 0:
            raise NotApplicable("no layer is to be frozen")
        return Movement(trained_tensors(sources), frozen_state(sources))

    def judge(self, request: Any, evidence: Movement) -> Outcome:
        fitting = _fitting_starts(request, evidence)
        layers = max(map(len, fitting or _frozen_starts(evidence)), default=0)
        return Outcome(bool(fitting), f"{counted(layers, 'layer')} frozen, from the first")

    def failures(self, request: Any, evidence: Movement) -> Iterable[Failure]:
        yield Failure("a run that froze no layer", request, evidence.if_trained(evidence.tensors))
        last_frozen = _tensors_of(start[-1] for start in _fitting_starts(request, evidence))
        yield Failure("a run that froze one layer too few", request, evidence.if_trained(last_frozen))
