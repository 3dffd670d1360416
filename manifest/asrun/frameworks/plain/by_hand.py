"""Follows a training with no optimizer, where a step is a change of the parameters after a backward pass.

The change is found afterwards, at the next backward pass, a save or the exit. Until there is one, no training
begins, so that saliency maps and adversarial examples leave no trace.
"""

import weakref
from typing import Any

import torch

from asrun.frameworks.plain.trainings import PlainTrainings, is_another_trial
from asrun.instrument.evidence import guarded
from asrun.instrument.modules import model_among_modules
from asrun.instrument.probe import EARLY_STEPS, EARLY_VERDICT, FIRST_STEPS
from asrun.instrument.session import SESSION, Watcher
from asrun.instrument.tensors import checksum, is_whole, sampled
from asrun.instrument.training import Training
from asrun.probes.compute.graphs import leaves_under
from asrun.probes.data.loader_use import LoaderUse
from asrun.probes.data.loaders import Loaders
from asrun.probes.optimizer import updates
from asrun.probes.weights.parameters import tracker_of
from asrun_schema.probe_evidence.base import STEPS
from asrun_schema.probe_evidence.optimizer import Gradient
from asrun_schema.probe_evidence.updates import AppliedRates

_MOST_CANDIDATES = 100
"""Each candidate costs a pass over the weights, and an adversarial attack makes one at every iteration."""


class _Parameters:
    """Stands in for the optimizer. It keeps only the few watched parameters alive."""

    def __init__(self, parameters: list[Any]) -> None:
        self.defaults: dict[str, Any] = {}
        self.state: dict[Any, Any] = {}
        self._all = {id(p): weakref.ref(p) for p in parameters}
        self.watched = updates.few_of(parameters)
        self.pending: updates.PendingUpdate | None = None

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [{"params": self.alive()}]

    def alive(self) -> list[Any]:
        return [p for held in self._all.values() if (p := held()) is not None]

    def narrow_to(self, model: Any) -> None:
        """Take the model's parameters in place of those that the first loss reached.

        That loss may also have reached another network, and a later batch may reach other branches.
        """
        self._all = {id(p): weakref.ref(p) for p in model.parameters()}
        self.watched = [p for p in self.watched if id(p) in self._all]

    def reached_by(self, losses: list[Any]) -> bool:
        return any(id(leaf) in self._all and self._all[id(leaf)]() is leaf for leaf in leaves_under(losses))

    def moves(self) -> list[updates.Move]:
        """Return how the watched parameters have moved since the last backward pass, once for each update."""
        moves = self.pending.moves() if self.pending else []
        self.pending = None if moves else self.pending
        return moves


class _Candidate(_Parameters):
    """Holds parameters that have had gradients, and begin a training if they move."""

    def __init__(self, parameters: list[Any]) -> None:
        super().__init__(parameters)
        values = zip(parameters, sampled(parameters), strict=True)
        self.initial = {id(p): (sample, checksum(p)) for p, sample in values}
        self.passes = 0
        self.loader: LoaderUse | None = None
        self.batch: Any = None
        """The batch of the last backward pass, if it came from `loader`."""

    def before_backward(self) -> None:
        self.passes += 1
        self.loader = SESSION.watcher(Loaders).with_next_batch()
        self.batch = self.loader.pending.popleft() if self.loader else None

    def after_backward(self) -> None:
        self.pending = updates.PendingUpdate(self.watched, [])


