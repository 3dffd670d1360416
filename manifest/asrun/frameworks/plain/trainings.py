"""Tells where a plain loop begins to train another model, as for the next fold or trial."""

import weakref
from typing import TYPE_CHECKING, Any

from asrun.instrument.session import SESSION

if TYPE_CHECKING:
    from asrun.instrument.training import Training

_MOST_TRAININGS = 32
"""Federated and meta-learning loops build an optimizer for every client or task, without end."""
_MOST_LOOKS = 8
_candidate: "weakref.ref[Any] | None" = None
_looks = 0
_trainings = 1


def note_built(optimizer: Any) -> None:
    """Of several that are built together, as for a GAN, the first stands for all."""
    global _candidate, _looks
    current = SESSION.active()
    has_one = _candidate and _candidate() is not None and not _looks
    if current and current.steps and not current.runs_loop and _trainings < _MOST_TRAININGS and not has_one:
        _candidate, _looks = weakref.ref(optimizer), 0


def begins_anew(current: "Training", losses: list[Any]) -> bool:
    """Whether this backward pass trains only a new optimizer's parameters, in place of the earlier ones.

    An optimizer beside the main one, as for a linear probe, holds other shapes while the main one lives on.
    """
    global _candidate, _looks, _trainings
    if _candidate is None:
        return False
    from asrun.instrument.tensors import parameters_of

    optimizer, _looks = _candidate(), _looks + 1
    if optimizer is None or _looks > _MOST_LOOKS:
        _candidate = None
        return False
    new, model = parameters_of(optimizer), current.model()
    earlier = [parameters_of(each) for each in current.optimizers() if each is not optimizer]
    old = {id(p) for held in [*earlier, () if model is None else model.parameters()] for p in held}
    reached = _reached(losses)
    if reached & old or reached.isdisjoint(map(id, new)):
        return False
    if earlier and not any(_is_like(new, held) for held in earlier):
        return False
    _candidate, _trainings = None, _trainings + 1
    return True


def _is_like(new: list[Any], old: list[Any]) -> bool:
    """The trials of a search may differ in their widths."""
    return [p.ndim for p in new] == [p.ndim for p in old]


def _reached(losses: list[Any]) -> set[int]:
    """The ids of the parameters that will get a gradient."""
    nodes = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        inner = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= inner
        nodes += inner
    return {id(node.variable) for node in nodes if type(node).__name__ == "AccumulateGrad"}
