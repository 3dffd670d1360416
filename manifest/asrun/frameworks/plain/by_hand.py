"""Training with no optimizer: a step is a change of the parameters that follows a backward pass.

The change is found afterwards, at the next backward pass, a save or the exit. Until there is one, no training
begins, so that saliency maps and adversarial examples leave no trace.
"""

import weakref
from typing import Any

import torch

from asrun.frameworks.plain import trainings
from asrun.instrument.evidence import guarded
from asrun.instrument.modules import model_among_modules
from asrun.instrument.probe import EARLY_STEPS, EARLY_VERDICT, FIRST_STEPS
from asrun.instrument.session import SESSION
from asrun.instrument.tensors import checksum, is_whole, sampled
from asrun.instrument.training import Training
from asrun.probes.compute.graphs import leaves_under
from asrun.probes.data import loaders
from asrun.probes.optimizer import updates
from asrun.probes.weights.parameters import tracker_of
from asrun_schema.probe_evidence.base import STEPS
from asrun_schema.probe_evidence.optimizer import Gradient
from asrun_schema.probe_evidence.updates import AppliedRates

_MOST_CANDIDATES = 100
"""Each costs a pass over the weights, and an attack makes a new one at every turn."""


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
        """The loss may also reach another network, and a later batch other branches of this one."""
        self._all = {id(p): weakref.ref(p) for p in model.parameters()}
        self.watched = [p for p in self.watched if id(p) in self._all]

    def reached_by(self, losses: list[Any]) -> bool:
        return any(id(leaf) in self._all and self._all[id(leaf)]() is leaf for leaf in leaves_under(losses))

    def moves(self) -> list[updates.Move]:
        moves = self.pending.moves() if self.pending else []
        self.pending = None if moves else self.pending
        return moves


class _Candidate(_Parameters):
    """Parameters that have had gradients, and have not yet moved."""

    def __init__(self, parameters: list[Any]) -> None:
        super().__init__(parameters)
        values = zip(parameters, sampled(parameters), strict=True)
        self.initial = {id(p): (sample, checksum(p)) for p, sample in values}
        self.passes = 0
        self.batch: loaders.Taken | None = None

    def before_backward(self) -> None:
        self.passes += 1
        self.batch = loaders.take()

    def after_backward(self) -> None:
        self.pending = updates.PendingUpdate(self.watched, [])


class _Loop:
    """A training whose first update has been seen."""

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
        training.initial_values, parameters.initial = parameters.initial, {}
        training.start(model, modules)
        if model is not None:
            parameters.narrow_to(model)
            weakref.finalize(model, settle).atexit = False
        trainings.feed(training, parameters.batch)
        training.backward_passes, parameters.batch = parameters.passes, None
        self._end_step(moves, None)
        training.before_update(parameters, has_gradients=False)
        self._updating = True

    def before_backward(self, losses: list[Any]) -> None:
        trainings.feed(self.training, loaders.take())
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

    def report(self) -> None:
        self._rates.report()


_candidate: _Candidate | None = None
_loop: _Loop | None = None
_steps_told = _candidates = 0


def _under_way() -> _Loop | None:
    return _loop if _loop and _loop.training is SESSION.active() else None


def _trainable(losses: list[Any]) -> list[Any]:
    """A model's parameters, or else bare tensors. One bare tensor alone is an input that is being changed."""
    leaves = [leaf for leaf in leaves_under(losses) if is_whole(leaf) and leaf.numel()]
    parameters = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
    return parameters or (leaves if len(leaves) > 1 else [])


def before_backward(losses: list[Any]) -> _Loop | _Candidate | None:
    """Returns what to tell when the pass has succeeded."""
    global _candidate, _candidates
    settle()
    if (loop := _under_way()) and loop.parameters.reached_by(losses):
        _candidate = None
        loop.before_backward(losses)
        return loop
    if loop:
        loop.alternates |= loop.training.steps < FIRST_STEPS and loop.training.model() is not None
    if (loop and loop.alternates) or (SESSION.latest and not loop):
        return None
    if not (_candidate and _candidate.reached_by(losses)):
        found = _trainable(losses) if _candidates < _MOST_CANDIDATES else []
        _candidate, _candidates = _Candidate(found) if found else None, _candidates + bool(found)
    if _candidate:
        _candidate.before_backward()
    return _candidate


def settle() -> None:
    """Count the update that has happened since the last backward pass, if one has."""
    global _candidate
    with guarded(STEPS):
        if loop := _under_way():
            loop.settle()
        if _candidate and (moves := _candidate.moves()):
            candidate, _candidate = _candidate, None
            _begin_if_trained(candidate, [move for move in moves if move.change.any()])


def _begin_if_trained(candidate: _Candidate, moves: list[updates.Move]) -> None:
    global _loop, _steps_told
    following = [move.parameter for move in moves if move.follows_gradient()]
    if not following or 2 * len(following) < len(moves):
        return
    model, modules = model_among_modules(following)
    if model is None and len(following) < 2:
        return
    if earlier := _under_way():
        if not trainings.is_another_trial(model, earlier.training):
            return
        earlier.report()
    if training := trainings.begin_next(earlier.training) if earlier else SESSION.begin("plain"):
        _loop, _steps_told = _Loop(training, candidate, model, modules, moves), 0


def between_steps() -> None:
    """It raises `SystemExit` under `--fail-fast`, so it is not called from a save."""
    global _steps_told
    if (loop := _under_way()) and _steps_told != loop.training.steps:
        _steps_told = loop.training.steps
        if _steps_told >= EARLY_VERDICT:
            loop.training.between_steps()


def finish() -> None:
    """The process ends, or an optimizer takes over."""
    global _candidate, _loop
    settle()
    if loop := _under_way():
        loop.report()
    _candidate = _loop = None
