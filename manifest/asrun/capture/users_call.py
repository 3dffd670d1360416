"""Reads from the stack what the user's code passed in the call that is under way.

A library may wrap the function that asrun watches in any number of its own. What the user wrote is then found
where the user's code ends and the library's begins.
"""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from asrun_verify.settings.naming.aliases import setting_of

_PLAIN = (bool, int, float, str)


class UsersCall(NamedTuple):
    """Holds a call from the user's code into a library."""

    caller: FrameType
    """This is the user's frame."""
    callee: FrameType
    """This is the frame of the function that the user called."""

    def passed(self) -> dict[str, Any]:
        """Return the arguments that the user passed, by name. A dict among them adds its own keys."""
        code, values = self.callee.f_code, arguments_of(self.callee)
        written = _keywords(self.caller.f_code, self.caller.f_lasti)
        defaults = _defaults(self.callee) if values else {}
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        passed = {
            name: value
            for name, value in values.items()
            if name in written
            or name not in parameters
            or (defaults is not None and (name not in defaults or defaults[name] is not value))
        }
        dicts = [value for value in (*passed.values(), *positional(self.callee)) if type(value) is dict]
        return {key: value for each in dicts for key, value in each.items() if type(key) is str} | passed

    def is_method_of(self, instance: Any) -> bool:
        """Tell whether the user called a public method of this object, such as `args.set_optimizer`."""
        name = self.callee.f_code.co_name
        return not name.startswith("_") and hasattr(type(instance), name) and acts_on(self.callee, instance)


def is_among(passed: dict[str, Any], name: str, value: Any) -> bool:
    """Tell whether a library that uses this value under this name only hands on what the user passed.

    The name may have changed on the way. Then both must stand for one setting, or the value must be the very
    object that was passed, and of a kind that Python does not share as it does `True`, `2` and `"none"`.
    """
    setting = setting_of(name)
    for keyword, given in passed.items():
        is_same = given is value or (type(given) is type(value) and type(value) in _PLAIN and given == value)
        if is_same and (
            keyword == name
            or (setting is not None and setting_of(keyword) == setting)
            or (given is value and type(value) in (float, list, dict))
        ):
            return True
    return False


def arguments_of(frame: FrameType) -> dict[str, Any]:
    """Return a running function's parameters and further keyword arguments, with their present values."""
    code = frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount
    if not count and not code.co_flags & inspect.CO_VARKEYWORDS:
        return {}
    values = frame.f_locals
    found = {name: values[name] for name in code.co_varnames[:count] if name in values}
    if code.co_flags & inspect.CO_VARKEYWORDS:
        further = values.get(code.co_varnames[count + bool(code.co_flags & inspect.CO_VARARGS)])
        found |= further if type(further) is dict else {}
    return found


def positional(frame: FrameType) -> list[Any]:
    """List the present values of a running function's positional parameters, with those of `*args`."""
    code = frame.f_code
    if not code.co_argcount and not code.co_flags & inspect.CO_VARARGS:
        return []
    values = frame.f_locals
    found = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        further = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        found += further if type(further) is tuple else ()
    return found


def acts_on(frame: FrameType, instance: Any) -> bool:
    """Tell whether this object is the first argument of a running function."""
    return next(iter(positional(frame)), None) is instance


@lru_cache(maxsize=256)
def _keywords(code: CodeType, offset: int) -> tuple[str, ...]:
    """Return the keywords that are written in the call at this offset. Those behind `**` are not."""
    steps = takewhile(lambda step: step.offset <= offset, dis.get_instructions(code))
    names = [step for step in steps if step.opname not in ("PRECALL", "EXTENDED_ARG")][-2:]
    if len(names) == 2 and (names[0].opname == "KW_NAMES" or names[1].opname.endswith("_KW")):
        keywords = code.co_consts[names[0].arg or 0]
        return keywords if isinstance(keywords, tuple) else ()
    return ()


def _defaults(frame: FrameType) -> dict[str, Any] | None:
    """Return the defaults of a running function, or None if its module does not hold the function."""
    for function in _functions_named(frame.f_code.co_name, frame.f_globals):
        if function.__code__ is frame.f_code:
            names = reversed(frame.f_code.co_varnames[: frame.f_code.co_argcount])
            last = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
            return last | (function.__kwdefaults__ or {})
    return None


def _functions_named(name: str, module: dict[str, Any]) -> Iterator[FunctionType]:
    """Yield the module's function of this name, and its classes' methods, each also without its wrappers."""
    classes = [value for value in list(module.values()) if issubclass(type(value), type)]
    for found in (module.get(name), *(vars(each).get(name) for each in classes)):
        function = found.__func__ if type(found) in (staticmethod, classmethod) else found  # type: ignore[union-attr]
        if type(function) is FunctionType:
            yield from (each for each in (function, inspect.unwrap(function)) if type(each) is FunctionType)
