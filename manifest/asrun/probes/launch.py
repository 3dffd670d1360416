"""Records what holds for a whole launch: its seed, its code and its peak memory."""

from typing import Any

import torch

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Probe
from asrun.instrument.session import SESSION
from asrun.probes.data import loaders
from asrun.probes.randomness import Seeding
from asrun.recorder import imports
from asrun.recorder.memory import record_peak
from asrun_schema.probe_evidence.base import Untyped
from asrun_schema.probe_evidence.inputs import IMPORTED_CODE
from asrun_schema.probe_evidence.training import Ending, PeakMemory, Seed


class SeedProbe(Probe):
    """Records the seeds of torch and of the training sampler at the first step."""

    evidence = (Seed,)
    _reported = False

    def on_optimizer(self, optimizer: Any) -> None:
        if not self._reported:
            self._reported = True
            seeding, seed = SESSION.watcher(Seeding), torch.initial_seed()
            drew_before = seeding.may_be_unseeded(self.training.model())
            replaced = seeding.replaced_by_framework(seed)
            emit(Seed(seed, drew_before, loaders.sampler_seed(), replaced), "the first step")


class CodeProbe(Probe):
    """Finds the source files that were loaded without an import."""

    evidence = (Untyped(IMPORTED_CODE),)

    def on_step(self) -> None:
        self.training.stop_sending(self.on_step)
        imports.sweep()

    def on_end(self, ending: Ending | None) -> None:
        imports.sweep()


class MemoryProbe(Probe):
    """Records the peak memory when the training ends."""

    evidence = (PeakMemory,)

    def on_end(self, ending: Ending | None) -> None:
        record_peak(self.training.log)
