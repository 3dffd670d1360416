"""Where a call was made, and where the value that it passed came from, for the read-back rule."""

import ast
import copy
import os
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from asrun.analysis import expressions
from asrun.analysis.origins import Origin, Tracer, Variable
from asrun_verify.context.self_comparison import reads_config
from asrun_verify.values.plain_data import publishable

_LONGEST_LITERAL = 40
_CONFIG_TYPES = (
    "Namespace",
    "DictConfig",
    "PretrainedConfig",
    "PreTrainedConfig",
    "TrainingArguments",
    "Config",
)
_configured: dict[str | None, list[tuple[Variable, str | None]]] = {}
"""By field, the configured variables with the recorded expression. Whole configs are under None."""


class CallSite(NamedTuple):
    where: str
    expression: str | None = None
    config: str | None = None
    callers: int = 0
    """How many frames above the call supply its value, as those of a logging helper do."""


def place_of(frame: FrameType) -> str:
    return publishable(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")


def forget() -> None:
    _configured.clear()


def configuring(frame: FrameType, function: str, position: int, field: str | None = None) -> CallSite:
    """With no `field`, the argument is a whole config."""
    try:
        origin = Tracer(frame, field or "").argument(function, position, "value" if field else "config")
        expression = _expression(origin, field)
        variables = [(each.variable, expression) for each in _copies(origin) if each.variable]
        _configured[field] = variables + ([] if field else _configured.get(None, []))
        return CallSite(place_of(frame), expression)
    except Exception:
        return CallSite(place_of(frame))


def observing(frame: FrameType, field: str) -> CallSite:
    try:
        tracer = Tracer(frame, field)
        origin = tracer.argument("observe", 1, "value")
        expression, config = _read_back(origin, field) or (_expression(origin, field), None)
        return CallSite(place_of(frame), expression, config, tracer.callers)
    except Exception:
        return CallSite(place_of(frame))


def _read_back(origin: Origin, field: str) -> tuple[str | None, str | None] | None:
    """The configured expression or the config that the value is read from, if it has no other source."""
    if variable := origin.variable:
        for configured, expression in _configured.get(field, []):
            if _lies_in(variable, configured) and expression:
                return expression, None
        if variable.keys and (kind := _config_type(variable, field)):
            return _path(variable, field), kind
    if isinstance(origin.node, ast.Call) and expressions.name_of(origin.node) == "parse_args":
        return _spelt(origin.node), "Namespace"
    found = [_read_back(source, field) for source in origin.sources]
    return found[0] if found and all(found) else None


def _lies_in(variable: Variable, other: Variable) -> bool:
    is_bound_alike = variable.binding == other.binding or None in (variable.binding, other.binding)
    keys_agree = all(a == b or None in (a, b) for a, b in zip(variable.keys, other.keys, strict=False))
    return (
        variable.name == other.name
        and is_bound_alike
        and keys_agree
        and len(variable.keys) >= len(other.keys)
    )


def _config_type(variable: Variable, field: str) -> str | None:
    if variable.kind and any(base.__name__ in _CONFIG_TYPES for base in variable.kind.__mro__):
        return variable.kind.__name__
    was_configured = any(_lies_in(variable, whole) for whole, _ in _configured.get(None, []))
    return "config" if was_configured or reads_config(_path(variable, field)) else None


def _copies(origin: Origin) -> Iterator[Origin]:
    """The value under each name that it certainly had, back to where it was computed."""
    yield origin
    if origin.node is None and len(origin.sources) == 1:
        yield from _copies(origin.sources[0])


def _expression(origin: Origin, field: str | None) -> str | None:
    """A literal says nothing about where its value came from. What is computed stands in brackets."""
    *_, last = chain = list(_copies(origin))
    if variables := [each.variable for each in chain if each.variable]:
        first = variables[-1]
        line = f" (line {first.binding[1][0]})" if field and first.binding and not first.keys else ""
        return _path(first, field or "") + line
    return f"({_spelt(last.node)})" if last.node and expressions.has_names(last.node) else None


def _path(variable: Variable, field: str) -> str:
    keys = (field.rpartition(".")[2] if key is None else key for key in variable.keys)
    parts = (f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in keys)
    return publishable(variable.name + "".join(parts))[:300]


def _spelt(node: ast.expr) -> str:
    """A literal may be a credential or data, so only short numbers, and texts that are keys, are kept."""
    node = copy.deepcopy(node)
    keys = [inner.slice for inner in ast.walk(node) if isinstance(inner, ast.Subscript)]
    for inner in ast.walk(node):
        if isinstance(inner, ast.Call) and ast.unparse(inner.func).endswith((".get", "getattr")):
            keys += inner.args[isinstance(inner.func, ast.Name) :][:1]
    for inner in ast.walk(node):
        is_text = (
            isinstance(inner, ast.Constant) and isinstance(inner.value, (str, bytes)) and inner not in keys
        )
        if isinstance(inner, ast.Constant) and (is_text or len(repr(inner.value)) > _LONGEST_LITERAL):
            inner.value = ...
    return publishable(ast.unparse(node))[:300]
