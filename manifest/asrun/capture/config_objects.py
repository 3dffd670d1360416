"""What the user passed to a config's constructor or set on it later, before the framework rewrote it.

Nothing is stored on the object, so that `training_args.bin` stays byte for byte the same.
"""

import copy
import dataclasses
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from asrun.capture.authors import origin_of_call
from asrun.instrument.evidence import guarded
from asrun.instrument.patch import arguments, is_inner_call
from asrun.recorder.setting_request import SettingRequest, request
from asrun_schema.probe_evidence.base import ARGUMENTS
from asrun_verify.settings.names import setting_of
from asrun_verify.values.compare import same
from asrun_verify.values.plain_data import plain_data

_EVERY_FIELD = 0.6
"""A call that passes this share of the fields comes from a parser, a loader or a copy, not from typing."""


class _Typed:
    def __init__(self, instance: Any, values: dict[str, Any]) -> None:
        self.instance, self.values = weakref.ref(instance, functools.partial(_forget, id(instance))), values
        self.by_library: set[str] = set()
        """The values that a library passed on the user's behalf."""


_typed: dict[int, _Typed] = {}


def _forget(key: int, _: object) -> None:
    if _typed:
        _typed.pop(key, None)


def capture(
    base: Any,
    ignores_argument: Callable[[str, FrameType], bool] = lambda name, caller: False,
    ignores_assignment: Callable[[str, Any, Any], bool] = lambda name, value, before: False,
) -> None:
    """Note what is given to `base` and its subclasses, except what the library's adapter says to ignore.

    A dataclass subclass never calls its parent's `__init__`, but `__new__` sees it.
    """

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        instance: Any = object.__new__(cls)
        if args or kwargs or sys._getframe(1).f_code.co_name not in ("__newobj__", "_reconstruct", "load"):
            with guarded(ARGUMENTS):
                passed = _passed(cls, arguments(instance.__init__.__func__, args, kwargs))
                caller = sys._getframe(1)
                passed = {name: value for name, value in passed.items() if not ignores_argument(name, caller)}
                typed = _Typed(instance, passed)
                typed.by_library = _by_library(passed)
                _typed[id(instance)] = typed
        return instance

    def set_attribute(instance: Any, name: str, value: Any) -> None:
        assign(instance, name, value)
        if name[0] != "_" and id(instance) in _typed and _by_hand(sys._getframe(1)):
            typed = _typed[id(instance)]
            if not ignores_assignment(name, value, typed.values.get(name)):
                typed.values[name] = _kept(value)
                typed.by_library.discard(name)
                if not is_inner_call(sys._getframe(1)) and origin_of_call() == "default":
                    typed.by_library.add(name)

    assign = base.__setattr__
    new.__signature__ = inspect.signature(base.__init__)  # type: ignore[attr-defined]
    base.__new__, base.__setattr__ = staticmethod(new), set_attribute


def _by_library(passed: dict[str, Any]) -> set[str]:
    """A library that copies the user's config passes on what the user typed for it."""
    if origin_of_call() == "captured":
        return set()
    copied = {
        name
        for typed in list(_typed.values())
        for name in (typed.values.keys() - typed.by_library) & passed.keys()
        if _equal(typed.values[name], passed[name])
    }
    return passed.keys() - copied


def _by_hand(frame: Any) -> bool:
    """`args.set_optimizer(...)` and a hyperparameter search set on the user's behalf."""
    code = frame.f_code
    if is_inner_call(frame):
        return bool(
            code.co_name == "_hp_search_setup"
            or (code.co_name.startswith("set_") and "training_args" in code.co_filename)
        )
    return code.co_name != "__post_init__" and not code.co_filename.startswith("<string")


def _kept(value: Any) -> Any:
    """Frameworks extend lists in place."""
    return copy.copy(value) if isinstance(value, (list, set, dict)) else value


def _defaults(cls: Any) -> dict[str, Any]:
    defaults = {}
    for field in dataclasses.fields(cls):
        if field.init and field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
        elif field.init and field.default_factory is not dataclasses.MISSING:
            with suppress(Exception):
                defaults[field.name] = field.default_factory()
    return defaults


def _equal(first: Any, second: Any) -> bool:
    return same(plain_data(first), plain_data(second))


def _passed(cls: Any, passed: dict[str, Any]) -> dict[str, Any]:
    defaults = _defaults(cls)
    if len(passed) >= max(15, _EVERY_FIELD * len(defaults)):
        return _told_apart(passed, defaults)
    return {name: _kept(value) for name, value in passed.items()}


def _told_apart(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Of a value for every field, those that someone chose. A copy has what was typed for its original."""
    changed = {name: value for name, value in values.items() if not _equal(value, defaults.get(name))}
    originals = [(typed, typed.instance()) for typed in list(_typed.values())]
    for typed, original in reversed(originals):
        copied = {
            name
            for name, value in changed.items()
            if hasattr(original, name) and _is_copy(name, value, original)
        }
        if len(copied) > max(3, len(changed) / 2):
            changed = {
                name: typed.values.get(name, value)
                for name, value in changed.items()
                if name not in copied or name in typed.values
            }
            break
    return {name: _kept(value) for name, value in changed.items()}


def _is_copy(name: str, value: Any, original: Any) -> bool:
    """`to_dict()` blanks whatever is called a token, and drops what is None from nested configs."""
    own = getattr(original, name)
    return (
        _equal(value, own)
        or value == f"<{name.upper()}>"
        or (isinstance(value, dict) and dataclasses.is_dataclass(own))
    )


def typed_for(instance: Any) -> dict[str, Any] | None:
    """None for an object that was built before the recording began, or was unpickled."""
    found = _typed.get(id(instance))
    return found.values if found else None


def requests_of(instance: Any, prefix: str = "", settings: str = "") -> list[SettingRequest]:
    """Every field: what was typed first, and then the defaults. `settings` prefixes their conventional
    names."""
    where, defaults = type(instance).__name__, _defaults(type(instance))
    typed = typed_for(instance)
    if typed is None:
        now = {name: getattr(instance, name, None) for name in defaults}
        known = {
            name: value
            for name, value in now.items()
            if setting_of(settings + name) and not dataclasses.is_dataclass(value)
        }
        typed = {
            name: value
            for name, value in _told_apart(known, defaults).items()
            if value and name not in _DERIVED
        }
    requests = [
        request(prefix + name, value, where, "captured", setting_of(settings + name))
        for name, value in typed.items()
    ]
    by_library = _typed[id(instance)].by_library if id(instance) in _typed else ()
    for each in requests:  # None leaves the choice to the framework.
        if each.value is None or each.name.removeprefix(prefix) in by_library:
            each.origin = "default"
    requests.sort(key=lambda each: each.origin == "default")
    left = {name: value for name, value in defaults.items() if name not in typed}
    return requests + [
        request(prefix + name, value, f"{where}'s default", "default", setting_of(settings + name))
        for name, value in left.items()
    ]


_DERIVED = ("fsdp_config", "do_eval", "torch_compile_backend", "greater_is_better", "metric_for_best_model")
