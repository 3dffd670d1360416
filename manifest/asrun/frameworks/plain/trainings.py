"""Where a plain loop's epochs begin, and where it goes on to another model, as for the next fold."""

import weakref
from typing import TYPE_CHECKING, Any

from asrun.instrument.session import SESSION
from asrun.probes.compute.graphs import leaves_under
from asrun.probes.data.loaders import Taken
from asrun_schema.probe_evidence.training import Ending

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


def has_candidate() -> bool:
    """Whether a new optimizer may be about to begin another training."""
    return _candidate is not None


def beginning_anew(current: "Training", losses: list[Any]) -> Any:
    """The new optimizer, if this backward pass trains only its parameters, in place of the earlier ones.

    An optimizer beside the main one, as for a linear probe, holds other shapes while the main one lives on.
    """
    global _candidate, _looks
    if _candidate is None:
        return None
    from asrun.instrument.tensors import parameters_of

    optimizer, _looks = _candidate(), _looks + 1
    if optimizer is None or _looks > _MOST_LOOKS:
        _candidate = None
        return None
    new, model = parameters_of(optimizer), current.model()
    earlier = [parameters_of(each) for each in current.optimizers() if each is not optimizer]
    old = {id(p) for held in [*earlier, () if model is None else model.parameters()] for p in held}
    reached = set(map(id, leaves_under(losses)))
    if reached & old or reached.isdisjoint(map(id, new)):
        return None
    if earlier and not any(_is_like(new, held) for held in earlier):
        return None
    _candidate = None
    return optimizer


def _is_like(new: list[Any], old: list[Any]) -> bool:
    """The trials of a search may differ in their widths."""
    return [p.ndim for p in new] == [p.ndim for p in old]


def is_another_trial(model: Any, current: "Training") -> bool:
    """For a model that is updated by hand: the earlier one is gone, or is like it."""
    if model is None or (earlier := current.model()) is None:
        return model is not None
    return _is_like(list(model.parameters()), list(earlier.parameters()))


def begin_next(current: "Training") -> "Training | None":
    global _trainings
    if _trainings >= _MOST_TRAININGS:
        return None
    _trainings += 1
    current.end(ending_of(current))
    following = SESSION.begin("plain")
    following.judged_early = False  # It may be a trial that is thrown away.
    return following


def ending_of(current: "Training") -> Ending:
    cut_short = current.loader is not None and current.loader.exhausted < current.loader.epochs
    return Ending(stopped_early=cut_short, epochs=current.epoch or None)


def feed(current: "Training", taken: Taken | None) -> None:
    """A backward pass belongs to the batch that was fetched last, and its step began with that fetch."""
    if taken:
        loader, batch, alone = taken
        current.mixed_batches += not alone
        if loader is not current.loader or loader.trained_epoch != loader.epochs:
            loader.trained_epoch = loader.epochs
            current.begin_epoch(loader)
        current.feed(batch, loader.fetched_at)
