"""Records the quantised layers of the model that trains."""

from collections import Counter
from typing import Any

import torch

from asrun.instrument.evidence import record_effective
from asrun.probes.compute.model_state import FirstStepProbe
from asrun_schema.probe_evidence.base import effective

_WHERE = "the model's layers at its first step"
_OPTIONS = ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype")


def _bits(layer: Any) -> int | None:
    """Return 4 or 8 for a layer that bitsandbytes has quantised, and otherwise None.

    It goes by what the layer holds, since such a layer keeps floats until it reaches its device.
    """
    weight = layer._parameters.get("weight")
    if _state(layer) is not None and hasattr(_state(layer), "quant_type"):
        return 4
    return 8 if weight is not None and weight.dtype == torch.int8 and hasattr(weight, "SCB") else None


def _state(layer: Any) -> Any:
    return getattr(layer._parameters.get("weight"), "quant_state", None) or vars(layer).get("quant_state")


def _is_plain(model: Any) -> bool:
    """Tell whether no other library has quantised the model.

    GPTQ, AWQ, HQQ, torchao and the like keep integers, 8-bit floats or tensors of their own class.
    """
    tensors = [
        *model.parameters(),
        *(each for each in model.buffers() if each.ndim > 1 and each.numel() > 4096),
    ]
    return all(
        type(each).__module__.partition(".")[0] == "torch"
        and (each.dtype == torch.bool or (each.is_floating_point() and each.element_size() > 1))
        for each in tensors
    )


def _dtypes_beside(layer: Any, model: Any) -> list[Any]:
    """List a 4-bit model's dtypes: the one that a layer decodes to, and that of the largest other weight.

    The usual preparation for training casts those others to float32, which leaves the dtype of computing.
    """
    plain = (p for p in model.parameters() if type(p) is torch.nn.Parameter and p.is_floating_point())
    decoded, largest = _state(layer).dtype, max(plain, key=torch.numel, default=_state(layer)).dtype
    was_prepared = largest == torch.float32 and decoded != largest
    return [decoded, largest, *([layer.compute_dtype] if was_prepared else [])]


class QuantizationProbe(FirstStepProbe):
    """Records the options of bitsandbytes. It says nothing of a model that another library quantised."""

    evidence = effective(
        "load_in_4bit", "load_in_8bit", "quantization_bit", "quantization_config", "dtype", *_OPTIONS
    )

    def look(self, model: Any) -> None:
        layers = {layer: bits for layer in model.modules() if (bits := _bits(layer))}
        if not layers and not _is_plain(model):
            return
        bits = Counter(layers.values()).most_common(1)[0][0] if layers else None
        seen: dict[str, Any] = {"load_in_4bit": bits == 4, "load_in_8bit": bits == 8}
        if layer := next((layer for layer in layers if layers[layer] == 4), None):
            state = _state(layer)
            seen |= dict(zip(_OPTIONS, (state.quant_type, state.nested, layer.compute_dtype), strict=True))
            for dtype in _dtypes_beside(layer, model):
                record_effective("dtype", str(dtype).removeprefix("torch."), _WHERE)
        for setting, value in (seen | {"quantization_bit": bits, "quantization_config": seen}).items():
            record_effective(setting, value, _WHERE)
