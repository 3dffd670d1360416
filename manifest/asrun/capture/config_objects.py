"""Captures what the user passed to a config's constructor or set on it, before the framework rewrote it.

Nothing is stored on the object, so that `training_args.bin` stays byte for byte the same.
"""

import copy
import dataclasses
import inspect
import sys
import weakref
from collections.abc import Callable, Container
from contextlib import suppress
from types import FrameType
from typing import Any

from asrun.capture import authors
from asrun.capture.users_call import acts_on, positional
from asrun.instrument.evidence import guarded
from asrun.instrument.patch import arguments, is_inner_call
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.setting_request import SettingRequest, request
from asrun_schema.probe_evidence.base import ARGUMENTS
from asrun_verify.settings.naming.aliases import setting_of
from asrun_verify.values.compare import same
from asrun_verify.values.plain_data import plain_data

_EVERY_FIELD = 0.6
"""A call that passes this share of the fields comes from a parser, a loader or a copy, not from a person."""
_DERIVED = ("fsdp_config", "do_eval", "torch_compile_backend", "greater_is_better", "metric_for_best_model")
"""The framework fills these in from other fields, so a finished object does not show who set them."""


@dataclasses.dataclass
class _GivenValues:
    """Holds the values that one config object was given."""

    instance: weakref.ref[Any]
    values: dict[str, Any]
    by_library: set[str]
    """These are the names of the values that a library passed on the user's behalf."""
    unassigned: dict[str, Any]
    """These are the fields that the constructor has yet to assign, with the defaults of their class."""

    def note(self, name: str, value: Any, is_users: bool) -> None:
        """Keep a value. A library's never takes the place of the user's, which the run is still held to."""
        if is_users:
            self.values[name] = _kept(value)
            self.by_library.discard(name)
        elif name in self.by_library or self.values.get(name) is None:
            self.values[name] = _kept(value)
            self.by_library.add(name)


class ConfigObjects(Watcher):
    """Keeps what each config object was given, for as long as the object lives."""

    def __init__(self) -> None:
        self._by_id: dict[int, _GivenValues] = {}
        """A dataclass cannot be hashed, so it is kept by its id."""

    def given_to(self, instance: Any) -> _GivenValues | None:
        """Return what the object was given, or None if it was unpickled or built before recording began."""
        return self._by_id.get(id(instance))

    def alive(self) -> list[_GivenValues]:
        """List what each living object was given, the oldest first."""
        return list(self._by_id.values())

    def add(self, instance: Any, values: dict[str, Any], unassigned: dict[str, Any]) -> None:
        key = id(instance)
        reference = weakref.ref(instance, lambda _: self._by_id.pop(key, None))
        self._by_id[key] = _GivenValues(reference, values, _by_library(values), unassigned)


def capture(
    base: Any,
    ignores_argument: Callable[[str, FrameType], bool] = lambda name, caller: False,
    ignores_assignment: Callable[[str, Any, Any], bool] = lambda name, value, before: False,
    searches: Container[str] = (),
) -> None:
    """Note what is given to `base` and its subclasses, except what the library's adapter says to ignore.

    `searches` names the library's functions that assign the values of the user's hyperparameter search.
    A dataclass subclass never calls its parent's `__init__`, but `__new__` sees it.
    """

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        instance: Any = object.__new__(cls)
        if args or kwargs or sys._getframe(1).f_code.co_name not in ("__newobj__", "_reconstruct", "load"):
            with guarded(ARGUMENTS):
                passed, defaults = arguments(instance.__init__.__func__, args, kwargs), _defaults(cls)
                caller = sys._getframe(1)
                ignored = {name for name in passed if ignores_argument(name, caller)}
                chosen = {n: value for n, value in _chosen(passed, defaults).items() if n not in ignored}
                unassigned = {n: value for n, value in defaults.items() if n not in ignored}
                SESSION.watcher(ConfigObjects).add(instance, chosen, unassigned)
        return instance

    def note(instance: Any, name: str, value: Any, frame: FrameType) -> None:
        if given := SESSION.watcher(ConfigObjects).given_to(instance):
            frame = _assigner(frame, instance, name)
            if name in given.unassigned:
                _note_first_value(given, name, value, frame)
            elif not ignores_assignment(name, value, given.values.get(name)):
                is_users = _is_by_the_user(frame, instance, name, value, searches)
                if is_users is not None:
                    given.note(name, value, is_users)

    new.__signature__ = inspect.signature(base.__init__)  # type: ignore[attr-defined]
    base.__new__ = staticmethod(new)
    # A `__setattr__` that a library put on a subclass before now does not lead to the one that is set here.
    for cls in [*(each for each in _subclasses(base) if "__setattr__" in vars(each)), base]:
        cls.__setattr__ = _noting(cls.__setattr__, note)


def _subclasses(base: Any) -> set[Any]:
    return {each for child in base.__subclasses__() for each in (child, *_subclasses(child))}


def _noting(assign: Callable[..., None], note: Callable[..., None]) -> Callable[..., None]:
    """Make a `__setattr__` that assigns, and then has each public attribute noted."""

    def set_attribute(instance: Any, name: str, value: Any) -> None:
        assign(instance, name, value)
        if not name.startswith("_"):
            with guarded(ARGUMENTS):
                note(instance, name, value, sys._getframe(1))

    return set_attribute


