"""Wraps a library's function so that a probe sees each call, and can neither change nor break it."""

import functools
import inspect
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import msgspec

from asrun.recorder import imports, journal
from asrun_schema.probe_evidence import IN_FORCE, ProbeEvidence
from asrun_verify.values.plain_data import plain_data

Watch = Generator[None, Any, None]
"""A probe's body. It runs up to its `yield` before the call, and is sent the result after it."""
FRAMEWORKS = frozenset(
    [
        "transformers",
        "trl",
        "peft",
        "accelerate",
        "torch",
        "lightning",
        "pytorch_lightning",
        "lightning_fabric",
        "dataclasses",
        "asrun",
    ]
)

_early_troubles: list[tuple[str, str]] = []
_reported: journal.Journal | None = None
said_in_force: set[tuple[str, str, str]] = set()


def log() -> journal.Journal:
    """Opens this process's journal on first use: launchers load the probes too, and record nothing."""
    global _reported
    current = journal.current() or journal.begin(None)
    if current is not _reported:
        _reported = current
        if imports.WATCHER.sources and not current.stamp.worker:
            imports.WATCHER.sources.report(current)
        for name, reason in _early_troubles:
            current.trouble(name, reason)
    return current


def emit(sighting: ProbeEvidence, where: str = "") -> None:
    log().probe(sighting.name, msgspec.to_builtins(sighting, str_keys=True), where)


def in_force(setting: str, value: Any, where: str) -> None:
    """Record, once for each value, a setting as the object that does the work has it."""
    value, current = plain_data(value, setting), log()
    if (key := (current.stamp.id, setting, repr(value))) not in said_in_force and len(said_in_force) < 2000:
        said_in_force.add(key)
        current.probe(IN_FORCE + setting, value, where)


def trouble(names: str, reason: str) -> None:
    """`names` are those of the evidence that is lost, without `probe.`, separated by spaces."""
    for name in names.split():
        if journal.opened():
            log().trouble(f"probe.{name}", reason)
        elif len(_early_troubles) < 100:
            _early_troubles.append((f"probe.{name}", reason))


@contextmanager
def guarded(names: str) -> Iterator[None]:
    """Only an error's type and place are recorded: its message could quote the training data."""
    try:
        yield
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_next:
            trace = trace.tb_next
        place = f" in {trace.tb_frame.f_code.co_name}" if trace else ""
        trouble(
            names, f"the probe does not know this library version or object ({type(error).__name__}{place})"
        )


def watched(
    original: Callable[..., Any], probe: Callable[..., Watch | None], names: str
) -> Callable[..., Any]:
    """A probe that is a plain function runs before the call."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        watch = None
        with guarded(names):
            started = probe(*args, **kwargs)
            if started is not None and next(started, started) is None:
                watch = started
        if watch is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException:
            with guarded(names):
                watch.close()
            raise
        with guarded(names):
            _finish(watch, result)
        return result

    return wrapper


def _finish(watch: Watch, result: Any) -> None:
    try:
        watch.send(result)
    except StopIteration:
        return


def wrap(owner: Any, attribute: str, probe: Callable[..., Watch | None], names: str) -> None:
    """Replace a module's function or a class's method. If it is not there, the evidence is lost, with a
    reason."""
    with guarded(names):
        original = inspect.getattr_static(owner, attribute)
        if isinstance(original, (classmethod, staticmethod)):
            setattr(owner, attribute, type(original)(watched(original.__func__, probe, names)))
        else:
            setattr(owner, attribute, watched(original, probe, names))


def caller() -> FrameType:
    """The nearest frame that is not asrun's."""
    frame = sys._getframe(1)
    while frame.f_back and package_of(frame) in ("asrun", "contextlib"):
        frame = frame.f_back
    return frame


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_users(frame: FrameType) -> bool:
    return package_of(frame) not in FRAMEWORKS


def arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a method's caller passed, by name, without `self`."""
    names = list(inspect.signature(function).parameters)[1:]
    return dict(zip(names, args, strict=False)) | kwargs
