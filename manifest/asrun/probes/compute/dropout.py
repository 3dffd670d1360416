"""Dropout's probabilities, and whether it was switched on in each backward pass."""

import re
import weakref
from typing import Any

import torch

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Moment, Probe
from asrun_schema.probe_evidence.compute import Dropout

_LAYER = torch.nn.modules.dropout._DropoutNd
_RATE_ATTRIBUTES = ("attention_dropout", "dropout", "dropout_prob", "dropout_p", "dropout_rate", "drop_rate")


class _Dropouts:
    """Dropout beside trainable parameters. A frozen part may rightly be kept in eval mode."""

    def __init__(self, model: Any) -> None:
        found: dict[str, dict[Any, float]] = {"lora": {}, "model": {}, "path": {}, "stated": {}}
        for parent in model.modules():
            if any(p.requires_grad for p in parent.parameters()):
                for child in _of_adapters(parent):
                    found["lora"][child] = getattr(child, "p", 0.0)
                for module in (parent, *parent.children()):
                    if module not in found["lora"] and (known := _dropout_of(module)):
                        found[known[0]][module] = known[1]
        self.rates = {part: sorted(set(rates.values())) for part, rates in found.items() if rates}
        used = [weakref.ref(m) for rates in found.values() for m, rate in rates.items() if rate]
        self.watched = used[:: max(1, len(used) // 4)]


def _of_adapters(layer: Any) -> list[Any]:
    """PEFT keeps a module for each adapter. Other LoRA layers keep one, or a function."""
    dropout = getattr(layer, "lora_dropout", None) if hasattr(layer, "lora_A") else None
    if isinstance(dropout, torch.nn.ModuleDict):
        return list(dropout.values())
    return [dropout] if isinstance(dropout, (_LAYER, torch.nn.Identity)) else []


def _dropout_of(module: Any) -> tuple[str, float] | None:
    """Its kind and rate. A number that a module keeps beside a dropout layer may never have reached that."""
    if isinstance(module, _LAYER):
        return "model", float(module.p)
    drops_paths = re.search("DropPath|StochasticDepth", type(module).__name__)
    names = ("drop_prob", "p") if drops_paths else _RATE_ATTRIBUTES
    rate = next((rate for name in names if isinstance(rate := vars(module).get(name), float)), None)
    if rate is None:
        return None
    has_layer = any(isinstance(child, _LAYER) for child in module.children())
    return "path" if drops_paths else "stated" if has_layer else "model", float(rate)


class DropoutProbe(Probe):
    evidence = (Dropout,)
    _dropouts: _Dropouts | None = None
    _reported = _active = 0

    def on_optimizer(self, optimizer: Any) -> None:
        """The passes so far count as one."""
        if self._dropouts is None and (model := self.training.model()) is not None:
            self._dropouts, self._reported = _Dropouts(model), self.training.all_passes - 1
            self.on_backward([])
            if not self._dropouts.watched:
                self.training.stop_sending(self.on_backward)

    def on_backward(self, losses: list[Any]) -> None:
        for module in self._dropouts.watched if self._dropouts else ():
            if getattr(module(), "training", True):
                self._active += 1
                break

    def on_report(self, moment: Moment) -> None:
        if self._dropouts and (passes := self.training.all_passes - self._reported):
            emit(Dropout(self._dropouts.rates, passes, self._active), "the modules at each backward pass")
            self._reported, self._active = self.training.all_passes, 0
