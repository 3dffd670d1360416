"""Which optimizers there are, which of them have a scheduler, and whether it was ever stepped."""

from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun_schema.probe_evidence.optimizer import Rates
from asrun_schema.probe_evidence.training import Ending


class Schedulers:
    """One optimizer's. It keeps none of them alive, because they hold the optimizer and its state."""

    def __init__(self) -> None:
        self.live: WeakSet[Any] = WeakSet()
        self.stepped: bool | None = None
        """None for an optimizer that had no scheduler whenever it was looked at."""

    def look(self) -> None:
        if not self.stepped and self.live and (live := list(self.live)):
            self.stepped = any(map(_was_stepped, live))


_by_optimizer: WeakKeyDictionary[Any, Schedulers] = WeakKeyDictionary()
_built: WeakSet[Any] = WeakSet()
_by_scheduler: dict[int, Schedulers] = {}


def _install(module: ModuleType) -> None:
    wrap(module.LRScheduler, "__init__", _scheduling, Ending)
    if not hasattr(module.LRScheduler, "__del__"):
        module.LRScheduler.__del__ = _last_look


def _watch_optimizers(module: ModuleType) -> None:
    wrap(module.Optimizer, "__init__", _building, Rates)


def _building(optimizer: Any, *_: Any, **__: Any) -> Watch:
    yield
    _built.add(optimizer)


def built_optimizers() -> list[Any]:
    """Those that the script still holds."""
    return list(_built)


def of(optimizer: Any) -> Schedulers:
    return _by_optimizer.setdefault(unwrapped(optimizer), Schedulers())


def _scheduling(scheduler: Any, optimizer: Any, *_: Any, **__: Any) -> Watch:
    yield
    schedulers = _by_scheduler[id(scheduler)] = of(optimizer)
    schedulers.live.add(scheduler)


def _last_look(scheduler: Any) -> None:
    """A loop inside a function may step its scheduler after the last update, and then drop it."""
    if _by_scheduler and (found := _by_scheduler.pop(id(scheduler), None)) and _was_stepped(scheduler):
        found.stepped = True


def _was_stepped(scheduler: Any) -> bool:
    return bool(getattr(scheduler, "last_epoch", 0) > 0)


def unwrapped(optimizer: Any) -> Any:
    for _ in range(4):
        optimizer = vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer", optimizer))
    return optimizer


HOOKS = [
    Hook("torch.optim.optimizer", _watch_optimizers, [Rates]),
    Hook("torch.optim.lr_scheduler", _install, [Ending]),
]
