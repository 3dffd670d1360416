"""Holds what the tests of properties are given: the first steps of the training."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from asrun.ablate.messages import Design
from asrun.instrument.probe import TrainingState
from asrun.rehearse.results import DoesNotApply
from asrun.rehearse.trial.loading import Rounds
from asrun.rehearse.trial.module_calls import Observer
from asrun.rehearse.trial.predictions import BackwardPass, Scene
from asrun.rehearse.trial.replays import name_in

Kind = TypeVar("Kind", bound="Watch")


class Watch(Observer):
    """Watches the script's own steps for one test. Override what it needs."""

    def install(self, folder: str) -> None:
        """torch has been imported, in this process or in a worker. `folder` is the trial's own."""

    def before_backward(self, run: "Run", losses: list[Any]) -> None:
        """A backward pass of the training is about to run."""

    def after_backward(self, run: "Run") -> None:
        """A backward pass of the training has run."""

    def before_update(self, run: "Run", optimizer: Any) -> None:
        """The gradients of an update are in place."""

    def after_step(self, run: "Run") -> None:
        """A step is complete."""


class Unshared(NamedTuple):
    """Stands for the share of a test that a rank could not give."""

    reason: Exception


@dataclass(eq=False)
class Run:
    """The first steps of a training."""

    training: TrainingState
    rounds: Rounds
    watches: list[Watch]
    passes: list[BackwardPass] = field(default_factory=list)
    """The latest backward passes, the last first."""
    design: Design = field(default_factory=Design)
    shared: dict[object, Any] = field(default_factory=dict)
    """What several tests work out from the same replays, and what each rank gave for a test."""

    def watch(self, kind: type[Kind]) -> Kind:
        found = next(each for each in self.watches if isinstance(each, kind))
        found.require_whole()
        return found

    def of_ranks(self, test: str) -> list[Any]:
        """Return each rank's share of a test."""
        for share in self.shared[test]:
            if isinstance(share, Unshared):
                raise share.reason
        return list(self.shared[test])

    def scenes(self) -> list[Scene]:
        """List the model's latest calls that a loss was computed from, the last first."""
        for each in self.passes:
            if each.failure:
                raise each.failure
        if found := [scene for each in self.passes for scene in each.scenes if scene.predictions]:
            return found
        raise DoesNotApply("no loss was seen to come from a call of a module")

    def loader(self) -> Any:
        """Return the loader that the training began with."""
        if not self.rounds.trained_on:
            raise DoesNotApply("the training has no DataLoader")
        return self.rounds.trained_on[0].loader

    def name_of(self, module: Any, outermost: Any) -> str | None:
        model = self.training.model()
        is_inside = model is not None and any(each is outermost for each in model.modules())
        return name_in(model if is_inside else outermost, module)
