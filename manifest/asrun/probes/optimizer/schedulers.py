"""Watches which optimizers there are, when their state is saved, and whether their schedulers step."""

import sys
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun_schema.probe_evidence.optimizer import Rates
from asrun_schema.probe_evidence.resuming import SavedState
from asrun_schema.probe_evidence.training import Ability, Ending


class Schedulers:
    """Holds one optimizer's schedulers. It holds them weakly, because they keep its state alive."""

    def __init__(self) -> None:
        self.live: WeakSet[Any] = WeakSet()
        self.stepped: bool | None = None
        """Whether one of them was stepped. None if there was no scheduler at any look."""

    def look(self) -> None:
        if not self.stepped and self.live and (live := list(self.live)):
            self.stepped = any(map(_was_stepped, live))

    def count(self) -> int | None:
        """Return the most steps that one of them has counted, or None if there is no scheduler."""
        return max((int(getattr(each, "last_epoch", 0)) for each in list(self.live)), default=None)


class Optimizers(Watcher):
    """Watches the optimizers and schedulers of the process as they are built."""

    def __init__(self) -> None:
        self.built: WeakSet[Any] = WeakSet()
        """The optimizers that the script still holds."""
        self._by_optimizer: WeakKeyDictionary[Any, Schedulers] = WeakKeyDictionary()
        self._by_scheduler: dict[int, Schedulers] = {}
        self._asked_at = -1
        """The step at which an optimizer was last asked for its state."""

    def hooks(self) -> list[Hook]:
        return [
            Hook("torch.optim.optimizer", self._wrap_optimizer, [Rates]),
            Hook("torch.optim.lr_scheduler", self._wrap_scheduler, [Ending]),
        ]

    def schedulers_of(self, optimizer: Any) -> Schedulers:
        return self._by_optimizer.setdefault(unwrapped(optimizer), Schedulers())

    def _wrap_optimizer(self, module: ModuleType) -> None:
        wrap(module.Optimizer, "__init__", self._building, Rates)
        wrap(module.Optimizer, "state_dict", self._giving_state, SavedState)

    def _giving_state(self, _optimizer: Any, /, *_: Any, **__: Any) -> None:
        """Take the request for an optimizer's state as a checkpoint, however that is then written.

        A loop that asks after every step keeps a copy to fall back on, and must not pay for a look each time.
        """
        training = SESSION.active()
        if (
            not training
            or not training.steps
            or training.plan.can(Ability.REPORTS_EVENTS)
            or training.captured
        ):
            return
        asked_at, self._asked_at = self._asked_at, training.steps
        if training.steps not in (asked_at, asked_at + 1):
            training.checkpoint()

    def _building(self, optimizer: Any, /, *_: Any, **__: Any) -> Watch:
        yield
        self.built.add(optimizer)

    def _wrap_scheduler(self, module: ModuleType) -> None:
        is_finalizing = sys.is_finalizing  # By then, Python may have cleared this module's names.

        def last_look(scheduler: Any) -> None:
            """Look as it is freed: a loop may step its scheduler after the last update, and then drop it."""
            if is_finalizing():
                return
            if (found := self._by_scheduler.pop(id(scheduler), None)) and _was_stepped(scheduler):
                found.stepped = True

        wrap(module.LRScheduler, "__init__", self._scheduling, Ending)
        if not hasattr(module.LRScheduler, "__del__"):
            module.LRScheduler.__del__ = last_look

    def _scheduling(self, scheduler: Any, /, optimizer: Any, *_: Any, **__: Any) -> Watch:
        yield
        schedulers = self._by_scheduler[id(scheduler)] = self.schedulers_of(optimizer)
        schedulers.live.add(scheduler)


def _was_stepped(scheduler: Any) -> bool:
    return bool(getattr(scheduler, "last_epoch", 0) > 0)


def unwrapped(optimizer: Any) -> Any:
    """Return the optimizer inside the wrappers of accelerate, Lightning and the like."""
    for _ in range(4):
        optimizer = vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer", optimizer))
    return optimizer
