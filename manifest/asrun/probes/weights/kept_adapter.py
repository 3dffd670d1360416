"""Keeps the trained adapter in the spool, since the script may merge it and save only the result."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from asrun.instrument.evidence import evidence_missing
from asrun.instrument.probe import Probe
from asrun.instrument.tensors import in_parts, is_whole
from asrun.probes.weights.base_model import ModelFingerprint
from asrun.probes.weights.live_source import STORED_AS, LiveSource
from asrun.recorder.atomic import replacing
from asrun.recorder.kept_models import AdapterNote, Kept
from asrun_schema.probe_evidence.merges import MergeInTraining
from asrun_verify.artifacts import fingerprint
from asrun_verify.artifacts.lora import PREFIX
from asrun_verify.errors import Unobserved
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.adapter_parts import part_of
from asrun_verify.tensors.difference import is_equal
from asrun_verify.tensors.names import indices_of
from asrun_verify.tensors.source import tensors_of

_MOST_BASE_BYTES = 1 << 30
"""Of the base's matrices that no file holds. With more, a merge into them is left unobserved."""
_WRAPPERS = ("_checkpoint_wrapped_module.", "_fsdp_wrapped_module.", "_orig_mod.")


class KeptAdapterProbe(Probe):
    """Writes the adapter's own small matrices once, as the training left them. A step costs nothing."""

    evidence = (MergeInTraining,)
    _written_at = -1

    def on_final_weights(self) -> None:
        model, log = self.training.model(), self.training.log
        if model is None or log.stamp.rank or not log.spool_folder or self._written_at == self.training.steps:
            return
        self._written_at = self.training.steps
        layers = {name: module for name, module in model.named_modules() if _is_adapted(module)}
        active = {name for layer in layers.values() for name in layer.active_adapters}
        configs = next(filter(None, (vars(module).get("peft_config") for module in model.modules())), None)
        if configs and len(active) == 1 and (adapter := active.pop()) in configs:
            _keep(Kept(Path(log.path)), layers, adapter, configs[adapter].to_dict())


def _is_adapted(module: Any) -> bool:
    return "base_layer" in module._modules and hasattr(type(module), "adapter_layer_names")


def _keep(kept: Kept, layers: dict[str, Any], adapter: str, config: dict[str, Any]) -> None:
    own = {name: p for module, layer in layers.items() for name, p in _own_parameters(module, layer, adapter)}
    if not own or not all(is_whole(p) and p.dtype in STORED_AS for p in own.values()):
        return  # A sharded adapter could only be read through a collective.
    under = {name: p for module, layer in layers.items() for name, p in _changed_by_a_merge(module, layer)}
    lacking = _not_in_files(under, kept.base())
    if any(layer.merged for layer in layers.values()) and lacking:
        lacking = {}  # The live matrices are no longer the base's.
    if sum(p.numel() * p.element_size() for p in lacking.values()) > _MOST_BASE_BYTES:
        evidence_missing(
            [MergeInTraining], "the base's matrices are in no file, and are too large to be kept"
        )
        return
    if lacking.keys() >= {name for name in under if indices_of(name) and name.endswith("weight")} and lacking:
        config["init_lora_weights"] = True  # What PiSSA and its like took out of them is out already.
    config["alpha_pattern"] = _live_alphas(layers, adapter, config) | (config.get("alpha_pattern") or {})
    tensors = {_saved_name(name.replace(f".{adapter}", "")): p for name, p in own.items()}
    _write(kept.adapter, tensors | {_saved_name(name): p for name, p in lacking.items()})
    kept.keep_note(AdapterNote(json.loads(json.dumps(config, default=_plain)), [*own, *under]))


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def _own_parameters(module: str, layer: Any, adapter: str) -> Iterator[tuple[str, Any]]:
    for name, parameter in layer.named_parameters():
        if adapter in name.split(".") and not name.startswith("base_layer.") and part_of(f"{module}.{name}"):
            yield f"{module}.{name}", parameter


def _changed_by_a_merge(module: str, layer: Any) -> Iterator[tuple[str, Any]]:
    """Yield the parameters of the base that merging this layer changes."""
    base, path = layer.base_layer, f"{module}.base_layer"
    while _is_adapted(base):
        base, path = base.base_layer, f"{path}.base_layer"
    names = [vars(layer).get("parameter_name") or "weight", "in_proj_weight"]
    scales_outputs = "ia3_l" in layer._modules and not layer.is_feedforward
    if scales_outputs or any(vars(layer).get("lora_bias", {}).values()):
        names.append("bias")
    yield from ((f"{path}.{name}", p) for name in names if (p := base._parameters.get(name)) is not None)


def _not_in_files(under: dict[str, Any], base: Files | None) -> dict[str, Any]:
    """Pick the matrices that the base's files do not hold: made by the script, resized, or edited.

    An embedding or a head is compared in full, since scripts edit a few of its rows. A stack of experts is
    taken to be in the files, which may hold its matrices one by one.
    """
    whole = {name: p for name, p in under.items() if is_whole(p) and p.dtype in STORED_AS and p.numel()}
    with suppress(Unobserved):
        if base and (stored := fingerprint.of_base(base)):
            known = {sample for row in stored.values() for sample in row[2:]}
            samples, tensors = ModelFingerprint(whole.items()).tensors, tensors_of(base).values()
            return {
                name: p
                for name, p in whole.items()
                if name.endswith(("weight", "bias"))
                and not (
                    samples[name][2] in known
                    if indices_of(name)
                    else any(t.shape == p.shape and is_equal(LiveSource(name, p), t) for t in tensors)
                )
            }
    return {} if base else whole


def _live_alphas(layers: dict[str, Any], adapter: str, config: dict[str, Any]) -> dict[str, float]:
    """Give each layer the alpha that its live scaling stands for, where that is not the config's."""
    alphas = {}
    for module, layer in layers.items():
        scaling, rank = (vars(layer).get(name, {}).get(adapter) for name in ("scaling", "r"))
        if scaling is not None and rank and "parameter_name" not in vars(layer):
            alpha = float(scaling) * (math.sqrt(rank) if config.get("use_rslora") else rank)
            if not math.isclose(alpha, config.get("lora_alpha") or 0):
                alphas[_saved_name(module)] = alpha
    return alphas


def _saved_name(name: str) -> str:
    """Name a tensor as in the model without its wrappers."""
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name.removeprefix("module.").removeprefix(PREFIX)


def _write(path: Path, tensors: dict[str, Any]) -> None:
    """Write a safetensors file a part at a time, with no library that the recorder watches."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {
            "dtype": STORED_AS[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for part in (part for tensor in tensors.values() for part in in_parts(tensor.detach())):
            file.write(part.to("cpu", copy=True).contiguous().reshape(-1).view(torch.uint8).numpy())
