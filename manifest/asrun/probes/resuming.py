"""Records the state that a launch begins with and each one that it saves, so that a resume can be told."""

import hashlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from asrun.instrument.evidence import emit, evidence_missing
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun.instrument.session import SESSION
from asrun.instrument.tensors import is_whole, parameters_of, sampled, samples_of
from asrun.probes.optimizer.schedulers import Optimizers
from asrun_schema.probe_evidence.resuming import SavedState, SavedWeights, Snapshot, StartingState
from asrun_verify.artifacts import fingerprint

_MOST_OPTIMIZERS = 8
"""A federated or meta-learning loop builds optimizers without end."""
_DIGITS, _VALUES = 10, 32
_WHERE = "the weights and the optimizer"


class _Followed(NamedTuple):
    optimizer: Callable[[], Any]
    at_start: Snapshot


class ResumeProbe(Probe):
    """Looks at each optimizer before its first update, and at all of them at each save, but at no step."""

    evidence = (StartingState, SavedState, SavedWeights)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._followed: list[_Followed] = []
        self._looked_at = 0
        """The step of the last look. One checkpoint may be saved as several files."""

    def on_optimizer(self, optimizer: Any) -> None:
        if len(self._followed) == _MOST_OPTIMIZERS:
            evidence_missing(self.evidence, f"the run has more than {_MOST_OPTIMIZERS} optimizers")
            return
        parameters = self._parameters(optimizer, is_first=not self._followed)
        weights = _samples(parameters)
        for place in weights:  # An update by hand is only found after it has changed the weights.
            if initial := self.training.initial_values.get(id(parameters[place])):
                weights[place] = fingerprint.sample(initial[0])[:_DIGITS]
        self._followed.append(_Followed(weakref.ref(optimizer), _snapshot(optimizer, weights)))
        emit(StartingState(self._followed[-1].at_start), _WHERE)

    def _parameters(self, optimizer: Any, is_first: bool) -> list[Any]:
        """List an optimizer's parameters outside the model. The model's own go with the first optimizer."""
        model = self.training.model()
        own = [] if model is None else list(model.parameters())
        known = set(map(id, own))
        others = [] if optimizer is None else [p for p in parameters_of(optimizer) if id(p) not in known]
        return own + others if is_first else others

    def on_saved_tensors(self, given: list[tuple[str, Any]]) -> None:
        """Record whether a save has the trained weights, and what else could be loaded in their place."""
        optimizers = (each.optimizer() for each in self._followed)
        held = [p for index, each in enumerate(optimizers) for p in self._parameters(each, not index)]
        trained = [p for p in held if p.requires_grad and is_whole(p)]
        shapes, places = {p.shape for p in trained}, {p.data_ptr() for p in held if is_whole(p)}
        alike = {t.data_ptr(): t for _, t in given if is_whole(t) and t.shape in shapes}
        if not alike:
            return
        copies = set(_samples([t for place, t in alike.items() if place not in places]).values())
        absent = _samples([p for p in trained if p.data_ptr() not in alike]).values()
        others = copies - set(_samples(held).values()) if copies else set()
        emit(
            SavedWeights(self.training.log.steps_done, copies.issuperset(absent), sorted(others)), "the save"
        )

    def on_save(self) -> None:
        training = self.training
        if not self._followed or self._looked_at == training.steps:
            return
        self._looked_at = training.steps
        snapshots = [self._now(each) for each in self._followed]
        examples = training.examples.get(training.epoch, 0)
        ran_out = training.loader is not None and training.loader.has_run_out()
        emit(SavedState(training.log.steps_done, snapshots, training.epoch, examples, ran_out), _WHERE)

    def _now(self, followed: _Followed) -> Snapshot:
        optimizer, at_start = followed.optimizer(), followed.at_start
        weights = _samples(self._parameters(optimizer, is_first=followed is self._followed[0]))
        changed = {
            place: each for place, each in weights.items() if each != at_start.weights.get(place, each)
        }
        return Snapshot(at_start.form, changed) if optimizer is None else _snapshot(optimizer, changed)

    def on_report(self, moment: Moment) -> None:
        if moment is not Moment.STEP:
            self.on_save()


def _samples(tensors: list[Any]) -> dict[int, str]:
    places = [place for place, tensor in enumerate(tensors) if is_whole(tensor) and tensor.numel()]
    samples = samples_of(tensors[place] for place in places)
    return {place: sample[:_DIGITS] for place, sample in zip(places, samples, strict=True)}


def _snapshot(optimizer: Any, weights: dict[int, str]) -> Snapshot:
    kind = type(vars(optimizer).get("optimizer", optimizer)).__name__
    scheduled = SESSION.watcher(Optimizers).schedulers_of(optimizer).count()
    form = f"{kind} {len(parameters_of(optimizer))}"
    return Snapshot(form, weights, _state_of(optimizer), _few_values(optimizer), scheduled)


def _few_values(optimizer: Any) -> list[float]:
    trained = (p for p in parameters_of(optimizer) if p.requires_grad and is_whole(p) and p.ndim > 1)
    if (largest := max(trained, key=lambda p: p.numel(), default=None)) is None or not largest.numel():
        return []
    (values,) = sampled([largest])
    return [float(f"{value:.3g}") for value in values[:: -(-len(values) // _VALUES)].tolist()]


def _state_of(optimizer: Any) -> str | None:
    """Digest an optimizer's state, in whatever order it was filled or loaded."""
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    if not (values := [value for state in states for value in state.values() if value is not None]):
        return None
    is_sharded = not all(is_whole(p) for p in parameters_of(optimizer) if p.requires_grad)
    if is_sharded or not (samples := sorted(_samples(values).values())):
        return ""
    return hashlib.sha256("".join(samples).encode()).hexdigest()[:_DIGITS]
