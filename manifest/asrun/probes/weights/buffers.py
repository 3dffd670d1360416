"""Watches buffers, such as batch norm's running statistics, which `requires_grad_(False)` does not freeze."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun.instrument.evidence import emit
from asrun.instrument.modules import live_modules
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun.instrument.tensors import is_whole, parameters_of, samples_of
from asrun.probes.weights.frozen_inputs import FrozenInputs
from asrun_schema.probe_evidence.adapter import FrozenState

_FEW_FROZEN = 8
"""A model may freeze this many parameters by itself, such as its position embeddings."""
_LARGEST = 1 << 20
"""Buffers with more elements than this are masks and queues, which the probe must not keep alive."""


class _Buffer(NamedTuple):
    """Finds a buffer through its module's table, which follows a replacement and does not hold the module."""

    table: dict[str, Any]
    key: str
    dtype: Any

    def now(self) -> Any:
        """Return the buffer's tensor, or None once it has been cast or removed."""
        tensor = self.table.get(self.key)
        return tensor if tensor is not None and is_whole(tensor) and tensor.dtype == self.dtype else None


def _is_small(module: Any) -> bool:
    return all(each is None or each.numel() <= _LARGEST for each in module._buffers.values())


def _unsampled(model: Any) -> list[str]:
    """Name the saved buffers of the modules that have a large one."""
    return [
        f"{name}.{key}".lstrip(".")
        for name, module in model.named_modules()
        if not _is_small(module)
        for key, tensor in module._buffers.items()
        if tensor is not None and tensor.numel() and key not in module._non_persistent_buffers_set
    ]


def _saved_buffers(model: Any) -> dict[str, _Buffer]:
    """Find the buffers that go into the model's state dict, by name."""
    found = [
        (f"{name}.{key}".lstrip("."), _Buffer(module._buffers, key, tensor.dtype))
        for name, module in model.named_modules()
        if _is_small(module)
        for key, tensor in module._buffers.items()
        if tensor is not None and key not in module._non_persistent_buffers_set
        if is_whole(tensor) and tensor.numel()
    ]
    return dict(found)


def _has_untrained_elsewhere(model: Any, optimizer: Any, modules: Iterable[Any]) -> bool:
    """Tell whether the process holds parameters outside the model that the optimizer does not train.

    A frozen encoder or teacher is often a module of its own, beside the one that trains.
    """
    known = {*map(id, model.parameters()), *(id(p) for p in parameters_of(optimizer) if p.requires_grad)}
    tables = (vars(module).get("_parameters", {}) for module in modules)
    return any(p is not None and id(p) not in known for table in tables for p in table.values())


class BufferProbe(Probe):
    """Records which buffers move. Each is sampled only until it does, which in a trained part is at once."""

    evidence = (FrozenState,)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._state: FrozenState | None = None
        self._buffers: dict[str, _Buffer] = {}
        self._before: dict[str, str] = {}
        self._inputs: FrozenInputs | None = None

    def on_optimizer(self, optimizer: Any) -> None:
        if self._state is None and (model := self.training.model()) is not None:
            self._buffers = _saved_buffers(model)
            self._before = self._samples()
            self._state = FrozenState([name for name in self._buffers if "running_" in name], [])
            self._state.unsampled = _unsampled(model)
            self._inputs = FrozenInputs(model)
            if sum(not p.requires_grad for p in model.parameters()) <= _FEW_FROZEN:
                modules = [m for held in self.training.modules if (m := held()) is not None] or live_modules()
                self._state.elsewhere = _has_untrained_elsewhere(model, optimizer, modules)

    def _samples(self) -> dict[str, str]:
        tensors = {name: now for name, buffer in self._buffers.items() if (now := buffer.now()) is not None}
        return dict(zip(tensors, samples_of(tensors.values()), strict=True))

    def on_step(self) -> None:
        """Stop following the frozen layers' results after the second step, the first that is seen whole."""
        if self.training.steps > 1 and self._state is not None:
            self._stop_following()
            self.training.stop_sending(self.on_step)

    def _stop_following(self) -> None:
        inputs, self._inputs = self._inputs, None
        if inputs and self._state:
            inputs.close()
            self._state.feeding = sorted(inputs.feeding)

    def on_report(self, moment: Moment) -> None:
        if self._state is None:
            return
        if moment is Moment.LAST:
            self._stop_following()
        for name, sample in self._samples().items():
            if sample != self._before[name]:
                self._state.moved.append(name)
                del self._buffers[name]
        if moment is Moment.LAST:
            emit(self._state, "the model's buffers")

    def on_close(self) -> None:
        self._stop_following()
        self._buffers = {}
