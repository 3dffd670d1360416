"""Checks that a named part of the model stayed frozen, or was left to train."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.adapter import FrozenState
from asrun_schema.probe_evidence.weights import Parameter
from asrun_verify.artifacts import lora
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.settings.naming.related import BATCH_NORM_PART, FREEZES
from asrun_verify.tensors.trained_model import is_lora
from asrun_verify.topics.weights.model_parts import held_tensors, is_body, is_in_head, modules_of, part_named
from asrun_verify.topics.weights.movement import (
    Movement,
    abstain_if_buffers_changed,
    abstain_if_thawed,
    frozen_state,
    other_key,
    stayed,
    trained_tensors,
)
from asrun_verify.topics.weights.trained import named_tensors
from asrun_verify.values.wording import counted


class PartMovement(NamedTuple):
    """What moved in the model, and the part that the key's name stands for, if it names one."""

    movement: Movement
    part: str

    def words(self, request: Any) -> list[str]:
        """List the words for the parts that are to be frozen."""
        return lora.names_of(request) or [self.part]


class _PartState(NamedTuple):
    """What became of one part."""

    stayed: bool | None
    """None if the observations do not tell."""
    observed: str
    modules: frozenset[str] = frozenset()
    """The modules that stayed, whose buffers should have stayed too."""


def _state_of(tensors: list[Parameter]) -> _PartState:
    moved = [tensor for tensor in tensors if tensor.moved]
    return _PartState(not moved, named_tensors(moved or tensors, "moved" if moved else "stayed"))


def _state_of_statistics(word: str, state: FrozenState, to_freeze: bool) -> _PartState:
    """Judge batch norm by its running statistics, since freezing it means eval mode.

    Scripts differ on whether its scale and shift train.
    """
    watched = [name for name in state.statistics if not word.startswith("backbone") or "backbone" in name]
    moved = [name for name in watched if name in state.moved]
    observed = f"{len(moved):,} of {counted(len(watched), 'running statistic')} changed"
    is_unclear = not watched or (to_freeze and 0 < len(moved) < len(watched))
    return _PartState(None if is_unclear else not moved, observed)


def _state_of_part_to_freeze(word: str, movement: Movement) -> _PartState:
    if BATCH_NORM_PART.fullmatch(word):
        return _state_of_statistics(word, movement.state, to_freeze=True)
    own = movement.tensors if "lora" in word else movement.without_lora()
    part = part_named(word, own) if word else None
    inside = part.tensors if part else []
    body = [tensor for tensor in own if not is_in_head(tensor)]
    if not inside and is_body(word) and 0 < len(body) < len(own) and stayed(body):
        inside = body
    if inside and stayed(inside):
        return _state_of(inside)._replace(modules=frozenset(modules_of(inside, own)))
    if part and part.by_name and not any(map(stayed, part.places)):
        return _state_of(inside)
    if movement.nothing_frozen(word):
        return _PartState(False, f"nothing frozen: {_state_of(inside or movement.tensors).observed}")
    if part and not held_tensors(inside, word) and not movement.state.elsewhere and not is_body(word):
        return _state_of(inside)
    return _PartState(
        None, f"asrun cannot tell which of the model's tensors {word or 'the key'!r} stands for"
    )


def _state_of_part_to_train(word: str, movement: Movement) -> _PartState:
    if BATCH_NORM_PART.fullmatch(word):
        return _state_of_statistics(word, movement.state, to_freeze=False)
    if part := part_named(word, movement.tensors):
        return _state_of(part.tensors)
    if movement.nothing_frozen(word):
        return _PartState(False, "nothing frozen")
    return _PartState(None, "no freeze is configured")


def _deciding_state(request: Any, evidence: PartMovement) -> _PartState:
    """Return the state of the part that decides: an unclear one, or else one that moved, or the first."""
    if not request:
        return _state_of_part_to_train(evidence.part, evidence.movement)
    states = [_state_of_part_to_freeze(word, evidence.movement) for word in evidence.words(request)]
    return min(states, key=lambda state: (state.stayed is not None, bool(state.stayed)))


