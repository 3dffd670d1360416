"""Dropout's probabilities, and whether it was switched on in each backward pass."""

import weakref
from typing import Any

import torch

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Moment, Probe
from asrun_schema.probe_evidence.compute import Dropout

_RATE_ATTRIBUTES = ("attention_dropout", "dropout", "dropout_prob")


class _Dropouts:
    """Dropout beside trainable parameters. A frozen part may rightly be kept in eval mode."""

    def __init__(self, model: Any) -> None:
        found: dict[str, dict[Any, float]] = {"lora": {}, "model": {}}
        for parent in model.modules():
            if any(p.requires_grad for p in parent.parameters()):
                for child in (
                    getattr(parent, "lora_dropout", {}).values() if hasattr(parent, "lora_A") else ()
                ):
                    found["lora"][child] = getattr(child, "p", 0.0)
                for module in (parent, *parent.children()):
                    if (rate := _rate(module)) is not None:
                        found["model"][module] = rate
        self.rates = {part: sorted(set(rates.values())) for part, rates in found.items()}
        self._watched = [weakref.ref(m) for rates in found.values() for m, rate in rates.items() if rate]
        self._watched = self._watched[:: max(1, len(self._watched) // 4)]
        self._passes = self._active = 0

    def count(self) -> None:
        self._passes += 1
        self._active += any(getattr(module(), "training", True) for module in self._watched)

    def report(self) -> None:
        if self._passes:
            emit(Dropout(self.rates, self._passes, self._active), "the modules at each backward pass")
            self._passes = self._active = 0


def _rate(module: Any) -> float | None:
    if isinstance(module, torch.nn.modules.dropout._DropoutNd):
        return float(module.p)
    return next((rate for name in _RATE_ATTRIBUTES if type(rate := vars(module).get(name)) is float), None)


class DropoutProbe(Probe):
    evidence = ("dropout",)
    _dropouts: _Dropouts | None = None

    def on_optimizer(self, optimizer: Any) -> None:
        if self._dropouts is None and (model := self.training.model()) is not None:
            self._dropouts = _Dropouts(model)
            self._dropouts.count()

    def on_backward(self, losses: list[Any]) -> None:
        if self._dropouts:
            self._dropouts.count()

    def on_report(self, moment: Moment) -> None:
        if self._dropouts:
            self._dropouts.report()
