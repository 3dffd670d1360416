"""Reads tensors and finds their owners, without changing either."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from asrun_verify.artifacts import fingerprint

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_AT_ONCE = 1 << 20
_MARKS_OF_A_SHARD = frozenset(["ds_id", "ds_is_replaced_module", "_fsdp_flattened", "_is_flat_param"])


def is_whole(tensor: Any) -> bool:
    """Tell whether this process holds all of the tensor, as plain floats."""
    plain = type(tensor) in (torch.nn.Parameter, torch.Tensor) and tensor.layout is torch.strided
    sharded = plain and not _MARKS_OF_A_SHARD.isdisjoint(vars(tensor))
    return bool(plain and not sharded and tensor.is_floating_point() and tensor.device.type != "meta")


def plain_data_of(tensor: Any) -> Any:
    """Return a tensor's data if this process holds all of it in one array of any dtype, and otherwise None.

    bitsandbytes keeps its packed integers in such an array, in a parameter of a class of its own.
    """
    if not isinstance(tensor, torch.Tensor) or not _MARKS_OF_A_SHARD.isdisjoint(vars(tensor)):
        return None
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return None
    return data if type(data := tensor.data) is torch.Tensor else None


def sampled(tensors: Iterable[Any]) -> list[Any]:
    """Copy each tensor's values at the fingerprint's positions to the host, waiting once for each device."""
    with torch.no_grad():
        picked = [
            t.detach().reshape(-1)[:: fingerprint.positions(t.numel()).step].to(torch.float32, copy=True)
            for t in tensors
        ]
    return on_host(picked)


def on_host(picked: list[Any]) -> list[Any]:
    """Turn flat float32 tensors into arrays, waiting once for each device."""
    with torch.no_grad():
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
    """Sum all of a tensor's bits, to see a change that a sample misses, as in a few rows of an embedding."""
    bits = tensor.detach().reshape(-1).view(_INTEGERS[tensor.element_size()])
    return int(sum(part.sum(dtype=torch.int64) for part in bits.split(_AT_ONCE)))


def in_parts(tensor: Any) -> Iterator[Any]:
    """Yield views that are small enough to be copied at no cost in memory."""
    if tensor.numel() <= _AT_ONCE:
        yield tensor
    elif len(tensor) == 1:
        yield from in_parts(tensor[0])
    else:
        for part in tensor.split(max(1, len(tensor) * _AT_ONCE // tensor.numel())):
            yield from in_parts(part)


class EngineOptimizer:
    """Shows an optimizer as the user gave it to an engine, which steps flat copies of its parameters."""

    def __init__(self, optimizer: Any, parameters: list[list[Any]]) -> None:
        self.optimizer, self._parameters = optimizer, parameters
        self.defaults = optimizer.defaults

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        pairs = zip(self.optimizer.param_groups, self._parameters, strict=True)
        return [{**group, "params": parameters} for group, parameters in pairs]


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def steps_in_state(optimizer: Any) -> int:
    """Return the number of steps that a restored optimizer had taken."""
    return max((int(state["step"]) for state in optimizer.state.values() if "step" in state), default=0)
