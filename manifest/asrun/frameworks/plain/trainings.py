"""Finds where a plain loop goes on to train another model, as it does for the next fold or trial."""

import weakref
from typing import TYPE_CHECKING, Any

from asrun.instrument.evidence import evidence_missing
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.compute.graphs import leaves_under
from asrun.probes.files.saving import Saves
from asrun.probes.weights.state_dicts import StateDicts
from asrun_schema.probe_evidence.checksums import Checksums
from asrun_schema.probe_evidence.training import Ending

if TYPE_CHECKING:
    from asrun.instrument.training import Training

_MANY_TRAININGS = 100
"""Federated and meta-learning loops build an optimizer for every client or task, without end. Past this many,
a training is a launch of its own only if the one before it saved."""
_COUNTED_AS_ONE = (
    f"the command ran over {_MANY_TRAININGS} trainings, and those that saved nothing count as one"
)
_MOST_LOOKS = 8


class PlainTrainings(Watcher):
    """Decides when one training of a plain loop ends and the next begins."""

    def __init__(self) -> None:
        self.candidate: weakref.ref[Any] | None = None
        """An optimizer that was built during a training, and so may be about to begin another."""
        self._looks = 0
        """The backward passes since the candidate was built."""
        self._count = 1

    def note_built(self, optimizer: Any) -> None:
        """Make a new optimizer the candidate. Of several built together, the first stands for all."""
        current = SESSION.active()
        if current is None or not current.steps or current.runs_loop:
            return
        if self.candidate is None or self.candidate() is None or self._looks:
            self.candidate, self._looks = weakref.ref(optimizer), 0

    def replacing_optimizer(self, current: "Training", losses: list[Any]) -> Any:
        """Return the candidate if this backward pass trains its parameters and none of the earlier ones.

        An optimizer beside the main one, as for a linear probe, replaces nothing. It is told apart by its
        other shapes, while the main one is still alive.
        """
        from asrun.instrument.tensors import parameters_of

        optimizer = self.candidate() if self.candidate else None
        self._looks += 1
        if optimizer is None or self._looks > _MOST_LOOKS:
            self.candidate = None
            return None
        new, model = parameters_of(optimizer), current.model()
        earlier = [parameters_of(each) for each in current.optimizers() if each is not optimizer]
        old = {id(p) for held in [*earlier, () if model is None else model.parameters()] for p in held}
        reached = set(map(id, leaves_under(losses)))
        if reached & old or reached.isdisjoint(map(id, new)):
            return None
        if earlier and not any(_is_like(new, held) for held in earlier):
            return None
        self.candidate = None
        return optimizer

    def begin_next(self, current: "Training") -> "Training | None":
        """End the current training and begin another. Return None if the two have to count as one."""
        SESSION.watcher(StateDicts).forget_finished(current.log.steps_done)
        if self._count >= _MANY_TRAININGS and SESSION.watcher(Saves).last_saved is not current.log:
            evidence_missing([Checksums], _COUNTED_AS_ONE)
            return None
        self._count += 1
        current.end(ending_of(current))
        following = SESSION.begin("plain")
        following.judged_early = False  # It may be a trial that is thrown away.
        return following


def _is_like(new: list[Any], old: list[Any]) -> bool:
    """Compare two lists of parameters by their dimensions, since a search's trials may differ in width."""
    return [p.ndim for p in new] == [p.ndim for p in old]


def is_another_trial(model: Any, current: "Training") -> bool:
    """Tell whether a model that is updated by hand replaces the current one, which is gone or is like it."""
    if model is None or (earlier := current.model()) is None:
        return model is not None
    return _is_like(list(model.parameters()), list(earlier.parameters()))


def ending_of(training: "Training") -> Ending:
    """Describe the end of a plain loop. It stopped early if it left its loader in the middle of an epoch."""
    cut_short = training.loader is not None and not training.loader.has_run_out()
    # Gradients that are taken after the last step, as for a saliency map, train nothing.
    is_trial = training.is_epoch_without_update() and not training.steps_span_epochs
    return Ending(stopped_early=cut_short, epochs=training.epoch - is_trial or None)