def _by_library(passed: dict[str, Any]) -> set[str]:
    """Name the arguments that a library chose. Those copied from the user's config stay the user's."""
    if not (chosen := {name for name, origin in authors.origins(passed).items() if origin == "default"}):
        return set()
    copied = {
        name
        for given in SESSION.watcher(ConfigObjects).alive()
        for name in (given.values.keys() - given.by_library) & passed.keys()
        if _equal(given.values[name], passed[name])
    }
    return chosen - copied


def _assigner(frame: FrameType, instance: Any, name: str) -> FrameType:
    """Find the frame that assigns the attribute, outside whatever a library has put around `__setattr__`."""
    while frame.f_back and frame.f_code.co_argcount <= 3 and not authors.is_users(frame):
        first, second = [*positional(frame), None, None][:2]
        if first is not instance or not isinstance(second, str) or second != name:
            break
        frame = frame.f_back
    return frame


def _note_first_value(given: _GivenValues, name: str, value: Any, frame: FrameType) -> None:
    """Keep what the constructor gave a field that its caller left out, if that is not the class's default.

    A subclass may have a constructor of its own, with other defaults.
    """
    default = given.unassigned.pop(name)
    if name not in given.values and value is not default and not _equal(value, default):
        call = authors.users_call(frame)
        # The user's own subclass may pass a value on to its parent's constructor.
        is_users = bool(call and call.caller.f_code.co_name == "__init__" and name in call.passed())
        given.note(name, value, is_users)


def _is_by_the_user(
    frame: FrameType, instance: Any, name: str, value: Any, searches: Container[str]
) -> bool | None:
    """Tell whether the user made this frame's assignment, or a library did.

    Return None if it makes no setting, because the object or its trainer only works out what it was given.
    """
    code = frame.f_code
    if authors.is_users(frame):
        is_generated = code.co_filename == "<string>" and _builds(frame, instance)
        return None if is_generated or code.co_name == "__post_init__" else True
    if any(_builds(each, instance) for each in authors.frames_from(frame)):
        return None
    if code.co_name in searches or ((call := authors.users_call(frame)) and call.is_method_of(instance)):
        return True
    return None if is_inner_call(frame) else authors.origins({name: value}, frame)[name] == "captured"


def _builds(frame: FrameType, instance: Any) -> bool:
    return frame.f_code.co_name in ("__init__", "__post_init__") and acts_on(frame, instance)


def _kept(value: Any) -> Any:
    """Copy a collection, because frameworks extend lists in place."""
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


def _chosen(passed: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that someone chose, which are all of them unless most fields are passed."""
    if len(passed) >= max(15, _EVERY_FIELD * len(defaults)):
        return _told_apart(passed, defaults)
    return {name: _kept(value) for name, value in passed.items()}


def _told_apart(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Pick out the values that someone chose, from a value for every field.

    Those are the ones that differ from the defaults. A copy of another config gets what the user set on that
    one.
    """
    changed = {name: value for name, value in values.items() if not _is_default(value, defaults.get(name))}
    originals = [(given, given.instance()) for given in SESSION.watcher(ConfigObjects).alive()]
    for given, original in reversed(originals):
        copied = {
            name
            for name, value in changed.items()
            if hasattr(original, name) and _is_copy(name, value, original)
        }
        if len(copied) > max(3, len(changed) / 2):
            changed = {
                name: given.values.get(name, value)
                for name, value in changed.items()
                if name not in copied or name in given.values
            }
            changed |= {
                name: value
                for name, value in given.values.items()
                if name in values and name not in changed and _equal(values[name], value)
            }
            break
    return {name: _kept(value) for name, value in changed.items()}


def _is_default(value: Any, default: Any) -> bool:
    """Compare a value with its default. A parser turns a default such as "no" into its flag's type."""
    return _equal(value, default) or (value is False and isinstance(default, str) and default == "no")


def _is_copy(name: str, value: Any, original: Any) -> bool:
    """Tell whether a value was copied from the original's field of this name.

    `to_dict()` blanks whatever is called a token, and drops what is None from nested configs.
    """
    own = getattr(original, name)
    return (
        _equal(value, own)
        or value == f"<{name.upper()}>"
        or (isinstance(value, dict) and dataclasses.is_dataclass(own))
    )


def requests_of(instance: Any, prefix: str = "", settings: str = "") -> list[SettingRequest]:
    """List every field of a config object: the user-set ones first, and then the defaults.

    `prefix` goes before each field's name, and `settings` before the name by which its setting is looked up.
    """
    where, defaults = type(instance).__name__, _defaults(type(instance))
    given = SESSION.watcher(ConfigObjects).given_to(instance)
    values = given.values if given else _chosen_by_value(instance, defaults, settings)
    requests = [
        request(prefix + name, value, where, "captured", setting_of(settings + name))
        for name, value in values.items()
    ]
    by_library = given.by_library if given else ()
    for each in requests:  # None leaves the choice to the framework.
        if each.value is None or each.name.removeprefix(prefix) in by_library:
            each.origin = "default"
    requests.sort(key=lambda each: each.origin == "default")
    left = {name: value for name, value in defaults.items() if name not in values}
    return requests + [
        request(prefix + name, value, f"{where}'s default", "default", setting_of(settings + name))
        for name, value in left.items()
    ]


def _chosen_by_value(instance: Any, defaults: dict[str, Any], settings: str) -> dict[str, Any]:
    """Work out the known settings that someone chose for an object whose construction was not seen."""
    now = {name: getattr(instance, name, None) for name in defaults}
    known = {
        name: value
        for name, value in now.items()
        if setting_of(settings + name) and not dataclasses.is_dataclass(value)
    }
    return {
        name: value for name, value in _told_apart(known, defaults).items() if value and name not in _DERIVED
    }
