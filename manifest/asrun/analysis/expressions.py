"""What one expression is made from: a part of another, a copy, an entry of a literal, or arithmetic."""

import ast
from typing import NamedTuple

Key = str | int | None
"""An attribute, a key or an index. None is one that only the running program knows."""
Keys = tuple[Key, ...]

_SAME_ITEMS = """
    vars dict list tuple sorted reversed iter asdict to_container to_object to_dict as_dict model_dump _asdict
    copy deepcopy Namespace SimpleNamespace OrderedDict EasyDict create tolist item
    float int str bool Path tensor as_tensor array asarray float32 float64
"""
_COPIES = frozenset(_SAME_ITEMS.split())
_LOOKUPS = frozenset(["get", "pop", "setdefault", "getattr", "select"])
_ARITHMETIC = frozenset(["round", "min", "max", "abs", "len", "sum", "ceil", "floor"])
_LIBRARIES = frozenset(
    ["copy", "dataclasses", "OmegaConf", "torch", "np", "numpy", "argparse", "types", "math"]
)


class Part(NamedTuple):
    """What lies at `keys` in the value of `node`."""

    node: ast.expr
    keys: Keys = ()


def name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def key_of(node: ast.expr) -> Key:
    try:
        key = ast.literal_eval(node)
    except (ValueError, TypeError):
        return None
    return key if isinstance(key, (str, int)) else None


def is_key_of(field: str, key: Key) -> bool:
    """A helper may put a prefix before the key."""
    return isinstance(key, str) and (field == key or field.endswith((f".{key}", f"/{key}")))


def keywords_of(call: ast.Call) -> ast.Dict:
    names = [None if each.arg is None else ast.Constant(each.arg) for each in call.keywords]
    return ast.Dict(list(names), [each.value for each in call.keywords])


def copied_from(part: Part, field: str) -> list[Part] | None:
    """The parts that this one may be a copy of: none if it has no such key, and None if it is no copy."""
    node, keys = part
    match node:
        case ast.Attribute(value, attribute):
            return [Part(value, keys if attribute == "__dict__" else (attribute, *keys))]
        case ast.Subscript(value, index) if not isinstance(index, (ast.Slice, ast.Tuple)):
            return [Part(value, (key_of(index), *keys))]
        case ast.NamedExpr(_, value):
            return [Part(value, keys)]
        case ast.Dict() if keys:
            return _entries(node, keys, field)
        case ast.BinOp(left, ast.BitOr(), right) if keys:
            return [Part(left, keys), Part(right, keys)]
        case ast.Tuple(items) | ast.List(items) if keys:
            return _items(items, keys, field)
        case ast.DictComp(_, item) | ast.ListComp(item) | ast.GeneratorExp(item) if keys:
            return [Part(item, keys[1:])]
        case ast.Call():
            return _returned(node, keys)
    return None


def _entries(literal: ast.Dict, keys: Keys, field: str) -> list[Part]:
    entries = list(zip(literal.keys, literal.values, strict=True))
    for key, value in reversed(entries):
        if key and (is_key_of(field, key_of(key)) if keys[0] is None else key_of(key) == keys[0]):
            return [Part(value, keys[1:])]
    unnamed = [(key, value) for key, value in entries if key is None or key_of(key) is None]
    candidates = unnamed or (entries if keys[0] is None else [])
    return [Part(value, keys[1:] if key else keys) for key, value in candidates]


def _items(items: list[ast.expr], keys: Keys, field: str) -> list[Part]:
    index, rest = keys[0], keys[1:]
    if isinstance(index, int):
        for at, item in enumerate(items[: index + 1]):
            if isinstance(item, ast.Starred):
                return [Part(item.value, (index - at, *rest))]
        return [Part(item, rest) for item in items[index:][:1]]
    pairs = [item for item in items if isinstance(item, (ast.Tuple, ast.List)) and item.elts]
    return [Part(item, rest) for item in [p for p in pairs if is_key_of(field, key_of(p.elts[0]))] or items]


def _operands(call: ast.Call) -> list[ast.expr]:
    """A method's first is its object."""
    owner = getattr(call.func, "value", None)
    return call.args if owner is None or getattr(owner, "id", "") in _LIBRARIES else [owner, *call.args]


def _returned(call: ast.Call, keys: Keys) -> list[Part] | None:
    name, operands = name_of(call), _operands(call)
    match name, operands, keys:
        case _, [owner, key, *_], _ if name in _LOOKUPS:
            return [Part(owner, (key_of(key), *keys))]
        case ("items" | "enumerate", [owner], (_, 1, *rest)) | ("values", [owner], (_, *rest)):
            return [Part(owner, (None, *rest))]
        case "zip", _, (_, int(index), *rest):
            return [Part(each, (None, *rest)) for each in operands[index:][:1]]
        case "dict", [pairs], (_, *rest) if _are_pairs(pairs):
            return [Part(pairs, (None, 1, *rest))]
        case _ if name in _COPIES and (operands or keys):
            added = [Part(keywords_of(call), keys)] if keys and call.keywords else []
            return [Part(each, keys) for each in operands[:1]] + added
    return None


def _are_pairs(node: ast.expr) -> bool:
    is_call = isinstance(node, ast.Call) and name_of(node) in ("zip", "items")
    return is_call or isinstance(node, (ast.List, ast.ListComp, ast.GeneratorExp))


def computed_from(part: Part) -> list[Part]:
    """The variable inputs of arithmetic or of a choice. What another call returns is its own doing."""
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
        case ast.Call() as call if name_of(call) in _ARITHMETIC:
            inputs = _operands(call)
        case _:
            inputs = []
    return [Part(each, keys) for each in inputs if has_names(each)] if keys == part.keys else []


def has_names(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Name) for inner in ast.walk(node))
