"""Digests what each step of a trial does."""

import zlib
from typing import Any

from asrun.ablate.digests import measure
from asrun.ablate.messages import StageDigest
from asrun.ablate.trial.trace import Trace
from asrun.instrument.batches import Batch
from asrun.instrument.probe import Probe, TrainingState
from asrun.instrument.session import SESSION
from asrun.instrument.tensors import parameters_of
from asrun_schema.probe_evidence.experiments import Stage


class TrialProbe(Probe):
    """Digests each stage of a step, and gives the digests to the trace."""

    evidence = ()

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._trace = SESSION.watcher(Trace)
        self._stages: dict[Stage, StageDigest] = {}
        self._trained: dict[int, Any] = {}
        self._losses: list[Any] = []
        self._gradients: list[StageDigest] = []
        self._batches = 0
        self._has_measured = False

    def on_batch(self, batch: Batch) -> None:
        arrays = [array.tobytes() for part in batch.parts for array in part.arrays.values()]
        self._batches = zlib.crc32(b"".join([repr(batch.digests()).encode(), *arrays]), self._batches)

    def on_backward(self, losses: list[Any]) -> None:
        self._losses += [loss.detach().clone() for loss in losses]

    def on_optimizer(self, optimizer: Any) -> None:
        self._trained |= {id(p): p for p in parameters_of(optimizer)}
        if "initial weights" not in self._stages:
            self._stages["initial weights"] = measure([*self._trained.values(), *self._untrained(False)])

    def on_update(self, optimizer: Any) -> None:
        """Measure the gradients, unless the optimizer has yet to run the backward pass in a closure."""
        self._has_measured = False
        self._measure_gradients(optimizer)

    def after_update(self, optimizer: Any) -> None:
        if not self._has_measured:
            self._measure_gradients(optimizer)

    def _measure_gradients(self, optimizer: Any) -> None:
        if self._losses and self._trace.marks_next_step:
            self._gradients.append(measure(p.grad for p in parameters_of(optimizer) if p.grad is not None))
            self._has_measured = True

    def _untrained(self, buffers: bool) -> list[Any]:
        model = self.training.model()
        if model is None:
            return []
        kept = [
            buffer
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffers and buffer is not None and name not in module._non_persistent_buffers_set
        ]
        return [*(p for p in model.parameters() if id(p) not in self._trained), *kept]

    def on_step(self) -> None:
        stages = self._stages
        if self._trace.marks_next_step:
            stages["batches"] = StageDigest(str(self._batches), [])
            stages["loss"] = measure(self._losses)
            digests, sums = "".join(d for d, _ in self._gradients), [n for _, s in self._gradients for n in s]
            stages["gradients"] = StageDigest(digests, sums)
            stages["weights"] = measure(self._trained.values())
            stages["other tensors"] = measure(self._untrained(True))
        self._losses, self._gradients = [], []
        self._trace.step(stages)

    def on_close(self) -> None:
        self._trained = {}
