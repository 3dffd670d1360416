"""Finds the frozen batch norm layers whose results reach a trained layer: a backbone's, and no teacher's.

A frozen part leaves no graph, so results are followed from module to module during one step. Between two
modules they are known by their storage, or by their values after a cast or a pooling.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.module import register_module_forward_hook

from asrun.instrument import compiling
from asrun.instrument.evidence import guarded
from asrun.instrument.tensors import is_whole
from asrun_schema.probe_evidence.adapter import FrozenState


class FrozenInputs:
    """Watches the calls of a model's modules until `close`, if it has frozen batch norm in train mode."""

    def __init__(self, model: Any) -> None:
        self.feeding: set[str] = set()
        """The names of the layers that were seen to feed a trained one."""
        self._names = {
            id(module): name
            for name, module in model.named_modules()
            if module._buffers.get("running_mean") is not None and module.training and not _trains(module)
        }
        self._called: set[int] = set()
        self._results: dict[StorageWeakRef, frozenset[str]] = {}
        """For each result that went through such layers, their names."""
        self._latest: Any = None
        is_needed = self._names and not all(p.requires_grad for p in model.parameters())
        # The hook is global, so the modules stay as they are for pickle. Dynamo would compile them again.
        self._hook = (
            register_module_forward_hook(self._after) if is_needed and not compiling.has_compiled() else None
        )

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook, self._latest, self._results = None, None, {}

    def _after(self, module: Any, inputs: tuple[Any, ...], result: Any) -> None:
        if torch.compiler.is_compiling() or torch._C._functorch.peek_interpreter_stack() is not None:
            return
        with guarded(FrozenState), torch.no_grad():
            self._called.add(id(module))
            behind = frozenset().union(*(self._behind(each) for each in inputs if is_whole(each)))
            if any(p.requires_grad for p in module.parameters(recurse=False)):
                self.feeding |= behind
            elif is_whole(result) and not _trains(module):
                inside = (id(each) for each in module.modules() if id(each) in self._called)
                if behind := behind | {self._names[each] for each in inside if each in self._names}:
                    self._results[StorageWeakRef(result.untyped_storage())] = behind
                    self._latest = result.detach()

    def _behind(self, tensor: Any) -> frozenset[str]:
        """Name the watched layers that a tensor has come through."""
        if found := self._results.get(StorageWeakRef(tensor.untyped_storage())):
            return found
        latest = self._latest
        if latest is None or tensor.requires_grad or tensor.device != latest.device or _is_capturing(tensor):
            return frozenset()
        values = tensor.reshape(-1).float()
        for each in _forms_of(latest, len(values)):
            if (
                torch.allclose(values, each.reshape(-1).float(), rtol=2**-6, atol=1e-6)
                and values.std() > 1e-4
            ):
                return self._results[StorageWeakRef(latest.untyped_storage())]
        return frozenset()


def _forms_of(tensor: Any, size: int) -> Iterator[Any]:
    """Yield a tensor and its poolings over space or time, where they have this many elements."""
    if tensor.numel() == size > 1:
        yield tensor
    for axes in (list(range(2, tensor.ndim)), [1]) if tensor.ndim > 2 and size > 1 else ():
        if size * torch.Size(tensor.shape[axis] for axis in axes).numel() == tensor.numel():
            yield from (tensor.mean(axes), tensor.amax(axes))


def _trains(module: Any) -> bool:
    return any(p.requires_grad for p in module.parameters())


def _is_capturing(tensor: Any) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())
