"""Matrices that are trained beside the main model: a GAN's other network, or a head in its own module."""

import weakref
from typing import Any

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Probe, TrainingState
from asrun.instrument.tensors import is_whole, parameters_of, samples_of
from asrun_schema.probe_evidence.weights import OtherMatrix, OtherNetworks

_MOST_MATRICES = 2000


class OtherNetworksProbe(Probe):
    """Holds them weakly, and so looks at every save: they may be gone when the training ends."""

    evidence = (OtherNetworks,)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._watched: list[tuple[weakref.ref[Any], OtherMatrix]] = []

    def on_optimizer(self, optimizer: Any) -> None:
        if (model := self.training.model()) is None:
            return
        known = {*map(id, model.parameters()), *(id(held()) for held, _ in self._watched)}
        new = [p for p in parameters_of(optimizer) if id(p) not in known and p.ndim > 1 and is_whole(p)]
        new = new[: _MOST_MATRICES - len(self._watched)]
        for p, sample in zip(new, samples_of(new), strict=True):
            self._watched.append((weakref.ref(p), OtherMatrix(list(p.shape), sample, sample, sample)))

    def _now(self) -> list[tuple[OtherMatrix, str]]:
        alive = [(p, matrix) for held, matrix in self._watched if (p := held()) is not None and is_whole(p)]
        return list(zip((matrix for _, matrix in alive), samples_of(p for p, _ in alive), strict=True))

    def on_save(self) -> None:
        for matrix, sample in self._now():
            matrix.at_save = matrix.after = sample

    def on_final_weights(self) -> None:
        for matrix, sample in self._now():
            matrix.after = sample
        if self._watched:
            emit(OtherNetworks([matrix for _, matrix in self._watched]), "the optimizers' parameters")
