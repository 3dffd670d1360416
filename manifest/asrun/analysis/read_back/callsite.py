"""Describes a call of `configure` or `observe`: its place, and where the value that it passed came from."""

import ast
import copy
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from asrun.analysis.frames import Instruction
from asrun.analysis.read_back import expressions
from asrun.analysis.read_back.origins import Instance, Origin, Tracer, Variable
from asrun.analysis.syntax import called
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
_LIVE_TYPES = (
    *("Module", "Optimizer", "LRScheduler", "DataLoader", "Dataset"),
    *("Tensor", "ndarray", "PreTrainedTokenizerBase"),
)
_configured: dict[str | None, list[tuple[Variable, str | None]]] = {}
"""By field, the configured variables with the recorded expression. Whole configs are under None.

It is not on the session, which lies above this module, and which a run from `asrun.start` does not use.
"""


class CallSite(NamedTuple):
    """What the verifier needs to tell whether a call only reads the configured value back."""

    where: str
    expression: str | None = None
    config: str | None = None
    """The type of the config that the value is read from, if it has no other source."""
    callers: int = 0
    """How many frames above the call supply its value, as those of a logging helper do."""


def place_of(frame: FrameType) -> str:
    return publishable(Instruction.of(frame).place)


def forget() -> None:
    """Forget what an earlier run of this process configured."""
    _configured.clear()


def configuring(frame: FrameType, function: str, position: int, field: str | None = None) -> CallSite:
    """Describe a call that configures a field, or else a whole config, and remember its variables."""
    try:
        origin = Tracer(frame, field or "").argument(function, position, "value" if field else "config")
        expression = _expression(origin, field)
        variables = [(each.variable, expression) for each in _copies(origin) if each.variable]
        _configured[field] = variables + ([] if field else _configured.get(None, []))
        return CallSite(place_of(frame), expression)
    except Exception:
        return CallSite(place_of(frame))


def observing(frame: FrameType, field: str) -> CallSite:
    """Describe a call of `observe`. A read-back gets the expression that was configured."""
    try:
        tracer = Tracer(frame, field)
        origin = tracer.argument("observe", 1, "value")
        expression, config = _read_back(origin, field) or (_observed(origin, field), None)
        return CallSite(place_of(frame), expression, config, tracer.callers)
    except Exception:
        return CallSite(place_of(frame))


def _read_back(origin: Origin, field: str) -> tuple[str | None, str | None] | None:
    """Return the expression and the config's type, if the value comes only from what was configured."""
    if variable := origin.variable:
        for configured, expression in _configured.get(field, []):
            if _lies_in(variable, configured) and expression:
                return expression, None
        if variable.keys and (kind := _config_type(origin, variable, field)):
            return _path(variable, field), kind
    if isinstance(origin.node, ast.Call) and called(origin.node) == "parse_args":
        return _spelt(origin.node), "Namespace"
    found = [_read_back(source, field) for source in origin.sources]
    return found[0] if found and all(found) else None


def _lies_in(variable: Variable, other: Variable) -> bool:
    """Tell whether the variable may be the other one, or a part of it."""
    is_bound_alike = variable.binding == other.binding or None in (variable.binding, other.binding)
    keys_agree = all(a == b or None in (a, b) for a, b in zip(variable.keys, other.keys, strict=False))
    return (
        variable.name == other.name
        and is_bound_alike
        and keys_agree
        and len(variable.keys) >= len(other.keys)
    )


def _config_type(origin: Origin, variable: Variable, field: str) -> str | None:
    if variable.kind and any(base.__name__ in _CONFIG_TYPES for base in variable.kind.__mro__):
        return variable.kind.__name__
    was_configured = any(_lies_in(variable, whole) for whole, _ in _configured.get(None, []))
    is_named_so = reads_config(_path(variable, field)) and not _is_live(origin, len(variable.keys), field)
    return "config" if was_configured or is_named_so else None


def _is_live(origin: Origin, depth: int, field: str) -> bool:
    """Tell whether a value is read from an optimizer, a layer or the like, and not from a config inside one.

    `depth` is the number of keys after the name in question. An object that lies further out only holds what
    has that name, which may be a config.
    """
    variable, instance = origin.variable, origin.built
    if variable and "param_groups" in variable.keys:
        return True
    if variable and variable.kind:
        instance = Instance(variable.kind, variable.keys)
    if instance and any(base.__name__ in _LIVE_TYPES for base in instance.kind.__mro__):
        inside = _path(Variable("object", instance.keys, None), field)
        return len(instance.keys) <= depth and not reads_config(inside)
    return bool(origin.sources) and all(_is_live(source, depth, field) for source in origin.sources)


def _observed(origin: Origin, field: str) -> str | None:
    """Name a value that is no read-back. In parentheses, the verifier does not judge it by its name."""
    expression = _expression(origin, field)
    return f"({expression})" if expression and reads_config(expression) else expression


def _copies(origin: Origin) -> Iterator[Origin]:
    """Yield the value under each name that it certainly had, back to where it was computed."""
    yield origin
    if origin.node is None and len(origin.sources) == 1:
        yield from _copies(origin.sources[0])


def _expression(origin: Origin, field: str | None) -> str | None:
    """Name the value by the first variable that had it, or else by its computation, in parentheses.

    A literal has no expression, since it says nothing about where its value came from.
    """
    *_, last = chain = list(_copies(origin))
    if variables := [each.variable for each in chain if each.variable]:
        first = variables[-1]
        line = f" (line {first.binding.lines[0]})" if field and first.binding and not first.keys else ""
        return _path(first, field or "") + line
    return f"({_spelt(last.node)})" if last.node and expressions.has_names(last.node) else None


def _path(variable: Variable, field: str) -> str:
    keys = (field.rpartition(".")[2] if key is None else key for key in variable.keys)
    parts = (f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in keys)
    return publishable(variable.name + "".join(parts))[:300]


def _spelt(node: ast.expr) -> str:
    """Return the expression as text, without its literals, which may be credentials or data.

    Short numbers, and short strings that are keys, are kept.
    """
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
