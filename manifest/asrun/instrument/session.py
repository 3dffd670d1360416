"""Holds what one process knows across its trainings: the adapters, the probes and the latest training."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from asrun.instrument.evidence import log
from asrun.instrument.registry import Framework, Hook
from asrun.recorder import journal
from asrun.recorder.garbage import without_collections
from asrun_schema.probe_evidence.training import Ending, Plan

if TYPE_CHECKING:
    from asrun.instrument.probe import Probe
    from asrun.instrument.training import Training


class Watcher:
    """Watches one thing for the whole process, inside a training or not, and holds what it has seen.

    The session makes one of each kind. What lasts only as long as one training belongs on a `Probe`.
    """

    def hooks(self) -> Sequence[Hook]:
        """Name what it wraps in each library."""
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by kind. What it has seen would otherwise change the fingerprints that `datasets` takes."""
        return _watcher, (type(self),)


Kind = TypeVar("Kind", bound=Watcher)


class Session:
    """Holds all that the recorder knows in one process."""

    def __init__(self) -> None:
        self._watchers: dict[type[Watcher], Any] = {}
        self._frameworks: dict[str, Framework] = {}
        self._load_probes: Callable[[], Sequence[type[Probe]]] = tuple
        self.latest: Training | None = None
        """The training that began last, even if it has ended."""
        self.settle: Callable[[], None] = lambda: None
        """Call it before reading the count of steps: an update by hand is only found afterwards."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by name, as a watcher does."""
        return _session, ()

    def attach(self, kinds: Iterable[type[Watcher]]) -> None:
        """Attach the hooks of these watchers, in order."""
        for kind in kinds:
            for hook in self.watcher(kind).hooks():
                hook.attach()

    def set_up(self, frameworks: list[Framework], load_probes: "Callable[[], Sequence[type[Probe]]]") -> None:
        """Take the adapters, and a way to load the probes when a training begins, since they import torch."""
        self._frameworks = {framework.name: framework for framework in frameworks}
        self._load_probes = load_probes

    def watcher(self, kind: type[Kind]) -> Kind:
        """Return the process's watcher of this kind, which is made on first use."""
        found: Kind = self._watchers.get(kind) or self._watchers.setdefault(kind, kind())
        return found

    def load(self) -> None:
        """Import now what would otherwise hold up the first steps."""
        # `begin` imports the same, and its failure is recorded.
        with suppress(Exception), without_collections():
            import_module("asrun.instrument.training")
            self._load_probes()

    @property
    def frameworks(self) -> list[Framework]:
        return list(self._frameworks.values())

    def active(self) -> "Training | None":
        """Return the training under way. A forked worker inherits the object, and is no part of it."""
        latest = self.latest
        return latest if latest and not latest.ended and latest.log is journal.opened() else None

    def begin(self, framework: str) -> "Training":
        """Begin a training under the adapter of that name, and end any earlier one."""
        from asrun.instrument.training import Training

        if self.latest:
            self.latest.end(Ending())
            self.latest.close()
        self.separate_launches()
        abilities = sorted(ability.value for ability in self._frameworks[framework].abilities)
        self.latest = Training(Plan(framework, abilities=abilities), self._load_probes())
        return self.latest

    def separate_launches(self) -> None:
        """Begin a new journal after a training that took steps, so that the next is a launch of its own."""
        if self.latest and self.latest.steps and self.latest.log is log():
            log().end()
            journal.forget()
            log()


SESSION = Session()


def _session() -> Session:
    return SESSION


def _watcher(kind: type[Watcher]) -> Watcher:
    return SESSION.watcher(kind)
