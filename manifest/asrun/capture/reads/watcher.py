"""Holds all that one process knows about the reads of its configs."""

import os
from collections.abc import Sequence
from types import FrameType, ModuleType
from typing import Any

from asrun.analysis.frames import Instruction
from asrun.analysis.unread_keys.key_tree import Trail
from asrun.capture.reads.classes import WatchedClass
from asrun.capture.reads.ledger import Ledger, Offered, Used
from asrun.capture.reads.trails import Trails
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder import journal
from asrun.recorder.stamps import is_worker
from asrun_schema.probe_evidence.reads import Reads


class ConfigReads(Watcher):
    """The watched classes, the trails and the reads of this process."""

    def __init__(self) -> None:
        self.began = 0.0
        """The time at which the watching began. A source file that is newer may not be the one that ran."""
        self.ledger = SESSION.watcher(Ledger)
        self.trails = Trails(self.ledger)
        self.classes: dict[type, WatchedClass] = {}
        self.last_read: dict[str, int] = {}
        """The steps that were done when this process last read each name."""
        self.documents: set[Trail] = set()
        """The trails of the plain dicts that were loaded."""
        self.viewed: dict[Instruction | None, set[str]] = {}
        """The keys of OmegaConf's configs that a trail from each place covers."""
        self.handled: set[object] = set()
        """The views and the pydantic models that have been noted, so that a loop repeats no work."""
        self._inherited: set[str] | None = None
        self._has_compiled = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.last_read.clear)

    def hooks(self) -> Sequence[Hook]:
        """Name the libraries that would notice a watched class."""
        return [
            Hook("torch._dynamo.convert_frame", _install_dynamo, [Reads]),
            Hook("dill._dill", lambda module: wrap(module.Pickler, "dump", _dumping, Reads), [Reads]),
        ]

    def watch(self, kind: type, methods: dict[str, Any]) -> WatchedClass:
        """Set the methods on a class that is not watched yet. After any compiling, it is lost at once."""
        watched = self.classes[kind] = WatchedClass(kind, methods, self.ledger, self.trails)
        watched.is_lost = self._has_compiled
        if not watched.is_lost:
            watched.put_on()
        return watched

    def stop_watching(self) -> None:
        """Lose every class, since Dynamo would trace our methods, and a compiled graph does not call them."""
        self._has_compiled = True
        for each in list(self.classes.values()):
            if not each.is_lost:
                with self.ledger.or_blind():
                    each.lose()

    def note_read(self, name: str, frame: FrameType) -> None:
        self.last_read[name] = step = steps_done()
        self.ledger.add(Used(name, "read", Instruction.of(frame).place, None if is_helper() else step))

    def inherited_keys(self) -> set[str]:
        """Return the keys of the process that started this one, which may have handed them over in a file."""
        if self._inherited is None:
            offers = (entry for entry in self.ledger.entries() if isinstance(entry, Offered))
            self._inherited = {name for offer in offers for name in offer.names.values()}
        return self._inherited


def config_reads() -> ConfigReads:
    """Return this process's watcher.

    Wrappers call this, and neither hold the watcher nor name the session: dill copies what a wrapper holds or
    names, which would change the fingerprints of `datasets`.
    """
    return SESSION.watcher(ConfigReads)


def steps_done() -> int:
    log = journal.opened()
    return log.steps_done if log else 0


def is_helper() -> bool:
    """Tell whether this process is a worker that does not train."""
    return is_worker() and not steps_done()


def _install_dynamo(module: ModuleType) -> None:
    if hasattr(module, "_compile"):
        wrap(module, "_compile", _compiling, Reads)
    else:
        _compiling()


def _compiling(*_: Any, **__: Any) -> None:
    config_reads().stop_watching()


def _dumping(pickler: Any, *_: Any, **__: Any) -> Watch | None:
    """Take our methods off while dill runs: it copies a script's classes, and `datasets` hashes the copy."""
    watched = config_reads().classes.values()
    own = [each for each in watched if not each.is_lost and each.kind.__module__ != "argparse"]
    return _without(own, pickler) if own else None


def _without(classes: list[WatchedClass], pickler: Any) -> Watch:
    for each in classes:
        each.take_off()
    try:
        yield
    finally:
        with config_reads().ledger.or_blind():
            for each in classes:
                if each.is_lost or id(each.kind) in pickler.memo:
                    each.lose()
                else:
                    each.put_on()
