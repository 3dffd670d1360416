"""Whether what was to be frozen stayed as it was."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.adapter import FrozenState
from asrun_schema.probe_evidence.weights import Parameter, Weights
from asrun_schema.values import unpack
from asrun_verify.artifacts import lora
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.tensors.model_parts import held_tensors, is_body, is_in_head, part_named
from asrun_verify.tensors.trained_model import is_later_stage, is_lora
from asrun_verify.values.wording import counted, listed

_BATCH_NORM = re.compile(r"(backbone_)?(bn|batch_?norm)(_\w+)?|(running|norm)_stat")
_THAWS = re.compile(r"unfreez|unfrozen|thaw|free?ze\w*_(epoch|step|iter|until|update)|trainable|unlocked")
_FREEZES = re.compile(r"freeze|frozen")


class Held(NamedTuple):
    stayed: bool
    observed: str


def _other_key(sources: Sources, pattern: re.Pattern[str]) -> str | None:
    others = (f for f in sources.subject.fields if f.name != sources.field.name and unpack(f.value))
    return next((each.name for each in others if pattern.search(each.name.lower())), None)


def _state(sources: Sources) -> FrozenState:
    """Records from before there was such a probe have none."""
    sources.gap = sources.gap or sources.subject.record.trouble(FrozenState.name)
    return (probes.maybe(sources, FrozenState) or [FrozenState([], [])])[-1]


def _tensors(sources: Sources) -> list[Parameter]:
    tensors = probes.latest(sources, Weights).tensors
    if not any(tensor.moved for tensor in tensors):
        raise Unobserved("no tensor moved, frozen or not")
    return tensors


def _note_buffers(sources: Sources, modules: Iterable[str]) -> None:
    """A part whose statistics drift computes something else, although its parameters stayed."""
    prefixes = tuple(f"{module}." for module in modules)
    if moved := [name for name in _state(sources).moved if name.startswith(prefixes)]:
        sources.gap = (
            f"{counted(len(moved), 'buffer')} changed, as batch norm's do unless the part is kept in eval "
            f"mode: {listed(moved, 2)}"
        )


def _unless_thawed(sources: Sources, observed: str) -> None:
    if key := _other_key(sources, _THAWS):
        raise Unobserved(f"{observed}, which {key} may allow")
    if is_later_stage(sources.subject.record, sources.subject.siblings):
        raise Unobserved(f"{observed}, but the freeze may be meant for an earlier stage")


def _nothing_frozen(sources: Sources, tensors: list[Parameter], word: str = "") -> bool:
    """Whatever the part is called, it was not frozen if nothing in the process was."""
    states = probes.maybe(sources, FrozenState)
    return bool(states) and states[-1].elsewhere is False and not held_tensors(tensors, word)


def _held(tensors: list[Parameter]) -> Held:
    moved = [tensor for tensor in tensors if tensor.moved]
    shown, verb = moved or tensors, "moved" if moved else "stayed"
    return Held(not moved, f"{counted(len(shown), 'tensor')} {verb}: {listed((t.name for t in shown), 2)}")


class Frozen(Check[Held], frozen=True):
    """The tensors of `part` stayed if the configured value is true, and some moved if it is false.

    The part is found by its name or by a usual other one, as `language_model` for `llm`. A backbone with no
    such name is all but the head. Where no part fits, the freeze is still contradicted if nothing was frozen.
    A part whose buffers changed is not confirmed. With no `part`, the configured value names the parts.
    """

    id = "frozen"
    rules_out = "A `freeze_...` key that froze nothing, or not its part."
    cannot_see = "A part outside the trained model, and one that only computed features before the training."
    next_step = "Call `requires_grad_(False)` on that part before the optimizer is built."

    part: str

    def gather(self, sources: Sources) -> Held:
        words = lora.names_of(sources.request) or [self.part]
        tensors = _tensors(sources)
        if not sources.request:
            return _left_to_train(sources, self.part, tensors)
        found = [_kept_frozen(sources, word, tensors) for word in words]
        held = next((each for each in found if not each.stayed), found[0])
        if not held.stayed:
            _unless_thawed(sources, held.observed)
        return held

    def judge(self, request: Any, evidence: Held) -> Outcome:
        return Outcome(evidence.stayed == bool(request), evidence.observed)

    def failures(self, request: Any, evidence: Held) -> Iterable[Failure]:
        yield Failure("a key that was ignored", request, evidence._replace(stayed=not evidence.stayed))


def _statistics(sources: Sources, word: str) -> Held:
    """Freezing batch norm means eval mode. Scripts differ on whether its scale and shift train."""
    state = _state(sources)
    watched = [name for name in state.statistics if not word.startswith("backbone") or "backbone" in name]
    moved = [name for name in watched if name in state.moved]
    observed = f"{len(moved):,} of {counted(len(watched), 'running statistic')} changed"
    if not watched or (sources.request and 0 < len(moved) < len(watched)):
        raise Unobserved(observed)
    return Held(not moved, observed)


def _kept_frozen(sources: Sources, word: str, tensors: list[Parameter]) -> Held:
    if _BATCH_NORM.fullmatch(word):
        return _statistics(sources, word)
    own = tensors if "lora" in word else [tensor for tensor in tensors if not is_lora(tensor)]
    part = part_named(word, own) if word else None
    inside = [tensor for place in part.places for tensor in place] if part else []
    body = [tensor for tensor in own if not is_in_head(tensor)]
    if not inside and is_body(word) and 0 < len(body) < len(own) and _held(body).stayed:
        inside = body
    if inside and _held(inside).stayed:
        _note_buffers(sources, _modules_of(inside, own))
        return _held(inside)
    if part and part.by_name and not any(_held(place).stayed for place in part.places):
        return _held(inside)
    if _nothing_frozen(sources, tensors, word):
        return Held(False, f"nothing frozen: {_held(inside or tensors).observed}")
    if part and not held_tensors(inside, word) and not _state(sources).elsewhere and not is_body(word):
        return _held(inside)
    raise Unobserved(f"asrun cannot tell which of the model's tensors {word or 'the key'!r} stands for")


def _modules_of(inside: list[Parameter], every: list[Parameter]) -> set[str]:
    """Those that hold only these tensors. A layer with buffers may have no parameter of its own."""

    def above(tensors: Iterable[Parameter]) -> set[str]:
        return {t.name[: dot.start()] for t in tensors for dot in re.finditer(r"\.", t.name)}

    names = {tensor.name for tensor in inside}
    return above(inside) - above(tensor for tensor in every if tensor.name not in names)


def _left_to_train(sources: Sources, word: str, tensors: list[Parameter]) -> Held:
    if _BATCH_NORM.fullmatch(word):
        held = _statistics(sources, word)
    elif part := part_named(word, tensors):
        held = _held([tensor for place in part.places for tensor in place])
        if held.stayed and not part.by_name:
            raise Unobserved(f"{held.observed}, but {word!r} may stand for another part")
    elif _nothing_frozen(sources, tensors, word):
        return Held(False, "nothing frozen")
    else:
        raise NotApplicable("no freeze is configured")
    if held.stayed and (cause := "LoRA" if any(map(is_lora, tensors)) else _other_key(sources, _FREEZES)):
        raise Unobserved(f"{held.observed}, which {cause} may explain")
    return held


class FrozenLayers(Check[list[int]], frozen=True):
    """The configured number of layers, from the first of some stack, stayed, and the next one moved."""

    id = "frozen_layers"
    rules_out = "A number of layers to freeze that froze none, or too few."
    cannot_see = "Layers that are frozen for a part of the run, or that are counted from the last."
    next_step = "Call `requires_grad_(False)` on those layers before the optimizer is built."

    def gather(self, sources: Sources) -> list[int]:
        if (asked := amount_of(sources.request)) <= 0:
            raise NotApplicable("no layer is to be frozen")
        tensors = _tensors(sources)
        stacks = stacks_of([tensor for tensor in tensors if not is_lora(tensor)])
        stayed = {name: [_held(layer).stayed for layer in layers] for name, layers in stacks.items()}
        leading = {name: [*flags, False].index(False) for name, flags in stayed.items()}
        if fitting := [name for name in stacks if leading[name] == asked]:
            frozen = [tensor for layer in stacks[fitting[0]][: leading[fitting[0]]] for tensor in layer]
            _note_buffers(sources, _modules_of(frozen, tensors))
            return [leading[fitting[0]]]
        if not _nothing_frozen(sources, tensors):
            _unless_counted_otherwise(asked, list(stayed.values()), tensors)
        _unless_thawed(sources, "fewer layers stayed")
        return list(leading.values()) or [0]

    def judge(self, request: Any, evidence: list[int]) -> Outcome:
        return Outcome(request in evidence, f"{counted(max(evidence), 'layer')} frozen, from the first")


def stacks_of(tensors: list[Parameter]) -> dict[str, list[list[Parameter]]]:
    """The numbered layers that have parameters, in order, by the module that lists them."""
    stacks: dict[str, dict[str, list[Parameter]]] = {}
    for tensor in tensors:
        if match := re.search(r"(?:^|\.)(\d{1,9})\.", tensor.name):
            stacks.setdefault(tensor.name[: match.start()], {}).setdefault(match[1], []).append(tensor)
    return {name: [layers[n] for n in sorted(layers, key=int)] for name, layers in stacks.items()}


def _unless_counted_otherwise(asked: float, stayed: list[list[bool]], tensors: list[Parameter]) -> None:
    """With several stacks, as a ResNet's stages, a script may count the model's children instead."""
    if asked >= max(map(len, stayed), default=0):
        raise Unobserved("the model's numbered layers are too few to be split there")
    layers = sum(map(sum, stayed))
    if layers >= asked or (len(stayed) > 1 and held_tensors(tensors)):
        raise Unobserved(
            f"{counted(layers, 'layer')} did not change, but the setting may count layers differently"
        )
