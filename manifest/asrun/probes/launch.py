"""Records what holds for a whole launch: its seed, its chat template, its code and its peak memory."""

from typing import Any

import torch

from asrun.capture.requests import value_of
from asrun.instrument.batches import Batch
from asrun.instrument.evidence import emit
from asrun.instrument.probe import Probe, TrainingState
from asrun.instrument.session import SESSION
from asrun.probes.data import loaders
from asrun.probes.randomness import Seeding
from asrun.probes.tokens.templates import TemplateRenderer
from asrun.recorder import imports
from asrun.recorder.memory import record_peak
from asrun_schema.probe_evidence.base import Untyped
from asrun_schema.probe_evidence.inputs import IMPORTED_CODE
from asrun_schema.probe_evidence.tokens import Template, TemplateMarkers
from asrun_schema.probe_evidence.training import Ending, PeakMemory, Seed

_FIRST_EXAMPLES = 16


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


class TemplateProbe(Probe):
    """Looks for the configured chat template in the examples of the first step."""

    evidence = (Template, TemplateMarkers)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._batches: list[Batch] = []
        self._renderer = SESSION.watcher(TemplateRenderer)
        self._renderer.paused = False

    def on_batch(self, batch: Batch) -> None:
        if batch.has_tokens and len(self._batches) < _FIRST_EXAMPLES:
            self._batches.append(batch)

    def on_step(self) -> None:
        self.training.stop_sending(self.on_batch, self.on_step)
        batches, self._batches = self._batches, []
        examples = [
            ids[kept].tolist()
            for batch in batches
            for ids, kept in zip(batch.arrays["input_ids"][:_FIRST_EXAMPLES], batch.real, strict=False)
        ]
        configured = value_of("chat_template", self.training.requests)
        self._renderer.report_configured(configured, self.training.tokenizer, examples[:_FIRST_EXAMPLES])

    def on_end(self, ending: Ending | None) -> None:
        self._renderer.paused = True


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
