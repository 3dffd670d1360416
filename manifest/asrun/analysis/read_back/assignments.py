"""Finds the assignments to a variable, and those of them whose value a use of it may see."""

import ast

from asrun.analysis.source import SourceFile
from asrun.analysis.syntax import COMPREHENSIONS, FUNCTIONS, LOOPS, Function, end, parameters, start

_SCOPES = (ast.Module, *FUNCTIONS, *COMPREHENSIONS)


def scope_of(source: SourceFile, name: ast.Name) -> ast.AST:
    """Return the innermost scope that assigns the variable or has it as a parameter, or else the module."""
    for scope in _scopes_around(source, name):
        if stores_in(source, name.id, scope) or name.id in parameters(scope):
            return scope
    return source.tree


def stores_in(source: SourceFile, name: str, scope: ast.AST) -> list[ast.Name]:
    """List where a scope's variable is assigned, in order, and also through `global` or `nonlocal`."""
    found = [
        node
        for node in source.variables.get(name, [])
        if isinstance(node.ctx, ast.Store) and _scope_assigned(source, node) is scope
    ]
    return sorted(found, key=start)


def in_one_function(source: SourceFile, first: ast.AST, second: ast.AST) -> bool:
    """Tell whether both nodes lie in the same function, or both in none."""
    return source.innermost(first, FUNCTIONS) is source.innermost(second, FUNCTIONS)


def reaching(source: SourceFile, stores: list[ast.Name], use: ast.AST) -> tuple[list[ast.Name], bool]:
    """Return the stores whose value `use` may see, and whether it may see none, as with a parameter."""
    around, found = list(source.around(use)), []
    for store in reversed(stores):
        binder = next(
            n for n in source.around(store) if not isinstance(n, (ast.Tuple, ast.List, ast.Starred))
        )
        if isinstance(binder, ast.comprehension):
            return [store], False
        given = getattr(binder, "iter", None) or getattr(binder, "context_expr", binder)
        if end(given) <= start(use):
            found.append(store)
            if _always_precedes(source, binder, around):
                later = _out_of_order(source, stores, use, list(source.around(store)))
                return list(dict.fromkeys(found + later)), False
    return list(dict.fromkeys(found + _out_of_order(source, stores, use, []))), True


def _scopes_around(source: SourceFile, node: ast.AST) -> list[ast.AST]:
    return [outer for outer in source.around(node) if isinstance(outer, _SCOPES)]


def _scope_assigned(source: SourceFile, store: ast.Name) -> ast.AST:
    own, *outer = _scopes_around(source, store)
    for statement in own.body if isinstance(own, Function) else []:
        if isinstance(statement, (ast.Global, ast.Nonlocal)) and store.id in statement.names:
            return source.tree if isinstance(statement, ast.Global) else outer[0]
    return own


def _always_precedes(source: SourceFile, binder: ast.AST, around_use: list[ast.AST]) -> bool:
    """Tell whether every way to the use passes this earlier assignment."""
    if isinstance(binder, LOOPS):
        return binder in around_use
    while isinstance(source.parents[binder], (ast.With, ast.expr)) or not isinstance(binder, ast.stmt):
        binder = source.parents[binder]
    blocks = (getattr(source.parents[binder], part, []) for part in ("body", "orelse", "finalbody"))
    return any(binder in block and not set(block).isdisjoint(around_use) for block in blocks)


def _out_of_order(
    source: SourceFile, stores: list[ast.Name], use: ast.AST, reassigning: list[ast.AST]
) -> list[ast.Name]:
    """List the stores that a use may see wherever they stand: in a loop around it, or in another function.

    A loop in `reassigning` does not count, since each of its rounds assigns the variable before the use.
    """
    loops = {node for node in source.around(use) if isinstance(node, LOOPS) and node not in reassigning}
    return [
        store
        for store in stores
        if not loops.isdisjoint(source.around(store)) or not in_one_function(source, store, use)
    ]
