"""Tells what one expression is made from: a part of another, a copy, an entry of a literal, or arithmetic."""

import ast
from typing import NamedTuple

from asrun.analysis.known_calls import Analysis, Effect, KnownCalls
from asrun.analysis.syntax import called

Key = str | int | None
"""An attribute, a key or an index. None is one that only the running program knows."""
Keys = tuple[Key, ...]

_COPIES = KnownCalls(Analysis.READ_BACK, Effect.COPY, Effect.LIST, Effect.CONVERT, Effect.TEXT)
_LOOKUPS = KnownCalls(Analysis.READ_BACK, Effect.GET_ITEM, Effect.GET_ATTRIBUTE)
_ARITHMETIC = KnownCalls(Analysis.READ_BACK, Effect.COMPUTE)
_LIBRARIES = frozenset(
    ["copy", "dataclasses", "OmegaConf", "torch", "np", "numpy", "argparse", "types", "math"]
)


class Selection(NamedTuple):
    """What lies at `keys` in the value of `node`."""

    node: ast.expr
    keys: Keys = ()


def key_of(node: ast.expr) -> Key:
    try:
        key = ast.literal_eval(node)
    except (ValueError, TypeError):
        return None
    return key if isinstance(key, (str, int)) else None


def is_key_of(field: str, key: Key) -> bool:
    """Tell whether the key names the field, before which a logging helper may have put a prefix."""
    return isinstance(key, str) and (field == key or field.endswith((f".{key}", f"/{key}")))


def keywords_of(call: ast.Call) -> ast.Dict:
    """Return the keyword arguments of a call as a dict literal."""
    names = [None if each.arg is None else ast.Constant(each.arg) for each in call.keywords]
    return ast.Dict(list(names), [each.value for each in call.keywords])


def copied_from(part: Selection, field: str) -> list[Selection] | None:
    """List what the part may be a copy of: nothing if it has no such key, and None if it is no copy."""
    node, keys = part
    match node:
        case ast.Attribute(value, attribute):
            return [Selection(value, keys if attribute == "__dict__" else (attribute, *keys))]
        case ast.Subscript(value, index) if not isinstance(index, (ast.Slice, ast.Tuple)):
            return [Selection(value, (key_of(index), *keys))]
        case ast.NamedExpr(_, value):
            return [Selection(value, keys)]
        case ast.Dict() if keys:
            return _entries(node, keys, field)
        case ast.BinOp(left, ast.BitOr(), right) if keys:
            return [Selection(left, keys), Selection(right, keys)]
        case ast.Tuple(items) | ast.List(items) if keys:
            return _items(items, keys, field)
        case ast.DictComp(_, item) | ast.ListComp(item) | ast.GeneratorExp(item) if keys:
            return [Selection(item, keys[1:])]
        case ast.Call():
            return _returned(node, keys)
    return None


def _entries(literal: ast.Dict, keys: Keys, field: str) -> list[Selection]:
    entries = list(zip(literal.keys, literal.values, strict=True))
    for key, value in reversed(entries):
        if key and (is_key_of(field, key_of(key)) if keys[0] is None else key_of(key) == keys[0]):
            return [Selection(value, keys[1:])]
    unnamed = [(key, value) for key, value in entries if key is None or key_of(key) is None]
    candidates = unnamed or (entries if keys[0] is None else [])
    return [Selection(value, keys[1:] if key else keys) for key, value in candidates]


def _items(items: list[ast.expr], keys: Keys, field: str) -> list[Selection]:
    index, rest = keys[0], keys[1:]
    if isinstance(index, int):
        for at, item in enumerate(items[: index + 1]):
            if isinstance(item, ast.Starred):
                return [Selection(item.value, (index - at, *rest))]
        return [Selection(item, rest) for item in items[index:][:1]]
    pairs = [item for item in items if isinstance(item, (ast.Tuple, ast.List)) and item.elts]
    return [
        Selection(item, rest) for item in [p for p in pairs if is_key_of(field, key_of(p.elts[0]))] or items
    ]


def _operands(call: ast.Call) -> list[ast.expr]:
    """List a call's positional arguments, after its object if it calls a method."""
    owner = getattr(call.func, "value", None)
    return call.args if owner is None or getattr(owner, "id", "") in _LIBRARIES else [owner, *call.args]


def _returned(call: ast.Call, keys: Keys) -> list[Selection] | None:
    name, operands = called(call), _operands(call)
    match name, operands, keys:
        case _, [owner, key, *_], _ if name in _LOOKUPS:
            return [Selection(owner, (key_of(key), *keys))]
        case ("items" | "enumerate", [owner], (_, 1, *rest)) | ("values", [owner], (_, *rest)):
            return [Selection(owner, (None, *rest))]
        case "zip", _, (_, int(index), *rest):
            return [Selection(each, (None, *rest)) for each in operands[index:][:1]]
        case "dict", [pairs], (_, *rest) if _are_pairs(pairs):
            return [Selection(pairs, (None, 1, *rest))]
        case _ if name in _COPIES and (operands or keys):
            added = [Selection(keywords_of(call), keys)] if keys and call.keywords else []
            return [Selection(each, keys) for each in operands[:1]] + added
    return None


def _are_pairs(node: ast.expr) -> bool:
    is_call = isinstance(node, ast.Call) and called(node) in ("zip", "items")
    return is_call or isinstance(node, (ast.List, ast.ListComp, ast.GeneratorExp))


def computed_from(part: Selection) -> list[Selection]:
    """List the non-literal inputs of arithmetic or of a choice. Any other call has no known inputs."""
    keys: Keys = ()
    match part.node:
        case ast.BoolOp(_, inputs):
            keys = part.keys
        case ast.IfExp(_, first, second):
            inputs, keys = [first, second], part.keys
        case ast.BinOp(first, _, second):
            inputs = [first, second]
        case ast.UnaryOp(_, first) | ast.FormattedValue(first):
            inputs = [first]
        case ast.Tuple(inputs) | ast.List(inputs) | ast.JoinedStr(inputs) | ast.Dict(_, inputs):
            pass
        case ast.Call() as call if called(call) in _ARITHMETIC:
            inputs = _operands(call)
        case _:
            inputs = []
    return [Selection(each, keys) for each in inputs if has_names(each)] if keys == part.keys else []


def has_names(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Name) for inner in ast.walk(node))
