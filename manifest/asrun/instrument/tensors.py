"""Reads tensors and finds their owners, without changing either."""

import gc
from collections.abc import Iterable
from typing import Any

import torch

from asrun_verify.artifacts import fingerprint

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUM_AT_ONCE = 1 << 22


def is_whole(tensor: Any) -> bool:
    """Whether this process holds all of the tensor, as plain floats."""
    plain = type(tensor) in (torch.nn.Parameter, torch.Tensor) and tensor.layout is torch.strided
    sharded = (
        hasattr(tensor, "ds_id") or hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_is_flat_param")
    )
    return bool(plain and not sharded and tensor.is_floating_point() and tensor.device.type != "meta")


def sampled(tensors: Iterable[Any]) -> list[Any]:
    """Each tensor's values at the fingerprint's positions, in host memory, waiting once for each device."""
    with torch.no_grad():
        picked = [t.detach().reshape(-1)[:: fingerprint.positions(t.numel()).step].float() for t in tensors]
        values: list[Any] = [None] * len(picked)
        for device in {t.device for t in picked}:
            places = [index for index, t in enumerate(picked) if t.device == device]
            parts = (
                torch.cat([picked[index] for index in places]).cpu().split([len(picked[i]) for i in places])
            )
            for index, part in zip(places, parts, strict=True):
                values[index] = part.numpy()
    return values


def samples_of(tensors: Iterable[Any]) -> list[str]:
    return [fingerprint.sample(values) for values in sampled(tensors)]


def checksum(tensor: Any) -> int:
    """Sees a change that the sample misses, as in the few rows of an embedding that were used."""
    bits = tensor.detach().reshape(-1).view(_INTEGERS[tensor.element_size()])
    return int(sum(part.sum(dtype=torch.int64) for part in bits.split(_SUM_AT_ONCE)))


def owner_of(parameters: list[Any]) -> Any:
    """For a plain loop: the outermost modules that hold these parameters, as one."""
    wanted = set(map(id, parameters))
    modules = [found for found in gc.get_objects() if issubclass(type(found), torch.nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in module._modules.values()}
    roots = [(len(wanted & set(map(id, m.parameters()))), m) for m in modules if id(m) not in inner]
    return max(roots, key=lambda root: root[0])[1] if any(count for count, _ in roots) else None


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def steps_in_state(optimizer: Any) -> int:
    """The steps that a restored optimizer had taken."""
    return max((int(state["step"]) for state in optimizer.state.values() if "step" in state), default=0)
