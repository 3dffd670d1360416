"""Records the dropout probabilities, and whether dropout was switched on in each backward pass."""

import re
import weakref
from typing import Any, NamedTuple

import torch

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Moment, Probe
from asrun_schema.probe_evidence.compute import Dropout

_LAYER = torch.nn.modules.dropout._DropoutNd
_RATE_ATTRIBUTES = ("attention_dropout", "dropout", "dropout_prob", "dropout_p", "dropout_rate", "drop_rate")


class _DropoutRate(NamedTuple):
    """Holds one module's dropout probability, and the key of `Dropout.rates` under which it goes."""

    kind: str
    rate: float


class _Dropouts:
    """Finds the dropout in the parts of a model that train. A frozen part may rightly stay in eval mode."""

    def __init__(self, model: Any) -> None:
        found: dict[str, dict[Any, float]] = {"lora": {}, "model": {}, "path": {}, "stated": {}}
        for parent in model.modules():
            if any(p.requires_grad for p in parent.parameters()):
                for child in _of_adapters(parent):
                    found["lora"][child] = getattr(child, "p", 0.0)
                for module in (parent, *parent.children()):
                    if module not in found["lora"] and (known := _dropout_of(module)):
                        found[known.kind][module] = known.rate
        self.rates = {part: sorted(set(rates.values())) for part, rates in found.items() if rates}
        used = [weakref.ref(m) for rates in found.values() for m, rate in rates.items() if rate]
        self.watched = used[:: max(1, len(used) // 4)]


def _of_adapters(layer: Any) -> list[Any]:
    """List the dropout modules of a LoRA layer.

    PEFT keeps one for each adapter. Other LoRA layers keep a single module, or a function.
    """
    dropout = getattr(layer, "lora_dropout", None) if hasattr(layer, "lora_A") else None
    if isinstance(dropout, torch.nn.ModuleDict):
        return list(dropout.values())
    return [dropout] if isinstance(dropout, (_LAYER, torch.nn.Identity)) else []


def _dropout_of(module: Any) -> _DropoutRate | None:
    """Return a module's dropout probability, if it has one.

    A number that a module keeps beside a dropout layer may never have reached that layer, so its kind is only
    `stated`.
    """
    if isinstance(module, _LAYER):
        return _DropoutRate("model", float(module.p))
    drops_paths = re.search("DropPath|StochasticDepth", type(module).__name__)
    names = ("drop_prob", "p") if drops_paths else _RATE_ATTRIBUTES
    rate = next((rate for name in names if isinstance(rate := vars(module).get(name), float)), None)
    if rate is None:
        return None
    has_layer = any(isinstance(child, _LAYER) for child in module.children())
    return _DropoutRate("path" if drops_paths else "stated" if has_layer else "model", float(rate))


class DropoutProbe(Probe):
    """Counts the backward passes in which a sample of the dropout modules was in training mode."""

    evidence = (Dropout,)
    _dropouts: _Dropouts | None = None
    _reported = _active = 0

    def on_optimizer(self, optimizer: Any) -> None:
        """Find the model's dropout before the first update. The backward passes so far count as one."""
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
