"""Finds the tensors in a call's arguments or results, and measures how far two tensors lie apart."""

import copy
import dataclasses
import hashlib
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import torch

_DEEPEST = 5
_WIDTH, _SUMS = 1024, 32
_MASKED = 1e4
"""A score of this size or more only rules its class out, and would drown the others."""


def is_plain(value: Any) -> bool:
    """Tell whether a value is a dense tensor that this process holds whole."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
    )


def tensors_in(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """Yield the plain tensors in nested sequences, mappings and dataclasses."""
    if isinstance(value, torch.Tensor):
        yield from [value] * is_plain(value)
    elif depth and isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)
    elif depth and dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name, None), depth - 1)


def mapped(value: Any, change: Callable[[Any], Any], depth: int = _DEEPEST) -> Any:
    """Copy a value with each tensor changed, so that whatever is given the copy leaves the value as it is."""
    if isinstance(value, torch.Tensor):
        return change(value) if is_plain(value) else value
    if not depth or callable(value):
        return value
    if isinstance(value, (list, tuple)):
        items = [mapped(item, change, depth - 1) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, (dict, UserDict)):
        other = copy.copy(value)
        for key, item in value.items():
            other[key] = mapped(item, change, depth - 1)
        return other
    if any(
        isinstance(item, (torch.Tensor, list, Mapping)) for item in getattr(value, "__dict__", {}).values()
    ):
        other = copy.copy(value)
        vars(other).update({name: mapped(item, change, depth - 1) for name, item in vars(value).items()})
        return other
    return value


def all_in(value: Any) -> list[Any]:
    """List the tensors that `mapped` would change, in its order."""
    found: list[Any] = []

    def note(tensor: Any) -> Any:
        found.append(tensor)
        return tensor

    mapped(value, note)
    return found


def is_whole_number(tensor: Any) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)


def rounding_of(*tensors: Any) -> float:
    """Return the largest relative error with which one of these tensors' values is rounded."""
    kinds = [each.dtype for each in tensors if each.is_floating_point()]
    return max((torch.finfo(kind).eps / 2 for kind in kinds), default=0.0)


def noise_like(tensor: Any, seed: int = 0) -> Any:
    """Draw normal noise without touching the generators that the model draws from."""
    generator = torch.Generator(tensor.device).manual_seed(seed)
    return torch.randn(tensor.shape, generator=generator, device=tensor.device, dtype=torch.float32)


def rounded_otherwise(tensor: Any, seed: int, rounding: float = 0.0) -> Any:
    """Give a tensor other rounding errors, of its dtype's size or of `rounding` if that is larger."""
    errors = noise_like(tensor, seed) * max(rounding, rounding_of(tensor))
    return (tensor + tensor.detach().nan_to_num(0, 0, 0) * errors).to(tensor.dtype)


@cache
def _signs(count: int, device: Any) -> Any:
    return noise_like(torch.empty(count, device="cpu"), count).sign().to(device)


def sketch(tensor: Any) -> Any:
    """Reduce all of a tensor to 32 signed sums. Two sketches lie about as far apart as their tensors do."""
    with torch.no_grad(), torch.autocast(tensor.device.type, enabled=False):
        flat = tensor.detach().reshape(-1)
        flat = (torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat).float()
        rows = len(flat) // _WIDTH
        row_signs = _signs(1 << rows.bit_length(), flat.device)[:rows]
        columns = row_signs @ flat[: rows * _WIDTH].view(rows, _WIDTH)
        columns[: len(flat) % _WIDTH] += flat[rows * _WIDTH :]
        return (columns * _signs(_WIDTH, flat.device)).view(-1, _SUMS).sum(0).nan_to_num(0, 0, 0)


def distance(first: Any, second: Any) -> float:
    """Return the size of the difference between two tensors, as a share of the larger."""
    first, second = _comparable(first).double(), _comparable(second).double()
    return float((first - second).norm() / torch.maximum(first.norm(), second.norm()).clamp(min=1e-30))


def changes(usual: Any, changed: Any, counted: Any) -> Any:
    """Return how far each vector along the last axis has moved, as a share of their typical length.

    `counted` marks the elements that count, and broadcasts to the tensors.
    """
    usual = _comparable(usual)
    lengths = (usual * counted).norm(dim=-1)
    typical = (lengths.square().sum() / (lengths > 0).sum().clamp(min=1)).sqrt()
    return (_comparable(changed) - usual).mul_(counted).norm(dim=-1) / typical.clamp(min=1e-30)


def _comparable(tensor: Any) -> Any:
    tensor = tensor.detach().float()
    if tensor.numel() and not float(tensor.amin()) > -_MASKED * max(1.0, float(tensor.amax().abs())):
        tensor = tensor.nan_to_num(0, 0, 0)
        return tensor.masked_fill(tensor < -_MASKED * max(1.0, float(tensor.amax())), 0)
    return tensor


def digest(value: Any) -> str:
    """Digest the content of a batch, whatever it is made of."""
    hashed = hashlib.sha256()
    for part in _parts(value, _DEEPEST):
        hashed.update(part)
    return hashed.hexdigest()[:16]


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        if is_plain(value):
            yield value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif value is None or isinstance(value, (str, bytes, int, float)):
        yield repr(value).encode("utf-8", "replace")
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != "O":
        yield value.tobytes()
    elif depth:
        inner = value.values() if isinstance(value, Mapping) else getattr(value, "__dict__", {}).values()
        for item in value if isinstance(value, (list, tuple)) else inner:
            yield from _parts(item, depth - 1)
