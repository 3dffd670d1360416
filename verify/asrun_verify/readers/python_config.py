"""Reads the assignments of a Python config file, which is parsed and never run."""

import ast
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from asrun_verify.errors import Unreadable

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_CONVERSIONS: dict[str, Callable[..., Any]] = {"int": int, "float": float, "min": min, "max": max}
_SECTIONS = ("dict", "ConfigDict", "CfgNode", "CN", "EasyDict", "edict", "SimpleNamespace", "Namespace")
_LARGEST = 1e30
_MOST_VALUES = 100_000


class PythonConfig:
    """Collects the values that a Python config assigns.

    A value that only running the file would tell stays `${its expression}`, which asks for nothing.
    """

    def __init__(self, text: str) -> None:
        self._budget = _MOST_VALUES
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                body = ast.parse(text).body
            self.document = self._block(body, {})
        except SyntaxError as error:
            raise Unreadable(f"invalid Python at line {error.lineno}: {error.msg}") from None
        except (ValueError, RecursionError, MemoryError):
            raise Unreadable("invalid Python, or nested too deeply") from None
        self.has_code = any(isinstance(node, ast.FunctionDef) for top in body for node in ast.walk(top))
        """Whether it defines a function, as a module does."""

    def _block(self, body: Iterable[ast.stmt], outer: dict[str, Any]) -> dict[str, Any]:
        names: dict[str, Any] = {}
        for node in body:
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    _assign(names, target, self._value(node.value, outer | names))
            elif isinstance(node, ast.AugAssign):
                value = self._value(ast.BinOp(node.target, node.op, node.value), outer | names)
                _assign(names, node.target, value)
            elif isinstance(node, ast.ClassDef):
                names[node.name] = self._block(node.body, outer | names)
            elif isinstance(node, ast.FunctionDef) and node.name == "get_config":
                own, last = self._block(node.body, outer | names), node.body[-1]
                returned = self._value(last.value, own) if isinstance(last, ast.Return) and last.value else {}
                return returned if isinstance(returned, dict) else {}
            elif isinstance(node, (ast.If, ast.For, ast.While, ast.Try, ast.With)):
                for inner in ast.walk(node):
                    if isinstance(getattr(inner, "ctx", None), ast.Store) and _is_known(names, inner):
                        _assign(names, inner, f"${{set again at line {node.lineno}}}")
        return {name: value for name, value in names.items() if value != {}}

    def _value(self, node: ast.expr, names: dict[str, Any]) -> Any:
        try:
            return self._computed(node, names)
        except (LookupError, TypeError, ValueError, ArithmeticError):
            return f"${{{ast.unparse(node)}}}"

    def _computed(self, node: ast.expr, names: dict[str, Any]) -> Any:
        match node:
            case ast.Constant(value=bool() | int() | float() | str() | None as value):
                return value
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self._copy(_lookup(names, _path(node)))
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self._computed(item, names) for item in items]
            case ast.Dict() if all(node.keys):
                keys = [self._computed(key, names) for key in node.keys if key]
                return {key: self._value(item, names) for key, item in zip(keys, node.values, strict=True)}
            case ast.UnaryOp(op=ast.USub()):
                return -self._number(node.operand, names)
            case ast.BinOp():
                left, right = self._number(node.left, names), self._number(node.right, names)
                if isinstance(node.op, ast.Pow) and (abs(right) > 64 or left < 0):
                    raise OverflowError
                return _ARITHMETIC[type(node.op)](left, right)
            case ast.Call(args=[]) if _path(node.func)[-1] in _SECTIONS and all(k.arg for k in node.keywords):
                return {keyword.arg: self._value(keyword.value, names) for keyword in node.keywords}
            case ast.Call(func=ast.Name(id=function), keywords=[]):
                return _CONVERSIONS[function](*(self._number(each, names) for each in node.args))
        raise ValueError

    def _number(self, node: ast.expr, names: dict[str, Any]) -> int | float:
        value = self._computed(node, names)
        if not isinstance(value, (int, float)) or abs(value) > _LARGEST:
            raise TypeError
        return value

    def _copy(self, value: Any) -> Any:
        """Copy a value, within a limit on the size of the whole config.

        Names that are used twice in each other's values would double the config at every line.
        """
        self._budget -= 1 + (len(value) // 100 if isinstance(value, str) else 0)
        if self._budget < 0:
            raise Unreadable(f"it expands to more than {_MOST_VALUES:,} values")
        if isinstance(value, dict):
            return {key: self._copy(item) for key, item in value.items()}
        return [self._copy(item) for item in value] if isinstance(value, list) else value


def _path(node: ast.AST) -> list[Any]:
    """Split `a.b["c"]` as its three keys."""
    match node:
        case ast.Name():
            return [node.id]
        case ast.Attribute():
            return [*_path(node.value), node.attr]
        case ast.Subscript(slice=ast.Constant(value=str() as key)):
            return [*_path(node.value), key]
    return [None]


def _lookup(names: Any, path: list[Any]) -> Any:
    for key in path:
        names = names[key]
    return names


def _is_known(names: dict[str, Any], target: ast.AST) -> bool:
    return _path(target)[0] in names


def _assign(names: dict[str, Any], target: ast.AST, value: Any) -> None:
    if isinstance(target, ast.Tuple):
        fits = isinstance(value, list) and len(value) == len(target.elts)
        for index, each in enumerate(target.elts):
            _assign(names, each, value[index] if fits else "${unpacked}")
    elif None not in (path := _path(target)) and not path[0].startswith("__"):
        for key in path[:-1]:
            if not isinstance(names.get(key), dict):
                names[key] = {}
            names = names[key]
        names[path[-1]] = value
