"""The state of a model's modules while it trains: dropout, adapters, wrappers and placement."""

import sys
import weakref
from collections import Counter
from contextlib import suppress
from typing import Any

import torch

from asrun.probes import patching
from asrun.probes.patching import emit, guarded, in_force
from asrun.probes.weights import is_whole
from asrun_schema.probe_evidence import Adapter, Dropout, PackedInput

_RATE_ATTRIBUTES = ("attention_dropout", "dropout", "dropout_prob")
_until_called: list[Any] = []


class Dropouts:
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


def report_state(model: Any) -> None:
    """At the first step."""
    where, parameters = "the model at its first step", list(model.parameters())
    device = next((p.device.type for p in parameters if p.requires_grad), "cpu")
    in_force("trained", True, where)
    in_force("accelerator", device, where)
    if device != "cpu" or torch.cuda.is_available():
        in_force("tf32", torch.get_float32_matmul_precision() != "highest", where)
    in_force("benchmark", torch.backends.cudnn.benchmark, where)
    in_force("full_determinism", torch.are_deterministic_algorithms_enabled(), where)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        in_force("ddp_backend", str(torch.distributed.get_backend()), "the process group")
    if all(map(is_whole, parameters)):
        sizes: Counter[str] = Counter()
        for name, p in model.named_parameters():
            sizes[str(p.dtype).removeprefix("torch.")] += 0 if "lora_" in name else p.numel()
        in_force("dtype", sizes.most_common(1)[0][0], where)
    in_force("neftune_noise_alpha", _noise(model), where)
    for module in model.modules():
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            report_wrapper(module)
    if "peft" in sys.modules:
        _report_adapter(model)


def _is_compiled(model: Any) -> bool:
    """A hook under compilation would break its graph."""
    return any(key[1] == "torch_compile_backend" for key in patching.said_in_force) or any(
        vars(module).get("_compiled_call_impl") or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def watch_boundaries(model: Any) -> None:
    """Look once at what the model is called with."""
    inner = next(
        (m for m in model.modules() if hasattr(m, "base_model_prefix") and "config" in vars(m)), None
    )
    if inner is None or _is_compiled(model):
        return

    def look(_module: Any, _args: Any, given: dict[str, Any]) -> None:
        handle.remove()
        with guarded("forwarded"):
            mask, positions = given.get("attention_mask"), given.get("position_ids")
            marked = mask is not None and (getattr(mask, "ndim", 4) > 2 or int(mask.max()) > 1)
            by_position = mask is None and positions is not None
            emit(PackedInput(marked or by_position), "the model's call")

    handle = inner.base_model.register_forward_pre_hook(look, with_kwargs=True)


def report_wrapper(wrapper: Any) -> None:
    for name in ("find_unused_parameters", "broadcast_buffers", "static_graph"):
        if hasattr(wrapper, name):
            in_force(f"ddp_{name}", getattr(wrapper, name), "DistributedDataParallel")


def _noisy(model: Any) -> Any:
    for module in model.modules():
        if any("neftune" in getattr(hook, "__name__", "") for hook in module._forward_hooks.values()):
            return module
    return None


def watch_noise(model: Any) -> None:
    """NEFTune's hook adds nothing unless the embeddings are called as a module."""
    if (module := _noisy(model)) is not None and not _is_compiled(model):
        _until_called.append(module.register_forward_pre_hook(_called))


def _called(*_: Any) -> None:
    """Also called for a copy of the module, such as DataParallel makes."""
    with suppress(IndexError):
        _until_called.pop().remove()


def _noise(model: Any) -> float:
    module, uncalled = _noisy(model), bool(_until_called)
    _called()
    return (
        float(module.neftune_noise_alpha) if module is not None and module.training and not uncalled else 0.0
    )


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
