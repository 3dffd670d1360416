"""Watches configs whose keys are attributes: namespaces, dataclasses and pydantic models."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType, MethodType
from typing import Any

from asrun.analysis.frames import Instruction
from asrun.analysis.unread_keys.key_tree import KeyTree, Trail, keys_of_dict
from asrun.capture.reads.callers import Callers, module_of, spells
from asrun.capture.reads.watcher import config_reads, steps_done
from asrun.recorder.user_code import is_users_file
from asrun_schema.nesting import DEEPEST

_plain = object.__getattribute__
_WHOLE = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__")
_KEEPING_THE_CLASS = ("copy", "deepcopy", "replace", "_replace", "model_copy", "__copy__", "__deepcopy__")
_CONSTRUCTORS = ("__post_init__", "model_post_init")
HF_PARSERS = ("transformers.hf_argparser", "trl.scripts._hf_argparser")
_last_read = config_reads().last_read
"""The watcher's own dict, looked up once because every read of a watched attribute needs it."""


class _WatchingMethod:
    """Makes a function a method. A pickler that copies the class by value gets `object`'s own instead."""

    def __init__(self, function: Callable[..., Any], kind: type) -> None:
        self.function, self.kind = function, kind

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self.function if instance is None else MethodType(self.function, instance)

    def __reduce__(self) -> Any:
        reads = config_reads()
        with reads.ledger.or_blind():
            reads.classes[self.kind].lose()
        return getattr, (object, "__getattribute__")


def members(value: Any) -> dict[str, Any] | None:
    """Return the keys and values of a config object without a read being seen, or None for another value."""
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


def keys_of(value: Any, depth: int = 0) -> KeyTree | None:
    """Return the keys of a config object or a dict, with those nested in it."""
    if (own := members(value)) is None or depth > DEEPEST:
        return keys_of_dict(value)
    return KeyTree.of({name: keys_of(item, depth + 1) for name, item in own.items()})


def watch(value: Any, origin: Trail, depth: int = 0) -> None:
    """Watch the object and those nested in it. The keys of any that cannot be watched escape."""
    reads, kind, own, keys = config_reads(), type(value), members(value), keys_of(value)
    if keys is None:
        return
    if own is None or depth > DEEPEST or not can_watch(kind):
        reads.ledger.use(keys.names, "escaped")
        return
    if kind not in reads.classes:
        reads.watch(kind, {"__getattribute__": _WatchingMethod(_getattribute, kind)})
    reads.classes[kind].add(origin)
    # An InitVar is used without ever being an attribute.
    reads.ledger.use(getattr(kind, "__dataclass_fields__", {}).keys() - own.keys(), "escaped")
    for function in _constructors(kind):
        reads.trails.add(Trail(getattr(function, "__code__", None), keys, "constructed"))
    for item in own.values():
        watch(item, origin, depth + 1)


def can_watch(kind: Any) -> bool:
    """Tell whether every read of the class can be seen.

    A library's class has readers that only the library knows, and so has one with lookups of its own.
    """
    if kind.__module__ == "argparse":
        return True
    is_users = is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    made = getattr(inspect.unwrap(kind.__init__), "__code__", None)
    has_own_init = made is not None and is_users_file(made.co_filename)
    return is_users and not has_own_init and kind.__getattribute__ in (_plain, _getattribute)


def _constructors(kind: Any) -> Iterator[Any]:
    """Yield the functions that ran on the object before it was handed over."""
    for name in _CONSTRUCTORS:
        function = getattr(kind, name, None)
        if function and not str(function.__module__).startswith("pydantic."):
            yield function
    if decorators := getattr(kind, "__pydantic_decorators__", None):
        yield from (each.func for each in decorators.model_validators.values())


def _getattribute(self: Any, name: str) -> Any:
    if name in _last_read:
        _last_read[name] = steps_done()
    elif name[:2] != "__" or name in _WHOLE:
        with config_reads().ledger.or_blind():
            _touched(self, name, sys._getframe(1))
    return _plain(self, name)


def _touched(value: Any, name: str, frame: FrameType) -> None:
    """Note a read of one attribute, or a view or a pickle of the whole object."""
    reads, callers = config_reads(), Callers(frame)
    if callers.is_no_use or _stays_watched(callers):
        return
    if name == "__dict__":
        _viewed(value, callers.instruction)
    elif name in _WHOLE:
        if not reads.trails.offered.isdisjoint(members(value) or ()):
            for kind in type(value).__mro__:
                if kind in reads.classes:
                    reads.classes[kind].pickled(callers)
    elif module_of(frame) == "dataclasses":
        _viewed(value, callers.instruction)
    elif spells(frame, name):
        reads.note_read(name, frame)
        if name not in (own := members(value) or {}) and not hasattr(type(value), name):
            reads.trails.lacked(own, [name])
    else:
        keys = KeyTree.of({name: keys_of(_member(value, name))})
        reads.trails.add(Trail(callers.instruction, keys.mixed(), "view"))


def _stays_watched(callers: Callers) -> bool:
    """Tell whether the object is only being filled, compared, or copied to another of its class."""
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


def _viewed(value: Any, instruction: Instruction | None) -> None:
    """Open a trail for the dict of an object's keys, whose reads are not seen."""
    reads, view = config_reads(), (instruction, type(value), tuple(members(value) or ()))
    if view not in reads.handled and (keys := keys_of(value)):
        reads.handled.add(view)
        reads.trails.add(Trail(instruction, keys, "view"))
