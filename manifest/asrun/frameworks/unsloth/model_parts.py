"""Reads from the live model which of its parts Unsloth set up to train."""

import re
from collections.abc import Callable
from typing import Any

from asrun.instrument.evidence import record_effective

_WHERE = "the model's layers"
_VISION = re.compile(r"vision|visual|image|patch")
_AUDIO = re.compile(r"audio|speech")
_PARTS: dict[str, Callable[[str], object]] = {
    "finetune_vision_layers": _VISION.search,
    "finetune_audio_layers": _AUDIO.search,
    "finetune_language_layers": lambda name: not (_VISION.search(name) or _AUDIO.search(name)),
    "finetune_attention_modules": re.compile(r"attn|attention|mixer").search,
    "finetune_mlp_modules": re.compile(r"mlp|feed_forward|ffn|experts|dense").search,
}
SWITCHES = tuple(_PARTS)


def adapted(model: Any) -> list[str]:
    """List the modules that have a LoRA layer which trains."""
    trained = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    return [name.partition(".lora_A.")[0] for name in trained if ".lora_A." in name]


def adapted_experts(model: Any) -> list[str]:
    """Name the adapted modules inside experts, as a list of targets would, such as `gate_up_projs.3`."""
    inside = (re.search(r"experts\.(?:\d+\.)?(.+)", name) for name in adapted(model))
    return list(dict.fromkeys(found[1] for found in inside if found and "base_layer" not in found[1]))


def report(model: Any, arguments: dict[str, Any]) -> None:
    """Record, for each part that an argument switches, whether it has an adapter.

    A part that the model lacks is not recorded. Nor is one without an adapter if the user listed the targets,
    since the list may be what leaves it out.
    """
    with_adapter = [name.lower() for name in adapted(model)]
    every = [name.lower() for name, parameter in model.named_parameters() if parameter.ndim > 1]
    for switch in _PARTS.keys() & arguments.keys():
        has_adapter = any(map(_PARTS[switch], with_adapter))
        may_be_unlisted = arguments[switch] and isinstance(arguments.get("target_modules"), list)
        if has_adapter or (any(map(_PARTS[switch], every)) and not may_be_unlisted):
            record_effective(switch, has_adapter, _WHERE)


def report_tuning(model: Any) -> None:
    """Record whether the model's own layers train, and no adapter does."""
    layers = [p for name, p in model.named_parameters() if p.ndim > 1 and re.search(r"\.\d+\.", name)]
    is_whole = not adapted(model) and any(parameter.requires_grad for parameter in layers)
    record_effective("full_finetuning", is_whole, _WHERE)
