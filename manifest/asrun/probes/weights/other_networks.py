"""Watches matrices that train beside the main model, as in a GAN's other network or a separate head."""

import weakref
from typing import Any, NamedTuple

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Probe, TrainingState
from asrun.instrument.tensors import is_whole, parameters_of, samples_of
from asrun_schema.probe_evidence.weights import OtherMatrix, OtherNetworks


class _WatchedMatrix(NamedTuple):
    parameter: weakref.ref[Any]
    evidence: OtherMatrix


class OtherNetworksProbe(Probe):
    """Samples the optimizers' matrices that lie outside the model.

    It holds them weakly, and so samples them at every save: they may be gone when the training ends.
    """

    evidence = (OtherNetworks,)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._watched: list[_WatchedMatrix] = []
        self._matrices: list[OtherMatrix] = []
        """The evidence of all that were watched, also of those that are gone."""

    def on_optimizer(self, optimizer: Any) -> None:
        if (model := self.training.model()) is None:
            return
        self._watched = [each for each in self._watched if each.parameter() is not None]
        known = {*map(id, model.parameters()), *(id(each.parameter()) for each in self._watched)}
        new = [p for p in parameters_of(optimizer) if id(p) not in known and p.ndim > 1 and is_whole(p)]
        for p, sample in zip(new, samples_of(new), strict=True):
            matrix = OtherMatrix(list(p.shape), sample, sample, sample)
            self._matrices.append(matrix)
            self._watched.append(_WatchedMatrix(weakref.ref(p), matrix))

    def _now(self) -> list[tuple[OtherMatrix, str]]:
        """Pair the evidence of each matrix that is still alive with its present sample."""
        alive = [(p, matrix) for held, matrix in self._watched if (p := held()) is not None and is_whole(p)]
        return list(zip((matrix for _, matrix in alive), samples_of(p for p, _ in alive), strict=True))

    def on_save(self) -> None:
        for matrix, sample in self._now():
            matrix.at_save = matrix.after = sample

    def on_final_weights(self) -> None:
        for matrix, sample in self._now():
            matrix.after = sample
        if self._matrices:
            emit(OtherNetworks(self._matrices), "the optimizers' parameters")
