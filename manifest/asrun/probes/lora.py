"""The LoRA layers of the model that trains."""

import sys
from typing import Any

from asrun.instrument.evidence import emit
from asrun.instrument.tensors import is_whole
from asrun.probes.model_state import FirstStepProbe
from asrun_schema.probe_evidence.adapter import Adapter


class LoraProbe(FirstStepProbe):
    evidence = ("adapter",)

    def look(self, model: Any) -> None:
        if "peft" in sys.modules:
            _report_adapter(model)


def _plain(name: str) -> str:
    return name.rpartition("base_model.model.")[2].replace("_orig_mod.", "")


def _report_adapter(model: Any) -> None:
    modules, saved, candidates = {}, [], []
    for name, module in model.named_modules():
        if hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
            saved.append(_plain(name))
        elif hasattr(module, "lora_A") and (active := [a for a in module.active_adapters if a in module.r]):
            modules[_plain(name)] = _layer(module, active[0])
        elif type(module).__name__.startswith(("Linear", "Conv1D")) and not any(
            part in name for part in ("lora_", "base_layer", "modules_to_save", "original_module")
        ):
            candidates.append(_plain(name))
    if modules:
        emit(Adapter(modules, saved, candidates), "the adapter's layers at the first step")


def _layer(module: Any, adapter: str) -> dict[str, Any]:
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
        if is_whole(
            first
        ):  # A uniform draw stays within 1/√fan_in, and a Gaussian one has a deviation of 1/r.
            facts |= {
                "b_zero": not bool(second.any()),
                "a_uniform": float(first.detach().abs().max()) <= 1.01 / first[0].numel() ** 0.5,
            }
    return facts
