"""Tells whether parameters, optimizer state and activations are kept off the device that computes.

On a CPU everything is in host memory. There, only an engine that was not set up to offload shows anything.
"""

from types import ModuleType
from typing import Any

from asrun.instrument.patch import wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun_schema.probe_evidence.shards import Layout, Offload


class SavedOnHost(Watcher):
    """Notes whether a forward pass has had torch keep its activations in host memory."""

    def __init__(self) -> None:
        self.was_used = False

    def hooks(self) -> list[Hook]:
        return [Hook("torch.autograd.graph", self._install, [Layout])]

    def _install(self, module: ModuleType) -> None:
        """Wrap the constructor of the context that an offloading wrapper enters at each of its calls."""
        wrap(module.save_on_cpu, "__init__", self._saving, Layout)

    def _saving(self, *_: Any, **__: Any) -> None:
        self.was_used = True


def placed(tensors: list[Any], device: Any, is_set_up: bool) -> Offload | None:
    """Count the tensors that are not on the device that computes. Return None if that cannot be told."""
    if not tensors or (device.type == "cpu" and is_set_up):
        return None
    return Offload(sum(tensor.device.type != device.type for tensor in tensors), len(tensors))


def activations(device: Any) -> Offload | None:
    """Say whether activations were moved to the host. Return None if they were, and were computed there."""
    was_used = SESSION.watcher(SavedOnHost).was_used
    return None if was_used and device.type == "cpu" else Offload(int(was_used), 1)
