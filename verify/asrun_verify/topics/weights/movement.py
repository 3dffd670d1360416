"""The evidence and the reasons to abstain that the checks of a freeze share."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.adapter import FrozenState
from asrun_schema.probe_evidence.weights import Parameter, Weights
from asrun_schema.values import unpack
from asrun_verify.checks.base import Judged
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.settings.naming.related import THAWS
from asrun_verify.tensors.live.states import live_states
from asrun_verify.tensors.trained_model import is_later_stage, is_lora
from asrun_verify.topics.weights.model_parts import held_tensors, was_held
from asrun_verify.topics.weights.trained import HALF_PRECISION, never_updated
from asrun_verify.values.patterns import Pattern
from asrun_verify.values.wording import counted, listed


class Movement(NamedTuple):
    """Which of the live model's parameters and buffers changed during the training."""

    tensors: list[Parameter]
    state: FrozenState

    def without_lora(self) -> list[Parameter]:
        return [tensor for tensor in self.tensors if not is_lora(tensor)]

    def nothing_frozen(self, word: str = "") -> bool:
        """Tell whether nothing in the process was frozen, so that no part was, whatever it is called."""
        return self.state.elsewhere is False and not held_tensors(self.tensors, word)

    def if_trained(self, part: list[Parameter]) -> "Movement":
        """Return what the probes would have seen if these tensors had been trained."""
        names = {tensor.name for tensor in part}
        return self._replace(tensors=[_trained(t) if t.name in names else t for t in self.tensors])

    def if_frozen(self, part: list[Parameter]) -> "Movement":
        """Return what the probes would have seen if these tensors had been frozen."""
        names = {tensor.name for tensor in part}
        tensors = [replace(never_updated(t), role="") if t.name in names else t for t in self.tensors]
        return self._replace(tensors=tensors)


def _trained(tensor: Parameter) -> Parameter:
    """Train a tensor. A half-precision vector that stayed under real updates would stay again."""
    if tensor.moved or (tensor.dtype in HALF_PRECISION and not was_held(tensor)):
        return tensor
    return replace(tensor, role="togn", moved=1.0, after=f"{tensor.before}-moved")


def trained_tensors(sources: Sources) -> list[Parameter]:
    """Return the live model's parameters. Raises `Unobserved` if none moved, since all then look frozen."""
    tensors = probes.latest(sources, Weights).tensors
    if not any(tensor.moved for tensor in tensors):
        raise Unobserved("no tensor moved, frozen or not")
    return tensors


def frozen_state(sources: Sources) -> FrozenState:
    """Return what was seen of the buffers. It is empty for a record from before there was such a probe."""
    sources.gap = sources.gap or sources.context.record.trouble(FrozenState.name)
    return (probes.maybe(sources, FrozenState) or [FrozenState([], [])])[-1]


def stayed(tensors: list[Parameter]) -> bool:
    return not any(tensor.moved for tensor in tensors)


def other_key(sources: Sources, pattern: Pattern) -> str | None:
    """Name another key that is switched on and whose name matches."""
    others = (f for f in sources.context.fields if f.name != sources.field.name and unpack(f.value))
    return next((each.name for each in others if pattern.search(each.name.lower())), None)


def abstain_if_thawed(sources: Sources, observed: str) -> None:
    """Raise `Unobserved` if the freeze may have been meant for only a part of the training."""
    if key := other_key(sources, THAWS):
        raise Unobserved(f"{observed}, which {key} may allow")
    if is_later_stage(sources.context.record, sources.context.siblings):
        raise Unobserved(f"{observed}, but the freeze may be meant for an earlier stage")


def abstain_if_buffers_changed(judged: Judged[Any], state: FrozenState, modules: Iterable[str]) -> None:
    """Raise `Unobserved` if a buffer of these modules changed, or was not compared.

    A part whose statistics drift computes something else, although its parameters stayed.
    """
    prefixes, observed = tuple(f"{module}." for module in modules), judged.outcome.observed
    changed, compared = _by_checksums(judged.sources)
    if moved := [name for name in dict.fromkeys([*state.moved, *changed]) if name.startswith(prefixes)]:
        raise Unobserved(
            f"{observed}, but {counted(len(moved), 'buffer')} changed, as batch norm's do unless "
            f"the part is kept in eval mode: {listed(moved, 2)}"
        )
    if unknown := [name for name in state.unsampled if name.startswith(prefixes) and name not in compared]:
        what = counted(len(unknown), "large buffer")
        raise Unobserved(f"{observed}, but {what} could not be compared: {listed(unknown, 2)}")


def _by_checksums(sources: Sources) -> tuple[list[str], set[str]]:
    """Name the buffers of which any element changed, and the tensors that were compared in every element."""
    try:
        live = live_states(sources.context.record)
    except Unobserved:
        return [], set()
    last = live.states[0].sums.keys() - live.cast_buffers
    return sorted(live.moved_buffers & last), last
