"""Finds the branches that the value of another user-set key switches off for the rest of the run."""

import ast
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from asrun.analysis.later_uses.remaining import RemainingCode
from asrun.analysis.syntax import called, name_of

_COMPARING: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.Lt: operator.lt,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_LEAVING = (ast.Return, ast.Raise, ast.Continue, ast.Break)


def drop_untaken_branches(code: RemainingCode, settings: dict[str, Any]) -> None:
    """Remove from the remaining code what cannot run while these keys have these values.

    `settings` goes by the last part of each key. A key that the remaining code may assign decides nothing.
    """
    if any(isinstance(node, ast.Call) and called(node) in ("setattr", "update") for node in code.nodes):
        return
    rewritten = set(_written(code))
    fixed = {name: value for name, value in settings.items() if name not in rewritten}
    untaken: list[ast.AST] = []
    for node in code.nodes:
        if isinstance(node, (ast.If, ast.IfExp)) and (holds := _decided(node.test, fixed)) is not None:
            taken, other = (node.body, node.orelse) if holds else (node.orelse, node.body)
            untaken += other if isinstance(other, list) else [other]
            if isinstance(taken, list) and taken and isinstance(taken[-1], _LEAVING):
                block = getattr(code.program.parent(node), "body", [])
                untaken += block[block.index(node) + 1 :] if node in block else []
    dropped = {inner for node in untaken for inner in ast.walk(node)}
    code.nodes = [node for node in code.nodes if node not in dropped]


def _written(code: RemainingCode) -> Iterator[str | None]:
    """Yield each name that is assigned, deleted, passed as a keyword or put in a dict."""
    for node in code.nodes:
        if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
            yield name_of(getattr(node, "slice", node))
        elif isinstance(node, ast.keyword):
            yield node.arg
        elif isinstance(node, ast.Dict):
            yield from (name_of(key) for key in node.keys if key)


def _member(node: ast.AST) -> str | None:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return name_of(node.slice)
    return node.attr if isinstance(node, ast.Attribute) else None


def _decided(test: ast.expr, fixed: dict[str, Any]) -> bool | None:
    """Return the result of a condition, if the fixed keys decide it."""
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
