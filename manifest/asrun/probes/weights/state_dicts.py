"""State dicts that are put aside without a copy, and so go on changing with the model."""

from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from asrun.instrument.evidence import emit
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION
from asrun_schema.probe_evidence.weights import StaleStateDict

_MOST_REPORTS = 20
_taken: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()
"""One trained tensor of each state dict that is still in use, by its id and the step that it was taken at."""
_reports = 0


def _install(torch: ModuleType) -> None:
    wrap(torch.nn.Module, "state_dict", _taking, StaleStateDict)
    wrap(torch.nn.Module, "load_state_dict", _loading, StaleStateDict)


def _step() -> int:
    """0 before the first step."""
    SESSION.settle()
    current = SESSION.latest
    return current.log.steps_done if current and current.steps else 0


def _taking(module: Any, *args: Any, **options: Any) -> Watch:
    if args or options or not (step := _step()):  # A module passes its destination on to its children.
        return
    state = yield
    name = next((name for name, p in module.named_parameters() if p.requires_grad and name in state), None)
    if name:
        _taken[id(state[name]), step] = state[name]


def _loading(_module: Any, state_dict: Any, *_: Any, **__: Any) -> None:
    SESSION.settle()
    if _taken and isinstance(state_dict, Mapping):
        used(state_dict.values())


def used(tensors: Iterable[Any]) -> None:
    """Call it with the tensors that are being loaded or saved."""
    global _reports
    if _taken and _reports < _MOST_REPORTS:
        given, now = set(map(id, tensors)), _step()
        if steps := [step for key, step in list(_taken) if key in given and step < now]:
            _reports += 1
            emit(StaleStateDict(min(steps), now), "the state dict")


HOOKS = [Hook("torch", _install, [StaleStateDict])]
