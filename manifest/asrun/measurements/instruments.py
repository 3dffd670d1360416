"""Names an instrument and digests it: its code, with the settings and the functions that the code reaches."""

import functools
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

from asrun.recorder.content import content_of, digest_with_lf
from asrun.recorder.user_code import LIBRARIES, Owner, owner_of
from asrun_verify.context.measurements import Named

_DEEPEST = 40
_CONTAINERS = (list, set, dict)


def named_by_content(path: Path) -> Named:
    content, with_lf = content_of(path), digest_with_lf(path)
    return Named(str(content.name), content.sha256, None if with_lf == content.sha256 else with_lf)


def identify(instrument: Any) -> Named:
    if isinstance(instrument, (str, os.PathLike)):
        return named_by_content(Path(instrument))
    inner = instrument.func if isinstance(instrument, functools.partial) else instrument
    name = getattr(inner, "__name__", type(inner).__name__)
    return Named(name, hashlib.sha256(repr(_meaning(instrument, {})).encode()).hexdigest())


def _meaning(value: Any, met: dict[int, Any], depth: int = 0) -> Any:
    """Reduce a value to the plain data that is digested.

    An object that is neither data nor the user's own code, such as a model, counts by its type.
    """
    if value is None or isinstance(value, (bool, int, float, str, bytes)):
        return value
    if id(value) in met or depth > _DEEPEST:
        return "..."
    if not isinstance(value, (tuple, frozenset)):  # Whether equal constants are one object is chance.
        met[id(value)] = value
    return [_meaning(part, met, depth + 1) for part in _parts(value)]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, (set, frozenset)):
        return sorted(repr(_meaning(item, {})) for item in value)
    if isinstance(value, dict):
        return list(value.items())
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        return [hashlib.sha256(value.tobytes()).digest()]
    if isinstance(value, re.Pattern):
        return [value.pattern, int(value.flags)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    return _code_parts(value)


def _code_parts(value: Any) -> list[Any]:
    if inspect.isfunction(value) or type(value).__name__ == "_lru_cache_wrapper":
        function = inspect.unwrap(value)
        if not inspect.isfunction(function) or _is_installed(function):
            return [function.__module__, _source(function) or getattr(function, "__qualname__", "")]
        own = _source(function) if function.__name__ != "<lambda>" else None  # A lambda's is its whole line.
        return [own or function.__code__, function.__defaults__, function.__kwdefaults__, *_reached(function)]
    if inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value):
        methods = [] if _is_installed(value) or not inspect.isclass(value) else vars(value).values()
        return [getattr(value, "__name__", ""), *filter(inspect.isfunction, methods)]
    settings = {} if _is_installed(type(value)) else getattr(value, "__dict__", {})
    return [type(value), *((key, item) for key, item in settings.items() if not key.startswith("_"))]


def _source(function: Any) -> str | None:
    with suppress(OSError, TypeError):
        return inspect.getsource(function)
    return None


def _is_installed(value: Any) -> bool:
    module = value if inspect.ismodule(value) else sys.modules.get(str(getattr(value, "__module__", "")))
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return file is None or owner_of(file) in (*LIBRARIES, Owner.PYTHON)


def _reached(function: Any) -> Iterator[Any]:
    """Yield the values that a function's code can reach.

    A global list, set or dict counts only under an upper-case name: others are caches and logs.
    """
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell.cell_contents
    names = list(dict.fromkeys(_names(function.__code__)))
    scopes = [function.__globals__]
    modules = filter(inspect.ismodule, map(function.__globals__.get, names))
    scopes += [vars(module) for module in modules if not _is_installed(module)]
    for scope in scopes:
        for name in names:
            if name in scope and (name.isupper() or not isinstance(scope[name], _CONTAINERS)):
                yield scope[name]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
