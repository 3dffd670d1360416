"""Watches state dicts: which are loaded from a file, and which are put aside without a copy."""

from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from asrun.instrument.evidence import emit
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun_schema.probe_evidence.checksums import Checksums
from asrun_schema.probe_evidence.weights import StaleStateDict

_MOST_REPORTS = 20


class StateDicts(Watcher):
    """Notes when each state dict is taken, and reports one that is loaded or saved after further steps."""

    def __init__(self) -> None:
        self._taken: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()
        """This has one trained tensor of each live state dict, by its id and the step of the taking."""
        self._reports = 0
        self._has_read_a_file = False
        self.loaded: WeakValueDictionary[int, Any] = WeakValueDictionary()
        """These modules, by their ids, were given their tensors after a file of tensors had been read."""

    def hooks(self) -> list[Hook]:
        return [
            Hook("torch", self._install, [StaleStateDict]),
            Hook("safetensors.torch", self._install_safetensors, [Checksums]),
        ]

    def _install(self, torch: ModuleType) -> None:
        wrap(torch.nn.Module, "state_dict", self._taking, StaleStateDict)
        wrap(torch.nn.Module, "load_state_dict", self._loading, StaleStateDict)
        wrap(torch, "load", self._reading, Checksums)

    def _install_safetensors(self, module: ModuleType) -> None:
        wrap(module, "load_file", self._reading, Checksums)

    def _reading(self, *_: Any, **__: Any) -> None:
        self._has_read_a_file = True

    def _taking(self, module: Any, *args: Any, **options: Any) -> Watch:
        if args or options or not (step := _step()):  # A module passes its destination on to its children.
            return
        state = yield
        trained = (name for name, p in module.named_parameters() if p.requires_grad and name in state)
        if name := next(trained, None):
            self._taken[id(state[name]), step] = state[name]

    def _loading(self, module: Any, state_dict: Any, *_: Any, **__: Any) -> None:
        SESSION.settle()
        if self._has_read_a_file and isinstance(state_dict, Mapping) and not _is_training():
            paths = {str(name).rpartition(".")[0] for name in state_dict}
            self.loaded.update({id(each): each for path, each in module.named_modules() if path in paths})
        if self._taken and isinstance(state_dict, Mapping):
            self.report_if_stale(state_dict.values())

    def forget_finished(self, step: int) -> None:
        """Forget the state dicts of the last step, as another model begins: theirs has stopped changing."""
        for key in [key for key in self._taken if key[1] == step]:
            self._taken.pop(key, None)

    def report_if_stale(self, tensors: Iterable[Any]) -> None:
        if self._taken and self._reports < _MOST_REPORTS:
            given, now = set(map(id, tensors)), _step()
            if steps := [step for key, step in list(self._taken) if key in given and step < now]:
                self._reports += 1
                emit(StaleStateDict(min(steps), now), "the state dict")


def used(tensors: Iterable[Any]) -> None:
    """Report tensors that are being loaded or saved, if their state dict was taken at an earlier step."""
    SESSION.watcher(StateDicts).report_if_stale(tensors)


def was_loaded(module: Any) -> bool:
    """Tell whether the module's own tensors came from a checkpoint, through `load_state_dict`."""
    return SESSION.watcher(StateDicts).loaded.get(id(module)) is module


def _is_training() -> bool:
    return bool((current := SESSION.active()) and current.steps)


def _step() -> int:
    """Return the number of the last step of the latest training, or 0 before its first."""
    SESSION.settle()
    current = SESSION.latest
    return current.log.steps_done if current and current.steps else 0
