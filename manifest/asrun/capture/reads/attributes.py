"""Watches configs whose keys are attributes: namespaces, dataclasses and pydantic models."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from asrun.capture.reads import classes, ledger, trails
from asrun.capture.reads.callers import Callers, Site, module_of, spells
from asrun.capture.reads.classes import Method, Watched, last_read, steps_done
from asrun.capture.reads.held import Held, of_dict
from asrun.capture.reads.trails import Trail
from asrun.recorder.user_code import is_users_file
from asrun_schema.nesting import DEEPEST

_plain = object.__getattribute__
_WHOLE = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__")
_KEEPING_THE_CLASS = ("copy", "deepcopy", "replace", "_replace", "model_copy", "__copy__", "__deepcopy__")
_CONSTRUCTORS = ("__post_init__", "model_post_init")
HF_PARSERS = ("transformers.hf_argparser", "trl.scripts._hf_argparser")


def members(value: Any) -> dict[str, Any] | None:
    """The keys of a config object, taken without a read being seen."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: _member(value, field.name) for field in dataclasses.fields(kind)}
    if hasattr(kind, "__pydantic_validator__") or kind.__module__ == "argparse":
        return dict(_member(value, "__dict__") or {})
    return None


def _member(value: Any, name: str) -> Any:
    try:
        return _plain(value, name)
    except AttributeError:
        return None


def held_by(value: Any, depth: int = 0) -> Held | None:
    if (own := members(value)) is None or depth > DEEPEST:
        return of_dict(value)
    return Held.of({name: held_by(item, depth + 1) for name, item in own.items()})


def watch(value: Any, origin: Trail, depth: int = 0) -> None:
    """Watch the object and those nested in it. The keys of any that cannot be watched escape."""
    kind, own, held = type(value), members(value), held_by(value)
    if held is None:
        return
    if own is None or depth > DEEPEST or not can_watch(kind):
        ledger.use(held.names, "escaped")
        return
    (classes.watched.get(kind) or Watched(kind, {"__getattribute__": Method(_getattribute, kind)})).add(
        origin
    )
    # An InitVar is used without ever being an attribute.
    ledger.use(getattr(kind, "__dataclass_fields__", {}).keys() - own.keys(), "escaped")
    for function in _constructors(kind):
        trails.add(Trail(getattr(function, "__code__", None), held, "constructed"))
    for item in own.values():
        watch(item, origin, depth + 1)


def can_watch(kind: Any) -> bool:
    """A library's class has readers that only the library knows, and so has one with lookups of its own."""
    if kind.__module__ == "argparse":
        return True
    is_users = is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    made = getattr(inspect.unwrap(kind.__init__), "__code__", None)
    has_own_init = made is not None and is_users_file(made.co_filename)
    return is_users and not has_own_init and kind.__getattribute__ in (_plain, _getattribute)


def _constructors(kind: Any) -> Iterator[Any]:
    """What ran on the object before it was handed over."""
    for name in _CONSTRUCTORS:
        function = getattr(kind, name, None)
        if function and not str(function.__module__).startswith("pydantic."):
            yield function
    if decorators := getattr(kind, "__pydantic_decorators__", None):
        yield from (each.func for each in decorators.model_validators.values())


def _getattribute(self: Any, name: str) -> Any:
    if name in last_read:
        last_read[name] = steps_done()
    elif name[:2] != "__" or name in _WHOLE:
        with ledger.or_blind():
            _touched(self, name, sys._getframe(1))
    return _plain(self, name)


def _touched(value: Any, name: str, frame: FrameType) -> None:
    callers = Callers(frame)
    if callers.is_no_use or _stays_watched(callers):
        return
    if name == "__dict__":
        _viewed(value, callers.site)
    elif name in _WHOLE:
        if not trails.offered.isdisjoint(members(value) or ()):
            for kind in type(value).__mro__:
                if kind in classes.watched:
                    classes.watched[kind].pickled(callers)
    elif module_of(frame) == "dataclasses":
        _viewed(value, callers.site)
    elif spells(frame, name):
        classes.note_read(name, frame)
        if name not in (own := members(value) or {}) and not hasattr(type(value), name):
            trails.lacked(own, [name])
    else:
        held = Held.of({name: held_by(_member(value, name))})
        trails.add(Trail(callers.site, held.mixed(), "view"))


def _stays_watched(callers: Callers) -> bool:
    """Whether the object is only being filled, compared, or copied to another of its class."""
    if not callers.libraries:
        return False
    first = callers.libraries[0]
    module, function = module_of(first), first.f_code.co_name
    if module == "argparse":
        return function != "_get_kwargs"
    if module in ("copy", "copyreg", "dataclasses") or module.startswith("pydantic."):
        changes = (*_KEEPING_THE_CLASS, "__setattr__", "__eq__")
        return callers.is_in(*changes) and not callers.is_in("asdict", "astuple")
    return module in HF_PARSERS


_views: set[tuple[Site | None, type, tuple[str, ...]]] = set()


def _viewed(value: Any, site: Site | None) -> None:
    key = site, type(value), tuple(members(value) or ())
    if key not in _views and (held := held_by(value)):
        _views.add(key)
        trails.add(Trail(site, held, "view"))
