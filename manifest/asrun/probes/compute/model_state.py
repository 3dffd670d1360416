"""Records the state of a model's modules while it trains: placement, wrappers, noise and packed inputs."""

from collections import Counter
from typing import Any

import torch

from asrun.instrument.batches import Batch
from asrun.instrument.evidence import emit, guarded, has_effective, record_effective
from asrun.instrument.probe import Probe
from asrun_schema.probe_evidence.base import effective
from asrun_schema.probe_evidence.tokens import PackedInput


def _allows_tf32() -> bool:
    """Tell whether matrix products may use TF32.

    From torch 2.9 there is a second way to set it. Once that is used, reading the older flag raises.
    """
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return bool(torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32")


def _report_state(model: Any) -> None:
    where, parameters = "the model at its first step", list(model.parameters())
    device = next((p.device.type for p in parameters if p.requires_grad), "cpu")
    record_effective("trained", True, where)
    record_effective("accelerator", device, where)
    kinds = (
        type(module).__name__ for module in model.modules() if hasattr(type(module), "base_model_prefix")
    )
    record_effective("model_class", list(dict.fromkeys(kinds)), where)
    if device != "cpu" or torch.cuda.is_available():
        record_effective("tf32", _allows_tf32(), where)
    record_effective("benchmark", torch.backends.cudnn.benchmark, where)
    record_effective("full_determinism", torch.are_deterministic_algorithms_enabled(), where)
    is_deterministic = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    record_effective("deterministic", is_deterministic, where)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        record_effective("ddp_backend", str(torch.distributed.get_backend()), "the process group")
    if all(p.is_floating_point() and type(p).__module__.startswith("torch.") for p in parameters):
        sizes: Counter[str] = Counter()
        for name, p in model.named_parameters():
            sizes[str(p.dtype).removeprefix("torch.")] += (
                0 if "lora_" in name else getattr(p, "ds_numel", p.numel())
            )
        record_effective("dtype", sizes.most_common(1)[0][0], where)
    for module in model.modules():
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            report_wrapper(module)


def _is_compiled(model: Any) -> bool:
    """Tell whether any part of the model is compiled, in which case a hook would break its graph."""
    return has_effective("torch_compile_backend") or any(
        vars(module).get("_compiled_call_impl") or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def _watch_boundaries(model: Any) -> None:
    """Record whether the model's next call is told where each packed example begins."""
    inner = next(
        (m for m in model.modules() if hasattr(m, "base_model_prefix") and "config" in vars(m)), None
    )
    if inner is None or _is_compiled(model):
        return

    def look(_module: Any, _args: Any, given: dict[str, Any]) -> None:
        handle.remove()
        with guarded(PackedInput):
            mask, positions = given.get("attention_mask"), given.get("position_ids")
            marked = mask is not None and (getattr(mask, "ndim", 4) > 2 or int(mask.max()) > 1)
            by_position = mask is None and positions is not None
            emit(PackedInput(marked or by_position), "the model's call")

    handle = inner.base_model.register_forward_pre_hook(look, with_kwargs=True)


def report_wrapper(wrapper: Any) -> None:
    """Record the options of a DistributedDataParallel wrapper."""
    for name in ("find_unused_parameters", "broadcast_buffers", "static_graph"):
        if hasattr(wrapper, name):
            record_effective(f"ddp_{name}", getattr(wrapper, name), "DistributedDataParallel")


def _noisy(model: Any) -> Any:
    """Find the module that has NEFTune's hook, if there is one."""
    for module in () if model is None else model.modules():
        if any("neftune" in getattr(hook, "__name__", "") for hook in module._forward_hooks.values()):
            return module
    return None


class FirstStepProbe(Probe):
    """Looks at the model once, just before the first update."""

    _looked = False

    def on_optimizer(self, optimizer: Any) -> None:
        if not self._looked and (model := self.training.model()) is not None:
            self._looked = True
            self.look(model)

    def look(self, model: Any) -> None:
        raise NotImplementedError


class ModelStateProbe(FirstStepProbe):
    """Records the model's device, class and dtype, and the global options of torch and of DDP."""

    evidence = (
        *effective(
            "trained", "accelerator", "tf32", "benchmark", "full_determinism", "deterministic", "dtype"
        ),
        *effective("model_class"),
        *effective("ddp_backend", "ddp_find_unused_parameters", "ddp_broadcast_buffers", "ddp_static_graph"),
    )

    def look(self, model: Any) -> None:
        _report_state(model)


class NoiseProbe(FirstStepProbe):
    """Records NEFTune's noise. Its hook adds none unless the embeddings are called as a module."""

    evidence = effective("neftune_noise_alpha")

    def on_start(self, model: Any) -> None:
        if self.training.runs_loop and (module := _noisy(model)) is not None and not _is_compiled(model):
            module.register_forward_pre_hook(_until_called)

    def look(self, model: Any) -> None:
        module = _noisy(model)
        was_called = module is not None and not _remove_marker(module)
        adds_noise = was_called and module.training
        alpha = float(module.neftune_noise_alpha) if adds_noise else 0.0
        record_effective("neftune_noise_alpha", alpha, "the model at its first step")


def _until_called(module: Any, _args: Any) -> None:
    """Mark a module as not yet called: this hook removes itself in the first call.

    It holds no state, so it can be copied and pickled with the model. The replicas that DataParallel makes
    share the module's table of hooks, so their calls count too.
    """
    _remove_marker(module)


def _remove_marker(module: Any) -> bool:
    """Take `_until_called` off a module, and tell whether it was there."""
    hooks = module._forward_pre_hooks
    keys = [key for key, hook in list(hooks.items()) if hook is _until_called]
    for key in keys:
        hooks.pop(key, None)
    return bool(keys)


class PackingProbe(Probe):
    """Records whether the boundaries between packed examples reach the model."""

    evidence = (PackedInput,)
    _watching = False

    def on_batch(self, batch: Batch) -> None:
        is_packed = not self._watching and "position_ids" in batch.keys and "attention_mask" not in batch.keys
        if is_packed and (model := self.training.model()) is not None:
            self._watching = True
            _watch_boundaries(model)
