"""Finds adapters that are not PEFT's LoRA layers, by their structure rather than by their names."""

import re
from itertools import permutations
from typing import Any

from asrun.instrument.tensors import is_whole
from asrun_schema.probe_evidence.adapter import NoPeftLora

_ADAPTER = re.compile(
    r"(?i)(?<![a-z])(lora|dora|adapters?|lokr|loha|ia3|oft|vera)(?![a-z])|low_?rank|prompt_encoder|(?-i:Lo[Rr][Aa])"
)


def search(model: Any, optimized: list[Any]) -> NoPeftLora:
    """Count a model's trained low-rank pairs. If there are none, say why it may still have an adapter."""
    named = dict(model.named_parameters())
    trained = {name: p for name, p in named.items() if p.requires_grad}
    pairs = _pairs(trained, {tuple(p.shape[:2]) for p in named.values() if not p.requires_grad})
    return NoPeftLora(len(trained), pairs, None if pairs else _doubt(model, named, optimized))


def _doubt(model: Any, named: dict[str, Any], optimized: list[Any]) -> str | None:
    """Explain why a model with no low-rank pair may have an adapter all the same, if there is a reason."""
    own = set(map(id, named.values()))
    for name, module in model.named_modules():
        is_tuner = type(module).__module__.startswith("peft.")
        if is_tuner or _ADAPTER.search(type(module).__name__):
            return f"{name or 'the model'} may be an adapter of another kind than PEFT's LoRA"
    if name := next((name for name, p in named.items() if p.requires_grad and _ADAPTER.search(name)), None):
        return f"{name} may belong to an adapter of another kind than PEFT's LoRA"
    if any(id(p) not in own for p in optimized):
        return "parameters outside the model were trained, which may be an adapter"
    if not all(map(is_whole, named.values())) and not all(p.requires_grad for p in named.values()):
        return "the model is sharded or quantised, so its layers' shapes were not seen"
    return None


def _pairs(trained: dict[str, Any], frozen: set[tuple[int, ...]]) -> int:
    """Count the layers that train a low-rank pair, as their own parameters or as two children's weights."""
    layers: dict[str, list[Any]] = {}
    for name, p in trained.items():
        if is_whole(p) and p.ndim > 1:
            layer = re.sub(r"\.?[^.]+(\.default)?$", "", name.removesuffix(".weight"))
            layers.setdefault(layer, []).append(p)
    return sum(
        any(_is_pair(down, up, frozen) for down, up in permutations(matrices, 2))
        for matrices in layers.values()
    )


def _is_pair(down: Any, up: Any, frozen: set[tuple[int, ...]]) -> bool:
    """Tell whether two matrices are low-rank factors that have a frozen matrix's shape, or start at zero."""
    (rank, inputs), (outputs, same_rank) = down.shape[:2], up.shape[:2]
    if rank != same_rank or 2 * rank > min(inputs, outputs):
        return False
    return bool({(outputs, inputs), (inputs, outputs)} & frozen) or not (bool(down.any()) and bool(up.any()))
