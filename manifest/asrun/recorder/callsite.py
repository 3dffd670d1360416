"""Where a call was made, and the expression that it passed, for the read-back rule."""

import ast
import copy
import linecache
import os
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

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
_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)


class CallSite(NamedTuple):
    where: str
    expression: str | None = None
    config: str | None = None


def place_of(frame: FrameType) -> str:
    return publishable(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")


def describe(frame: FrameType, function: str, position: int, keyword: str) -> CallSite:
    """The argument of the call to `function` that the frame is making, if its source can be read."""
    try:
        tree = _parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
        node = _argument(tree, frame.f_lineno, function, position, keyword)
        if isinstance(node, ast.Name):
            node = _assigned(tree, node) or node
        # A literal says nothing about where its value came from.
        if node is None or not any(isinstance(inner, ast.Name) for inner in ast.walk(node)):
            return CallSite(place_of(frame))
        return CallSite(place_of(frame), _spelt(node), _config_read(node, frame))
    except Exception:
        return CallSite(place_of(frame))


@lru_cache(maxsize=8)
def _parse(source: str) -> ast.Module:
    return ast.parse(source)


def _spans(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", line)


def _argument(tree: ast.Module, line: int, function: str, position: int, keyword: str) -> ast.expr | None:
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and _spans(node, line) and ast.unparse(node.func).endswith(function)
    ]
    if len(calls) != 1:
        return None
    named = [item.value for item in calls[0].keywords if item.arg == keyword]
    return next(iter(named or calls[0].args[position:]), None)


def _assigned(tree: ast.Module, name: ast.Name) -> ast.expr | None:
    """What the name was last bound to above its use, in the same function.

    A name that is bound again becomes another expression, even where the binding cannot be spelt.
    """
    scope = [node for node in ast.walk(tree) if isinstance(node, _SCOPES) and _spans(node, name.lineno)][-1]
    stores = [
        node
        for node in ast.walk(scope)
        if isinstance(node, ast.Name)
        and node.id == name.id
        and isinstance(node.ctx, ast.Store)
        and node.lineno < name.lineno
    ]
    if not stores:
        return None
    last = max(stores, key=lambda node: node.lineno)
    for node in ast.walk(scope):
        if (
            isinstance(node, ast.Assign)
            and last in node.targets
            and isinstance(node.value, (ast.Attribute, ast.Subscript))
        ):
            return node.value
    return name if len(stores) == 1 else ast.Name(f"{name.id} (line {last.lineno})")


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


def _config_read(node: ast.expr, frame: FrameType) -> str | None:
    """Only globals are looked up: a snapshot of a frame's locals would keep its tensors alive."""
    if not isinstance(node, (ast.Attribute, ast.Subscript)):
        return None
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    if not isinstance(node, ast.Name) or node.id in frame.f_code.co_varnames:
        return None
    kind = type(frame.f_globals.get(node.id))
    return kind.__name__ if any(base.__name__ in _CONFIG_TYPES for base in kind.__mro__) else None
