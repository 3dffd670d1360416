"""Sees reads through a method that is set on a config's class, and takes it off where it could be noticed.

Nothing is stored on an instance, so its type, its text and its pickles stay as they were. A read counts on
every instance of the class, which is how copies are followed.
"""

import os
from collections.abc import Callable
from types import FrameType, MethodType, ModuleType
from typing import Any

from asrun.capture.reads import ledger, trails
from asrun.capture.reads.callers import Callers, place
from asrun.capture.reads.trails import Trail
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.recorder import journal
from asrun.recorder.stamps import is_worker
from asrun_schema.probe_evidence.reads import Reads

last_read: dict[str, int] = {}
"""The steps that were done when this process last read each name."""


def steps_done() -> int:
    log = journal.opened()
    return log.steps_done if log else 0


def note_read(name: str, frame: FrameType) -> None:
    last_read[name] = step = steps_done()
    where = place(frame.f_code.co_filename, frame.f_lineno)
    ledger.add("use", name, "read", where, None if is_helper() else step)


def is_helper() -> bool:
    """Whether this is a worker that does not train."""
    log = journal.opened()
    return is_worker() and not (log and log.steps_done)


class Watched:
    """A class whose reads are seen. `origins` say where its instances came from, should that have to stop."""

    def __init__(self, kind: type, methods: dict[str, Any]) -> None:
        self.kind, self.methods = kind, methods
        self.originals = {name: vars(kind).get(name) for name in methods}
        self.origins: list[Trail] = []
        self.is_lost = _has_compiled
        watched[kind] = self
        if not self.is_lost:
            self.put_on()

    def put_on(self) -> None:
        for name, method in self.methods.items():
            setattr(self.kind, name, method)

    def take_off(self) -> None:
        for name, original in self.originals.items():
            if vars(self.kind).get(name) is not self.methods[name]:
                continue
            if original is None:
                delattr(self.kind, name)
            else:
                setattr(self.kind, name, original)

    def add(self, origin: Trail) -> None:
        if origin not in self.origins:
            self.origins.append(origin)
        if self.is_lost:
            trails.add(origin)
            ledger.add("lost", sorted(origin.held.names))

    def lose(self) -> None:
        """From here on, only the source can tell what is read."""
        self.is_lost = True
        self.take_off()
        for origin in self.origins:
            self.add(origin)

    def pickled(self, callers: Callers) -> None:
        """A pickle may go to a worker, or be the key of a cache that spares the code which reads it."""
        if not callers.asked_by("torch.serialization"):
            self.lose()


watched: dict[type, Watched] = {}
_has_compiled = False


class Method:
    """A function as a method. A pickler that copies a class by value gets `object`'s own in its place."""

    def __init__(self, function: Callable[..., Any], kind: type) -> None:
        self.function, self.kind = function, kind

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self.function if instance is None else MethodType(self.function, instance)

    def __reduce__(self) -> Any:
        with ledger.or_blind():
            watched[self.kind].lose()
        return getattr, (object, "__getattribute__")


def _compiling(*_: Any, **__: Any) -> None:
    """Dynamo would trace the methods and guard on them, and a compiled graph does not call them."""
    global _has_compiled
    _has_compiled = True
    for each in list(watched.values()):
        if not each.is_lost:
            with ledger.or_blind():
                each.lose()


def _dumping(pickler: Any, *_: Any, **__: Any) -> Any:
    """dill copies a script's classes by value, and `datasets` takes its fingerprints from that."""
    own = [each for each in watched.values() if not each.is_lost and each.kind.__module__ != "argparse"]
    return _without(own, pickler) if own else None


def _without(classes: list[Watched], pickler: Any) -> Watch:
    for each in classes:
        each.take_off()
    try:
        yield
    finally:
        with ledger.or_blind():
            for each in classes:
                if each.is_lost or id(each.kind) in pickler.memo:
                    each.lose()
                else:
                    each.put_on()


def _install_dynamo(module: ModuleType) -> None:
    if hasattr(module, "_compile"):
        wrap(module, "_compile", _compiling, Reads)
    else:
        _compiling()


HOOKS = [
    Hook("torch._dynamo.convert_frame", _install_dynamo, [Reads]),
    Hook("dill._dill", lambda module: wrap(module.Pickler, "dump", _dumping, Reads), [Reads]),
]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=last_read.clear)