class _Loop:
    """Reports the passes and updates of a training whose first update has been seen."""

    def __init__(
        self,
        training: Training,
        parameters: _Candidate,
        model: Any,
        modules: list[Any],
        moves: list[updates.Move],
    ) -> None:
        self.training, self.parameters, self._rates = training, parameters, updates.RateMeter()
        self.alternates = False
        """Whether other parameters are trained in turn with these, as in a GAN."""
        self._steps_judged = 0
        training.initial_values, parameters.initial = parameters.initial, {}
        training.start(model, modules)
        if model is not None:
            parameters.narrow_to(model)
            weakref.finalize(model, SESSION.settle).atexit = False
        if parameters.loader:
            parameters.loader.feed(training, parameters.batch)
        training.backward_passes, parameters.loader, parameters.batch = parameters.passes, None, None
        self._end_step(moves, None)
        training.before_update(parameters, has_gradients=False)
        self._updating = True

    def before_backward(self, losses: list[Any]) -> None:
        if loader := SESSION.watcher(Loaders).with_next_batch():
            loader.feed(self.training, loader.pending.popleft())
        self.training.before_backward(losses)

    def after_backward(self) -> None:
        training, parameters = self.training, self.parameters
        training.after_backward()
        if not self._updating:
            self._updating = True
            training.before_update(parameters, has_gradients=False)
        measured = parameters.alive() if training.samples_this_step else []
        if measured and (tracker := tracker_of(training)):
            tracker.note(measured, training.steps < EARLY_STEPS)
        parameters.pending = updates.PendingUpdate(parameters.watched, measured)

    def settle(self) -> None:
        pending = self.parameters.pending
        if pending and (moves := self.parameters.moves()):
            self._updating = False
            self.training.after_update(self.parameters, had_gradients=True)
            self._end_step(moves, pending.gradient)

    def _end_step(self, moves: list[updates.Move], gradient: Any) -> None:
        with guarded(AppliedRates, Gradient):
            self._rates.add(moves, gradient)
            if self.training.samples_this_step:
                self._rates.report()
        self.training.end_step(timed_by_hand=self.training.log.step is not None)

    def between_steps(self) -> None:
        if self._steps_judged != self.training.steps:
            self._steps_judged = self.training.steps
            if self._steps_judged >= EARLY_VERDICT:
                self.training.between_steps()

    def report(self) -> None:
        self._rates.report()


def _trainable(losses: list[Any]) -> list[Any]:
    """List the parameters that the losses reach, or else the bare tensors.

    One bare tensor alone is an input that is being changed, and not a model.
    """
    leaves = [leaf for leaf in leaves_under(losses) if is_whole(leaf) and leaf.numel()]
    parameters = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
    return parameters or (leaves if len(leaves) > 1 else [])


class UpdatesByHand(Watcher):
    """Watches the parameters that get gradients, and begins a training when they move along them."""

    def __init__(self) -> None:
        self._candidate: _Candidate | None = None
        self._candidates = 0
        self._loop: _Loop | None = None

    def _under_way(self) -> _Loop | None:
        return self._loop if self._loop and self._loop.training is SESSION.active() else None

    def before_backward(self, losses: list[Any]) -> _Loop | _Candidate | None:
        """Report a backward pass, and return what must be told if it succeeds."""
        self.settle()
        if (loop := self._under_way()) and loop.parameters.reached_by(losses):
            self._candidate = None
            loop.before_backward(losses)
            return loop
        if loop:
            loop.alternates |= loop.training.steps < FIRST_STEPS and loop.training.model() is not None
        if (loop and loop.alternates) or (SESSION.latest and not loop):
            return None
        if not (self._candidate and self._candidate.reached_by(losses)):
            found = _trainable(losses) if self._candidates < _MOST_CANDIDATES else []
            self._candidate = _Candidate(found) if found else None
            self._candidates += bool(found)
        if self._candidate:
            self._candidate.before_backward()
        return self._candidate

    def settle(self) -> None:
        """Count the update that has happened since the last backward pass, if one has."""
        with guarded(STEPS):
            if loop := self._under_way():
                loop.settle()
            if self._candidate and (moves := self._candidate.moves()):
                candidate, self._candidate = self._candidate, None
                self._begin_if_trained(candidate, [move for move in moves if move.change.any()])

    def _begin_if_trained(self, candidate: _Candidate, moves: list[updates.Move]) -> None:
        following = [move.parameter for move in moves if move.follows_gradient()]
        if not following or 2 * len(following) < len(moves):
            return
        model, modules = model_among_modules(following)
        if model is None and len(following) < 2:
            return
        if earlier := self._under_way():
            if not is_another_trial(model, earlier.training):
                return
            earlier.report()
            training = SESSION.watcher(PlainTrainings).begin_next(earlier.training)
        else:
            training = SESSION.begin("plain")
        if training:
            self._loop = _Loop(training, candidate, model, modules, moves)

    def between_steps(self) -> None:
        """Give the early verdict if it is due. A save must not call this, as it may raise `SystemExit`."""
        if loop := self._under_way():
            loop.between_steps()

    def finish(self) -> None:
        """Count the last update and stop watching, because the process ends or an optimizer takes over."""
        self.settle()
        if loop := self._under_way():
            loop.report()
        self._candidate = self._loop = None