def _part_is_unclear(judged: Judged[PartMovement]) -> None:
    """Abstain if the part was not found. A key that is off then claims nothing about this model."""
    request = judged.sources.request
    if _deciding_state(request, judged.evidence).stayed is None:
        claims_something = request or BATCH_NORM_PART.fullmatch(judged.evidence.part)
        raise (Unobserved if claims_something else NotApplicable)(judged.outcome.observed)


def _part_may_have_been_thawed(judged: Judged[PartMovement]) -> None:
    if judged.sources.request:
        abstain_if_thawed(judged.sources, judged.outcome.observed)


def _word_may_mean_another_part(judged: Judged[PartMovement]) -> None:
    """Abstain if a part that was to train stayed, but was found only under another name than the key's."""
    movement, word = judged.evidence
    if not judged.sources.request and not BATCH_NORM_PART.fullmatch(word):
        part = part_named(word, movement.tensors)
        if part and not part.by_name:
            raise Unobserved(f"{judged.outcome.observed}, but {word!r} may stand for another part")


def _something_else_froze_the_part(judged: Judged[PartMovement]) -> None:
    if not judged.sources.request:
        has_lora = any(map(is_lora, judged.evidence.movement.tensors))
        if cause := "LoRA" if has_lora else other_key(judged.sources, FREEZES):
            raise Unobserved(f"{judged.outcome.observed}, which {cause} may explain")


def _buffers_changed(judged: Judged[PartMovement]) -> None:
    if request := judged.sources.request:
        movement = judged.evidence.movement
        states = [_state_of_part_to_freeze(word, movement) for word in judged.evidence.words(request)]
        modules = (module for state in states for module in state.modules)
        abstain_if_buffers_changed(judged, movement.state, modules)


class Frozen(Check[PartMovement], frozen=True):
    """The tensors of `part` stayed if the configured value is true, and some moved if it is false.

    The part is found by its name or by a usual other one, as `language_model` for `llm`. A backbone with no
    such name is all but the head. Where no part fits, the freeze is still contradicted if nothing was frozen.
    A part whose buffers changed is not confirmed. With no `part`, the configured value names the parts.
    """

    id = "frozen"
    rules_out = "A `freeze_...` key that froze nothing, or not its part."
    cannot_see = "A part outside the trained model, and one that only computed features before the training."
    next_step = "Call `requires_grad_(False)` on that part before the optimizer is built."
    excuses = (
        _part_is_unclear,
        _part_may_have_been_thawed,
        _word_may_mean_another_part,
        _something_else_froze_the_part,
    )
    doubts = (_buffers_changed,)

    part: str

    def gather(self, sources: Sources) -> PartMovement:
        tensors = trained_tensors(sources)
        # A part that is to train is judged by its parameters alone, whatever became of the buffers.
        needs_state = (
            sources.request or BATCH_NORM_PART.fullmatch(self.part) or not part_named(self.part, tensors)
        )
        state = frozen_state(sources) if needs_state else FrozenState([], [])
        return PartMovement(Movement(tensors, state), self.part)

    def judge(self, request: Any, evidence: PartMovement) -> Outcome:
        state = _deciding_state(request, evidence)
        return Outcome(state.stayed == bool(request), state.observed)

    def failures(self, request: Any, evidence: PartMovement) -> Iterable[Failure]:
        tensors, state = evidence.movement
        if request:
            in_train_mode = replace(state, moved=[*state.moved, *state.statistics])
            unfrozen = evidence._replace(movement=Movement(tensors, in_train_mode).if_trained(tensors))
            for word in evidence.words(request):
                yield Failure("a key that was ignored", [word], unfrozen)
        else:
            part = part_named(evidence.part, tensors)
            frozen = Movement(tensors, replace(state, moved=[])).if_frozen(part.tensors if part else tensors)
            yield Failure("a key that was ignored", request, evidence._replace(movement=frozen))
