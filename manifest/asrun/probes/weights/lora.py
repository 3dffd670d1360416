"""Records the adapted layers of the model that trains: LoRA's, or those of another of PEFT's methods."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Probe, TrainingState
from asrun.instrument.tensors import is_whole, parameters_of
from asrun.probes.weights import own_adapters
from asrun_schema.probe_evidence.adapter import Adapter, NoPeftLora, OtherAdapter


class LoraProbe(Probe):
    """Looks for LoRA before the first update, and again when other parameters join, until it finds some."""

    evidence = (Adapter, NoPeftLora, OtherAdapter)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._looked_at: set[int] = set()
        self._found = False

    def on_optimizer(self, optimizer: Any) -> None:
        if self._found or (model := self.training.model()) is None:
            return
        optimized = [p for p in parameters_of(optimizer) if p.requires_grad]
        if (members := hash(tuple(map(id, optimized)))) not in self._looked_at:
            self._looked_at.add(members)
            self._look(model, optimized)

    on_gradients = on_optimizer

    def _look(self, model: Any, optimized: list[Any]) -> None:
        if "peft" in sys.modules and (adapter := _adapter_of(model, Adapter, _lora_layer)).modules:
            self._found = any(layer.get("trains", True) for layer in adapter.modules.values())
            emit(adapter, "the adapter's layers at the first step")
        else:
            if "peft" in sys.modules and (other := _adapter_of(model, OtherAdapter, _other_layer)).modules:
                emit(other, "the adapter's layers at the first step")
            others = own_adapters.search(model, optimized)
            self._found = bool(others.pairs)
            emit(others, "the model's layers")


def _layer_name(name: str) -> str:
    """Remove from a module's name what the wrappers of PEFT and `torch.compile` add."""
    return name.rpartition("base_model.model.")[2].replace("_orig_mod.", "")


def _adapter_of(model: Any, kind: type[Adapter], describe: Callable[[Any], dict[str, Any] | None]) -> Adapter:
    """Describe the adapted layers, the modules that are trained whole, and the other linear layers."""
    modules, saved, candidates, inner = {}, [], [], set[int]()
    for name, module in model.named_modules():
        if _is_pefts(module, "BaseTuner"):  # Beside the model, it may hold a network of the adapter's own.
            own = (child for key, child in module.named_children() if key != "model")
            inner.update(id(each) for child in own for each in child.modules())
        if hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
            saved.append(_layer_name(name))
        elif (facts := describe(module)) is not None:
            modules[_layer_name(name)] = facts
        elif not _is_pefts(module, "BaseTunerLayer"):
            if type(module).__name__.startswith(("Linear", "Conv1D")) and id(module) not in inner:
                candidates.append(_layer_name(name))
            continue
        inner.update(map(id, module.modules()))
    return kind(modules, saved, candidates)


def _is_pefts(module: Any, kind: str) -> bool:
    """Tell whether a module is of one of the base classes that all of PEFT's methods share."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, getattr(tuners, kind))


def _other_layer(module: Any) -> dict[str, Any] | None:
    """Describe a layer that holds weights of an active adapter, whatever the method, or return None."""
    if not _is_pefts(module, "BaseTunerLayer"):
        # LLaMA-Adapter wraps an attention module in one that has the adapter's weights as its own.
        is_pefts = type(module).__module__.startswith("peft.tuners.")
        wraps = (
            is_pefts and "model" in module._modules and any(True for _ in module.parameters(recurse=False))
        )
        return {"enabled": True} if wraps else None
    holders = [getattr(module, name, ()) for name in module.adapter_layer_names]
    if not any(adapter in holder for adapter in module.active_adapters for holder in holders):
        return None
    facts = {"enabled": not module.disable_adapters and not module.merged}
    return facts | ({"feedforward": bool(module.is_feedforward)} if "is_feedforward" in vars(module) else {})


def _lora_layer(module: Any) -> dict[str, Any] | None:
    """Describe one of PEFT's LoRA layers: its rank, scaling and initialisation, and whether it is in use.

    Return None for any other module. AdaLoRA's layers, and a script's own, have a `lora_A` of another form.
    """
    is_pefts = _is_pefts(module, "BaseTunerLayer") and hasattr(module, "lora_magnitude_vector")
    if not is_pefts or not isinstance(getattr(module, "lora_A", None), torch.nn.ModuleDict):
        return None
    if (adapter := next((each for each in module.active_adapters if each in module.r), None)) is None:
        return None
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
