"""The user's source files that this process has loaded, and what their names stand for."""

import ast
import builtins
import inspect
import itertools
import os
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import CodeType, ModuleType
from typing import Any

from asrun.capture.reads.callers import Site, place
from asrun.recorder.user_code import is_users_file

Function = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Module)


class Source:
    def __init__(self, path: str, names: dict[str, Any]) -> None:
        self.path, self.names = path, names
        with tokenize.open(path) as file:
            self.text = file.read()

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(ast.parse(self.text)))


def loaded_files() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each module's package, file and globals."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            # Python has taken `__file__` from the script by the time that it exits.
            path = names.get("__file__") or (
                name == "__main__" and getattr(names["__loader__"], "path", None)
            )
            if (
                isinstance(path, str)
                and (path.endswith(".py") or name == "__main__")
                and os.path.isfile(path)
            ):
                yield name.partition(".")[0], path, names


class Program:
    def __init__(self, began: float) -> None:
        self.sources = {
            path: Source(path, names)
            for package, path, names in loaded_files()
            if package != "sitecustomize" and is_users_file(path)
        }
        self.was_edited = any(os.path.getmtime(path) > began for path in self.sources)
        self._parents: dict[ast.AST, ast.AST] = {}
        self._homes: dict[ast.AST, Source] = {}

    def _nodes_of(self, source: Source) -> list[ast.AST]:
        if source.nodes[0] not in self._homes:
            self._homes[source.nodes[0]] = source
            self._parents |= {child: node for node in source.nodes for child in ast.iter_child_nodes(node)}
        return source.nodes

    def near(self, word: str) -> Iterator[ast.AST]:
        """The nodes of the files that have the word. Only those are parsed."""
        for source in self.sources.values():
            if word in source.text:
                yield from self._nodes_of(source)

    def has(self, pattern: str) -> bool:
        return any(re.search(pattern, source.text) for source in self.sources.values())

    def parent(self, node: ast.AST) -> ast.AST:
        return self._parents[node]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def scope(self, node: ast.AST) -> ast.AST:
        return next(outer for outer in self.around(node) if isinstance(outer, _SCOPES))

    def home(self, node: ast.AST) -> Source:
        return self._homes[[node, *self.around(node)][-1]]

    def place(self, node: ast.AST) -> str:
        return place(self.home(node).path, getattr(node, "lineno", None))

    def _nodes_in(self, code: CodeType) -> list[ast.AST]:
        source = self.sources.get(code.co_filename)
        return self._nodes_of(source) if source else []

    def expression(self, site: Site) -> ast.expr | None:
        """Python 3.10 keeps no columns, so there it is the line's only call of this kind, or none."""
        nodes = [
            n for n in self._nodes_in(site.code) if isinstance(n, (ast.Call, ast.Attribute, ast.Subscript))
        ]
        if sys.version_info >= (3, 11):
            _, line, _, column = next(itertools.islice(site.code.co_positions(), site.offset // 2, None))
            found = [node for node in nodes if (node.end_lineno, node.end_col_offset) == (line, column)]
        else:
            found = [node for node in nodes if node.lineno == site.line and _may_give_a_config(node)]
        return found[0] if len(found) == 1 else None

    def definition(self, code: CodeType) -> Function | None:
        for node in self._nodes_in(code):
            if (
                isinstance(node, Function)
                and node.name == code.co_name
                and min(each.lineno for each in (node, *node.decorator_list)) == code.co_firstlineno
            ):
                return node
        return None

    def functions(self, name: str) -> list[Function]:
        return [node for node in self.near(f"def {name}") if isinstance(node, Function) and node.name == name]

    def value(self, node: ast.AST) -> Any:
        """What a global name, or a member of a module or a class, stands for. None if that is not certain."""
        if isinstance(node, ast.Attribute):
            owner = self.value(node.value)
            is_fixed = issubclass(type(owner), (ModuleType, type))
            return inspect.getattr_static(owner, node.attr, None) if is_fixed else None
        if not isinstance(node, ast.Name):
            return None
        outers = [outer for outer in self.around(node) if isinstance(outer, _SCOPES)]
        if any(node.id in bound_in(outer) for outer in outers[:-1] if not isinstance(outer, ast.ClassDef)):
            return None
        if sum(node.id == name for name in bound_in(outers[-1], nested=False)) > 1:
            return None
        return self.home(node).names.get(node.id, vars(builtins).get(node.id))

    def mention(self, key: str, as_attribute: bool) -> str | None:
        """Where the source spells the key, alone or as a part of a dotted path."""
        for node in self.near(key):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                if key in re.split(r"[./]", node.value) or f"{{{key}" in node.value:
                    return self.place(node)
            elif as_attribute and isinstance(node, ast.Attribute) and node.attr == key:
                return self.place(node)
        return None

    def flags_by_hand(self) -> Iterator[str]:
        """The flags that the source spells outside `add_argument`, as in `"--debug" in sys.argv`."""
        for node in self.near("argv"):
            if isinstance(node, ast.Constant) and re.fullmatch(r"--?\w[\w-]*=?", str(node.value)):
                call = self.parent(node)
                if not isinstance(call, ast.Call) or called(call) != "add_argument":
                    yield str(node.value).strip("-=").replace("-", "_")


def called(call: ast.Call) -> str:
    """The last word of what is called."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def parameters(function: Function | ast.Lambda) -> list[str]:
    return [node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)]


def bound_in(scope: ast.AST, nested: bool = True) -> Iterable[str]:
    """Each name that the scope binds, once for every time that it does."""
    left = list(ast.iter_child_nodes(scope))
    while left:
        match node := left.pop():
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                yield name
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.alias() if nested:
                yield node.asname or node.name.partition(".")[0]
        if nested or not isinstance(node, _SCOPES):
            left += ast.iter_child_nodes(node)


def _may_give_a_config(node: ast.expr) -> bool:
    word = called(node) if isinstance(node, ast.Call) else getattr(node, "attr", "")
    return bool(re.search("load|parse|vars|dict|dump|getattr|^to_|^cli$", word)) and (
        isinstance(node, ast.Call) or word == "__dict__"
    )
