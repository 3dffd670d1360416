"""Records the LoRA layers of the model that trains."""

import sys
from typing import Any

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Probe, TrainingState
from asrun.instrument.tensors import is_whole, parameters_of
from asrun.probes.weights import own_adapters
from asrun_schema.probe_evidence.adapter import Adapter, NoPeftLora

_MOST_LOOKS = 8


class LoraProbe(Probe):
    """Looks for LoRA before the first update, and again when other parameters join, until it finds some."""

    evidence = (Adapter, NoPeftLora)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._looked_at: set[tuple[int, int]] = set()
        self._found = False

    def on_optimizer(self, optimizer: Any) -> None:
        if self._found or len(self._looked_at) >= _MOST_LOOKS or (model := self.training.model()) is None:
            return
        optimized = [p for p in parameters_of(optimizer) if p.requires_grad]
        if (id(optimizer), len(optimized)) not in self._looked_at:
            self._looked_at.add((id(optimizer), len(optimized)))
            self._look(model, optimized)

    on_gradients = on_optimizer

    def _look(self, model: Any, optimized: list[Any]) -> None:
        if "peft" in sys.modules and (adapter := _adapter_of(model)).modules:
            self._found = any(layer.get("trains", True) for layer in adapter.modules.values())
            emit(adapter, "the adapter's layers at the first step")
        else:
            others = own_adapters.search(model, optimized)
            self._found = bool(others.pairs)
            emit(others, "the model's layers")


def _layer_name(name: str) -> str:
    """Remove from a module's name what the wrappers of PEFT and `torch.compile` add."""
    return name.rpartition("base_model.model.")[2].replace("_orig_mod.", "")


def _is_pefts(module: Any) -> bool:
    """Tell whether a module is one of PEFT's LoRA layers. A script's own may have a `lora_A` too."""
    return all(hasattr(module, name) for name in ("lora_A", "active_adapters", "lora_magnitude_vector"))


def _adapter_of(model: Any) -> Adapter:
    """Describe the LoRA layers, the modules that are trained whole, and the linear layers with no adapter."""
    modules, saved, candidates = {}, [], []
    for name, module in model.named_modules():
        if hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
            saved.append(_layer_name(name))
        elif _is_pefts(module) and (active := [a for a in module.active_adapters if a in module.r]):
            modules[_layer_name(name)] = _layer(module, active[0])
        elif type(module).__name__.startswith(("Linear", "Conv1D")) and not any(
            part in name for part in ("lora_", "base_layer", "modules_to_save", "original_module")
        ):
            candidates.append(_layer_name(name))
    return Adapter(modules, saved, candidates)


def _layer(module: Any, adapter: str) -> dict[str, Any]:
    """Describe one LoRA layer: its rank, its scaling, whether it is in use, and how it was initialised."""
    facts = {
        "r": module.r[adapter],
        "scaling": float(module.scaling[adapter]),
        "dora": adapter in module.lora_magnitude_vector,
        "enabled": not module.disable_adapters and not module.merged,
        "transposed": bool(getattr(module, "fan_in_fan_out", False)),
        "parameter": getattr(module, "parameter_name", None),
    }
    if adapter in module.lora_A:
        first, second = module.lora_A[adapter].weight, module.lora_B[adapter].weight
        facts |= {
            "bias": module.lora_B[adapter].bias is not None,
            "trains": first.requires_grad or second.requires_grad,
        }
        if is_whole(first):
            # A uniform draw stays within 1/√fan_in, and a Gaussian one has a deviation of 1/r.
            facts |= {
                "b_zero": not bool(second.any()),
                "a_uniform": float(first.detach().abs().max()) <= 1.01 / first[0].numel() ** 0.5,
            }
    return facts
