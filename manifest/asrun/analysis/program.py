"""Indexes the user's source files that this process has loaded, and tells what their names stand for."""

import ast
import builtins
import inspect
import math
import os
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from asrun.analysis.frames import Instruction, place
from asrun.analysis.source import SourceFile
from asrun.analysis.syntax import FUNCTIONS, Function
from asrun.recorder.user_code import is_users_file

_SCOPES = (*FUNCTIONS, ast.ClassDef, ast.Module)


class LoadedFile(NamedTuple):
    """A module that was loaded from a source file."""

    package: str
    path: str
    globals: dict[str, Any]


def loaded_files() -> Iterator[LoadedFile]:
    """Yield the script and every loaded module that has a source file, without running any of their code."""
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType):
            continue
        names, is_script = object.__getattribute__(module, "__dict__"), name == "__main__"
        # Python has taken `__file__` from the script by the time that it exits.
        path = names.get("__file__") or (is_script and getattr(names["__loader__"], "path", None))
        if isinstance(path, str) and (path.endswith(".py") or is_script) and os.path.isfile(path):
            yield LoadedFile(name.partition(".")[0], path, names)


def users_files() -> list[LoadedFile]:
    return [file for file in loaded_files() if file.package != "sitecustomize" and is_users_file(file.path)]


class Program:
    """The user's files, or the given ones. A file is parsed only when a question needs it."""

    def __init__(self, began: float = math.inf, files: Iterable[LoadedFile] | None = None) -> None:
        self.files = users_files() if files is None else list(files)
        self._globals = {file.path: file.globals for file in self.files}
        self._texts = {path: _read(path) for path in self._globals}
        self.was_edited = any(os.path.getmtime(path) > began for path in self._texts)
        """Whether a file has changed since `began`, so that it may not be the code that ran."""
        self._sources: dict[str, SourceFile] = {}
        self._by_node: dict[ast.AST, SourceFile] = {}

    def _source(self, path: str) -> SourceFile:
        if path not in self._sources:
            source = self._sources[path] = SourceFile(path, self._texts[path])
            self._by_node |= dict.fromkeys(source.nodes, source)
        return self._sources[path]

    def nodes(self) -> Iterator[ast.AST]:
        return self.near("")

    def near(self, text: str) -> Iterator[ast.AST]:
        """Yield the nodes of the files that contain the text."""
        for path, whole in self._texts.items():
            if text in whole:
                yield from self._source(path).nodes

    def has(self, pattern: str) -> bool:
        """Tell whether a regular expression matches anywhere in the source."""
        return any(re.search(pattern, text) for text in self._texts.values())

    def has_module(self, name: str) -> bool:
        return any(file.globals.get("__name__") == name for file in self.files)

    def functions(self, name: str) -> list[Function]:
        """List the functions and methods of this name."""
        return [node for node in self.near(f"def {name}") if isinstance(node, Function) and node.name == name]

    def source_of(self, node: ast.AST) -> SourceFile:
        return self._by_node[node]

    def globals_of(self, node: ast.AST) -> dict[str, Any]:
        return self._globals[self.source_of(node).path]

    def parent(self, node: ast.AST) -> ast.AST:
        return self.source_of(node).parents[node]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        return self.source_of(node).around(node)

    def scope(self, node: ast.AST) -> ast.AST:
        """Return the function, class or module that the node lies in."""
        return self.source_of(node).innermost(node, _SCOPES)

    def place(self, node: ast.AST) -> str:
        return place(self.source_of(node).path, getattr(node, "lineno", None))

    def expression_at(self, instruction: Instruction) -> ast.expr | None:
        path = instruction.code.co_filename
        return self._source(path).expression_at(instruction) if path in self._texts else None

    def definitions(self, code: CodeType) -> list[ast.AST]:
        return self._source(code.co_filename).definitions(code) if code.co_filename in self._texts else []

    def function_of(self, code: CodeType) -> Function | None:
        """Return the `def` that the code was compiled from, if it is the user's."""
        functions = (node for node in self.definitions(code) if isinstance(node, Function))
        return next((function for function in functions if function.name == code.co_name), None)

    def value(self, node: ast.AST) -> Any:
        """Return what a global, or a member of a module or a class, stands for. None means not certain."""
        if isinstance(node, ast.Attribute):
            owner = self.value(node.value)
            is_fixed = issubclass(type(owner), (ModuleType, type))
            return inspect.getattr_static(owner, node.attr, None) if is_fixed else None
        if not isinstance(node, ast.Name):
            return None
        if any(node.id in _bound_in(outer) for outer in self.around(node) if isinstance(outer, FUNCTIONS)):
            return None
        if list(_bound_in(self.source_of(node).tree, nested=False)).count(node.id) > 1:
            return None
        return self.globals_of(node).get(node.id, vars(builtins).get(node.id))


def _read(path: str) -> str:
    with tokenize.open(path) as file:
        return file.read()


def _bound_in(scope: ast.AST, nested: bool = True) -> Iterator[str]:
    """Yield a name for each time that the scope binds it. `nested` adds its inner scopes and its imports."""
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
