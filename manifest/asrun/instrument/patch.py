"""Wraps a library's function so that a probe sees each call, and can neither change nor break it."""

import functools
import inspect
import sys
from collections.abc import Callable, Generator
from types import FrameType
from typing import Any

from asrun.instrument.evidence import guarded, record_failure
from asrun_schema.probe_evidence.base import EvidenceKind

Watch = Generator[None, Any, None]
"""A probe's body. It runs up to its `yield` before the call, and is sent the result after it."""
_WRAPPED_LIBRARIES = frozenset(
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


def watched(
    original: Callable[..., Any], probe: Callable[..., Watch | None], *kinds: EvidenceKind
) -> Callable[..., Any]:
    """Return `original` with the probe around it. A probe that is not a generator runs before the call."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        watch = None
        try:
            started = probe(*args, **kwargs)
            if started is not None and next(started, started) is None:
                watch = started
        except Exception as error:
            record_failure(kinds, error)
        if watch is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException:
            with guarded(*kinds):
                watch.close()
            raise
        with guarded(*kinds):
            _finish(watch, result)
        return result

    return wrapper


def _finish(watch: Watch, result: Any) -> None:
    try:
        watch.send(result)
    except StopIteration:
        return


def wrap(owner: Any, attribute: str, probe: Callable[..., Watch | None], *kinds: EvidenceKind) -> None:
    """Put the probe around a module's function or a class's method.

    If there is no such attribute, the evidence is recorded as missing.
    """
    with guarded(*kinds):
        original = inspect.getattr_static(owner, attribute)
        if isinstance(original, (classmethod, staticmethod)):
            setattr(owner, attribute, type(original)(watched(original.__func__, probe, *kinds)))
        else:
            setattr(owner, attribute, watched(original, probe, *kinds))


def caller() -> FrameType:
    """Return the nearest frame that is not asrun's."""
    frame = sys._getframe(1)
    while frame.f_back and package_of(frame) in ("asrun", "contextlib"):
        frame = frame.f_back
    return frame


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_inner_call(frame: FrameType) -> bool:
    """Tell whether the frame is in a library that asrun wraps, which is then carrying out a setting itself.

    Any other call makes a setting. `recorder/user_code.py` says whether the user made it.
    """
    return package_of(frame) in _WRAPPED_LIBRARIES


def arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that a method's caller passed, by name, without `self`."""
    names = list(inspect.signature(function).parameters)[1:]
    return dict(zip(names, args, strict=False)) | kwargs
