"""The source of a running frame: the call that it is making, and what its names were bound to."""

import ast
import itertools
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FrameType

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.Module, *FUNCTIONS, *_COMPREHENSIONS)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def spans(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", line)


def _start(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _end(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def _end_of_running(frame: FrameType) -> tuple[int | None, int | None]:
    """The line and column at which the expression ends that the frame is working out."""
    if sys.version_info >= (3, 11):
        places = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
        _, line, _, column = next(places, (None,) * 4)
    else:
        from executing import Source  # Python 3.10 keeps no columns.

        line, column = _end(Source.executing(frame).node)
    return line, column


class SourceCode:
    """One file. It is empty if it cannot be read, as for `python -c`."""

    def __init__(self, text: str) -> None:
        self.tree = ast.Module([], [])
        with suppress(SyntaxError, ValueError):
            self.tree = ast.parse(text)
        self.nodes = list(ast.walk(self.tree))
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.names: dict[str, list[ast.Name]] = {}
        for node in self.nodes:
            if isinstance(node, ast.Name):
                self.names.setdefault(node.id, []).append(node)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scopes_of(self, node: ast.AST) -> list[ast.AST]:
        """Innermost first."""
        return [outer for outer in self.around(node) if isinstance(outer, _SCOPES)]

    def function_of(self, node: ast.AST) -> ast.AST:
        return next((outer for outer in self.around(node) if isinstance(outer, FUNCTIONS)), self.tree)

    def call_in(self, frame: FrameType, function: str) -> ast.Call | None:
        """By its exact place. Where that is not kept, or pytest has moved it, by its line and its name."""
        calls = [node for node in self.nodes if isinstance(node, ast.Call) and spans(node, frame.f_lineno)]
        end = _end_of_running(frame) if len(calls) > 1 else None
        found = [call for call in calls if _end(call) == end]
        found = found or [call for call in calls if ast.unparse(call.func).endswith(function)] or calls
        return found[0] if len(found) == 1 else None

    def stores(self, name: str, scope: ast.AST) -> list[ast.Name]:
        """Where the scope binds the name, in order. A function that declares it `global` binds it too."""
        found = [
            node
            for node in self.names.get(name, [])
            if isinstance(node.ctx, ast.Store) and self._scope_bound(node) is scope
        ]
        return sorted(found, key=_start)

    def _scope_bound(self, name: ast.Name) -> ast.AST:
        own, *outer = self.scopes_of(name)
        for node in getattr(own, "body", []) if isinstance(own, FUNCTIONS[:2]) else []:
            if isinstance(node, (ast.Global, ast.Nonlocal)) and name.id in node.names:
                return self.tree if isinstance(node, ast.Global) else outer[0]
        return own

    def reaching(self, stores: list[ast.Name], use: ast.AST) -> tuple[list[ast.Name], bool]:
        """The bindings that `use` may see, and whether it may see none of them, as a parameter's value."""
        around, found = list(self.around(use)), []
        for store in reversed(stores):
            binder = self.binder_of(store)
            if isinstance(binder, ast.comprehension):
                return [store], False
            given = getattr(binder, "iter", None) or getattr(binder, "context_expr", binder)
            if _end(given) <= _start(use):
                found.append(store)
                if self._always_precedes(binder, around):
                    return self._with_later(found, stores, use, list(self.around(store))), False
        return self._with_later(found, stores, use, []), True

    def binder_of(self, target: ast.AST) -> ast.AST:
        return next(n for n in self.around(target) if not isinstance(n, (ast.Tuple, ast.List, ast.Starred)))

    def _always_precedes(self, binder: ast.AST, around: list[ast.AST]) -> bool:
        if isinstance(binder, _LOOPS):
            return binder in around
        while isinstance(self.parents[binder], (ast.With, ast.expr)) or not isinstance(binder, ast.stmt):
            binder = self.parents[binder]
        blocks = (getattr(self.parents[binder], part, []) for part in ("body", "orelse", "finalbody"))
        return any(binder in block and not set(block).isdisjoint(around) for block in blocks)

    def _with_later(
        self, found: list[ast.Name], stores: list[ast.Name], use: ast.AST, outside: list[ast.AST]
    ) -> list[ast.Name]:
        """A binding further down a loop is seen in its next round, and another function's at any time."""
        loops = {node for node in self.around(use) if isinstance(node, _LOOPS) and node not in outside}
        later = [
            store
            for store in stores
            if not loops.isdisjoint(self.around(store))
            or self.function_of(store) is not self.function_of(use)
        ]
        return list(dict.fromkeys(found + later))


def source_of(frame: FrameType) -> SourceCode:
    return _parsed("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))


@lru_cache(maxsize=8)
def _parsed(text: str) -> SourceCode:
    return SourceCode(text)
