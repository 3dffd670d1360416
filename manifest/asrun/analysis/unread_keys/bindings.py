"""Finds where a value turns up again after it was assigned, passed or returned, or raises `Lost`.

The order of statements is ignored, so the answer has too many places rather than too few.
"""

import ast
import os
from collections.abc import Iterator

from asrun.analysis.program import Program
from asrun.analysis.syntax import Function, called, is_read, name_of, parameters, positional_parameters
from asrun.analysis.unread_keys.outcome import Lost

_SEEING_ALL_NAMES = ("locals", "globals", "eval", "exec", "currentframe", "_getframe", "save_hyperparameters")
_PLAIN_BASES = ("builtins", "abc", "typing", "torch", "lightning", "pytorch_lightning", "lightning_fabric")


def of_variable(program: Program, scope: ast.AST, name: str) -> Iterator[ast.AST]:
    """Yield the reads of a variable that the scope assigns."""
    nodes = list(ast.walk(scope))
    if any(isinstance(node, ast.Global) and name in node.names for node in nodes):
        source = program.source_of(scope)
        scope, nodes = source.tree, source.nodes
    if isinstance(scope, ast.ClassDef):
        raise Lost
    for node in nodes:
        if isinstance(node, ast.Nonlocal) and name in node.names:
            raise Lost
        if isinstance(node, ast.Name) and _reads(node, name) and not _is_shadowed(program, node, scope):
            yield node
        elif isinstance(node, ast.Call) and _sees_all_names(program, node, scope):
            raise Lost
    if isinstance(scope, ast.Module):
        yield from _in_other_files(program, scope, name)


def of_attribute(program: Program, target: ast.Attribute) -> Iterator[ast.AST]:
    """Yield the reads of what `self.name = value` assigns, in a class whose attributes no library reads."""
    owner = next((outer for outer in program.around(target) if isinstance(outer, ast.ClassDef)), None)
    kind = owner and program.globals_of(owner).get(owner.name)
    if ast.unparse(target.value) != "self" or not isinstance(kind, type):
        raise Lost
    for base in kind.__mro__:
        if vars(base).get(target.attr) is not None:
            raise Lost
        if not program.has_module(base.__module__) and base.__module__.partition(".")[0] not in _PLAIN_BASES:
            raise Lost
    if program.has(r"vars\(self\)|self\.__dict__"):
        raise Lost
    return (node for node in _references(program, target.attr) if isinstance(node, ast.Attribute))


def of_result(program: Program, function: ast.AST) -> Iterator[ast.AST]:
    """Yield the calls of a function. One that is handed around, or never named, has unknown callers."""
    if not isinstance(function, ast.FunctionDef) or function.name.startswith("__"):
        raise Lost
    if any(ast.unparse(each) not in ("staticmethod", "classmethod") for each in function.decorator_list):
        raise Lost
    references = list(_references(program, function.name))
    if not references:
        raise Lost
    for node in references:
        call = program.parent(node)
        if not isinstance(call, ast.Call) or call.func is not node:
            raise Lost
        yield call


def of_parameter(program: Program, function: Function, which: int | str) -> Iterator[ast.AST]:
    """Yield the reads of a function's parameter, which is given by position or by name."""
    positional = positional_parameters(function)
    name = positional[which] if isinstance(which, int) and which < len(positional) else which
    if not isinstance(name, str) or name not in parameters(function):
        raise Lost
    uses_super = any(isinstance(node, ast.Name) and node.id == "super" for node in ast.walk(function))
    if uses_super and positional[:1] == [name]:
        raise Lost
    return of_variable(program, function, name)


def _reads(node: ast.AST, name: str) -> bool:
    return name_of(node) == name and is_read(node)


def _sees_all_names(program: Program, call: ast.Call, scope: ast.AST) -> bool:
    """Tell whether the call can reach the scope's variables without naming them, as `locals()` does."""
    name = called(call)
    if name == "eval" and isinstance(call.func, ast.Attribute):  # As in `model.eval()`.
        return False
    if name not in _SEEING_ALL_NAMES and (name != "vars" or call.args):
        return False
    return name in ("globals", "eval", "exec") or program.scope(call) is scope


def _is_shadowed(program: Program, node: ast.Name, scope: ast.AST) -> bool:
    """Tell whether a function between the name and the scope has a parameter of that name."""
    inner: ast.AST = node
    for outer in program.around(node):
        if outer is scope:
            break
        if isinstance(outer, Function) and inner in outer.body and node.id in parameters(outer):
            return True
        inner = outer
    return False


def _in_other_files(program: Program, module: ast.Module, name: str) -> Iterator[ast.AST]:
    """Yield the reads that may reach a module's global through an import of the module."""
    source = program.source_of(module)
    stem = os.path.splitext(os.path.basename(source.path))[0]
    imported = rf"(import|from) +({stem}|__main__)\b|modules\["
    if program.globals_of(module).get("__name__") == "__main__" and not program.has(imported):
        return
    for node in _references(program, name):
        is_elsewhere = program.source_of(node) is not source
        if not isinstance(node, ast.Name) or (is_elsewhere and not _is_shadowed(program, node, module)):
            yield node


def _references(program: Program, name: str) -> Iterator[ast.AST]:
    """Yield every read of a variable or an attribute of this name, in any file."""
    for node in program.near(name):
        if isinstance(node, ast.alias) and node.name == name and node.asname not in (None, name):
            raise Lost
        wanted = node.args if isinstance(node, ast.Call) and called(node) in ("getattr", "attrgetter") else []
        if any(isinstance(each, ast.Constant) and each.value == name for each in wanted):
            raise Lost
        if _reads(node, name):
            yield node
