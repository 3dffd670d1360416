"""The branches that another typed key switches off for the rest of the run."""

import ast
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from asrun.ablate.later.code import Future, word_of
from asrun.ablate.later.state import State
from asrun.capture.reads.static.program import called

_COMPARING: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.Lt: operator.lt,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_LEAVING = (ast.Return, ast.Raise, ast.Continue, ast.Break)


def switched_off(future: Future, state: State, typed: dict[str, Any]) -> set[ast.AST]:
    """`typed` has the other keys' values, by their last parts."""
    if any(isinstance(node, ast.Call) and called(node) in ("setattr", "update") for node in future.nodes):
        return set()
    rewritten = set(_written(future))
    fixed = {name: v for name, v in typed.items() if name not in rewritten and state.always_has(name, v)}
    untaken: list[ast.AST] = []
    for node in future.nodes:
        if isinstance(node, (ast.If, ast.IfExp)) and (holds := _decided(node.test, fixed)) is not None:
            taken, other = (node.body, node.orelse) if holds else (node.orelse, node.body)
            untaken += other if isinstance(other, list) else [other]
            if isinstance(taken, list) and taken and isinstance(taken[-1], _LEAVING):
                block = getattr(future.program.parent(node), "body", [])
                untaken += block[block.index(node) + 1 :] if node in block else []
    return {inner for node in untaken for inner in ast.walk(node)}


def _written(future: Future) -> Iterator[str | None]:
    for node in future.nodes:
        if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
            yield word_of(getattr(node, "slice", node))
        elif isinstance(node, ast.keyword):
            yield node.arg
        elif isinstance(node, ast.Dict):
            yield from (word_of(key) for key in node.keys if key)


def _member(node: ast.AST) -> str | None:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return word_of(node.slice)
    return node.attr if isinstance(node, ast.Attribute) else None


def _decided(test: ast.expr, fixed: dict[str, Any]) -> bool | None:
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            return None if (holds := _decided(inner, fixed)) is None else not holds
        case ast.BoolOp(op=kind, values=parts):
            enough = isinstance(kind, ast.Or)
            return enough if any(_decided(part, fixed) is enough for part in parts) else None
        case ast.Compare(left=left, ops=[kind], comparators=[right]):
            with suppress(KeyError, ValueError, TypeError):
                return bool(_COMPARING[type(kind)](fixed[_member(left) or ""], ast.literal_eval(right)))
    return bool(fixed[name]) if (name := _member(test) or "") in fixed else None
