"""Parameters, from before the first step to the last: which moved, and what they came to hold."""

import gc
import hashlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from asrun.probes.patching import emit, guarded, trouble
from asrun_schema.probe_evidence import Parameter, Weights
from asrun_verify.artifacts import fingerprint

_MOST_TENSORS = 20_000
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


def _checksum(tensor: Any) -> int:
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


class Movement:
    """Holds the model's parameters only for as long as the script holds the model."""

    def __init__(self, model: Any, step: Callable[[], int]) -> None:
        named = list(model.named_parameters())[:_MOST_TENSORS]
        self.parameters = {name: p for name, p in named if is_whole(p) and p.numel()}
        self.partial = any(not is_whole(p) and p.requires_grad for _, p in named)
        if self.partial:
            trouble(
                "weights", "the trained parameters are sharded or quantised, so no process holds them whole"
            )
            self.parameters = {}
        self._step = step
        self._before = dict(zip(self.parameters, sampled(self.parameters.values()), strict=True))
        self._sums = {name: _checksum(p) for name, p in self.parameters.items()}
        self._roles: dict[str, set[str]] = {name: set() for name in self.parameters}
        self._mark_frozen(model)
        self._frozen_at: dict[str, int] = {}
        """The checksums of frozen parameters that an optimizer was seen to hold with a gradient."""
        self._reported_at = -1
        self.release = weakref.finalize(model, self._last_look)
        self.release.atexit = False

    def _mark_frozen(self, model: Any) -> None:
        """`module.requires_grad = False` and a misspelt attribute ask for a freeze, and do nothing."""
        marked = {
            id(p) for m in model.modules() if vars(m).get("requires_grad") is False for p in m.parameters()
        }
        for name, p in self.parameters.items():
            if id(p) in marked or any(
                vars(p).get(typo) is False for typo in ("require_grad", "requires_grads")
            ):
                self._roles[name].add("f")

    def initial(self) -> dict[int, str]:
        return {id(p): fingerprint.sample(self._before[name]) for name, p in self.parameters.items()}

    def note(self, optimized: list[Any], gradients: bool) -> None:
        """Call it inside a step. Looking at the `gradients`' values waits for the device."""
        members, unknown = set(map(id, optimized)), []
        for name, p in self.parameters.items():
            role = self._roles[name]
            role.update("t" * p.requires_grad + "o" * (id(p) in members) + "g" * (p.grad is not None))
            if not p.requires_grad and p.grad is not None and id(p) in members:
                self._frozen_at.setdefault(name, _checksum(p))
            elif p.requires_grad:
                self._frozen_at.pop(name, None)
            if gradients and p.grad is not None and not p.grad.is_sparse and "n" not in role:
                unknown.append((role, p.grad.detach().any()))
        for role, any_gradient in unknown:
            role.update("n" * bool(any_gradient))

    def trained(self) -> list[Any]:
        return [p for name, p in self.parameters.items() if "t" in self._roles[name] and is_whole(p)]

    def has_gradients(self) -> Any:
        """Whether the last few optimized parameters hold a gradient, as a tensor that can be read later."""
        held = [p for name, p in self.parameters.items() if {"o", "n"} <= self._roles[name]][-4:]
        found = [p.grad.detach().any().to(held[0].device) for p in held if p.grad is not None]
        return torch.stack(found).any() if found else False

    def digest(self) -> str:
        return hashlib.sha256(b"".join(values.tobytes() for values in sampled(self.trained()))).hexdigest()[
            :16
        ]

    def report(self) -> None:
        """Once a step: what is done to the model after its last step is not training."""
        if not self.parameters or self._reported_at == self._step():
            return
        self._reported_at = self._step()
        current = {
            n: p
            for n, p in self.parameters.items()
            if is_whole(p) and len(fingerprint.positions(p.numel())) == len(self._before[n])
        }
        tensors = list(map(self._compared, current, sampled(current.values())))
        emit(Weights(self._step(), tensors, self.digest()), "the model's parameters")

    def _compared(self, name: str, now: Any) -> Parameter:
        import numpy as np

        p, before = self.parameters[name], self._before[name]
        moved = float((before.view(np.int32) != now.view(np.int32)).mean())
        if not moved and _checksum(p) != self._sums[name]:
            moved = 1e-4
        if name in self._frozen_at and not p.requires_grad and _checksum(p) != self._frozen_at[name]:
            self._roles[name].add("s")
        dtype, role = str(p.dtype).removeprefix("torch."), "".join(sorted(self._roles[name]))
        samples = fingerprint.sample(before), fingerprint.sample(now)
        return Parameter(
            name, list(p.shape), dtype, role, round(moved, 4), *samples, bool(np.isfinite(now).all())
        )

    def _last_look(self) -> None:
        with guarded("weights"):
            self.report()
        self.parameters = {}

    def close(self) -> None:
        self.release.detach()
        self.parameters = {}
