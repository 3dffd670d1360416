"""Where a value turns up again after it was assigned, passed or returned.

The order of statements is ignored, so the answer has too many places rather than too few.
"""

import ast
import os
from collections.abc import Iterator

from asrun.capture.reads.static.program import Function, Program, called, parameters
from asrun.recorder.user_code import is_users_file

_SEEING_ALL_NAMES = ("locals", "globals", "eval", "exec", "currentframe", "_getframe", "save_hyperparameters")
_PLAIN_BASES = ("builtins", "abc", "typing", "torch", "lightning", "pytorch_lightning", "lightning_fabric")


class Lost(Exception):
    """The value goes where it cannot be followed."""


def _loads(node: ast.AST, name: str) -> bool:
    word = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None
    return word == name and isinstance(getattr(node, "ctx", None), ast.Load)


def _sees_all_names(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or (called(node) == "eval" and isinstance(node.func, ast.Attribute)):
        return False
    return called(node) in _SEEING_ALL_NAMES or (called(node) == "vars" and not node.args)


def of_variable(program: Program, scope: ast.AST, name: str) -> Iterator[ast.AST]:
    nodes = list(ast.walk(scope))
    if any(isinstance(node, ast.Global) and name in node.names for node in nodes):
        scope = program.home(scope).nodes[0]
        nodes = program.home(scope).nodes
    if isinstance(scope, ast.ClassDef):
        raise Lost
    for node in nodes:
        if isinstance(node, ast.Nonlocal) and name in node.names:
            raise Lost
        if isinstance(node, ast.Name) and _loads(node, name) and not _is_shadowed(program, node, scope):
            yield node
        elif _sees_all_names(node) and _can_see(program, node, scope):
            raise Lost
    if isinstance(scope, ast.Module):
        yield from _in_other_files(program, scope, name)


def _can_see(program: Program, call: ast.AST, scope: ast.AST) -> bool:
    assert isinstance(call, ast.Call)
    return called(call) in ("globals", "eval", "exec") or program.scope(call) is scope


def _is_shadowed(program: Program, node: ast.Name, scope: ast.AST) -> bool:
    inner: ast.AST = node
    for outer in program.around(node):
        if outer is scope:
            break
        if isinstance(outer, Function) and inner in outer.body and node.id in parameters(outer):
            return True
        inner = outer
    return False


def _in_other_files(program: Program, module: ast.Module, name: str) -> Iterator[ast.AST]:
    home = program.home(module)
    stem = os.path.splitext(os.path.basename(home.path))[0]
    imported = rf"(import|from) +({stem}|__main__)\b|modules\["
    if home.names.get("__name__") == "__main__" and not program.has(imported):
        return
    for node in _references(program, name):
        is_elsewhere = program.home(node) is not home
        if not isinstance(node, ast.Name) or (is_elsewhere and not _is_shadowed(program, node, module)):
            yield node


def _references(program: Program, name: str) -> Iterator[ast.AST]:
    for node in program.near(name):
        if isinstance(node, ast.alias) and node.name == name and node.asname not in (None, name):
            raise Lost
        asked = node.args if isinstance(node, ast.Call) and called(node) in ("getattr", "attrgetter") else []
        if any(isinstance(each, ast.Constant) and each.value == name for each in asked):
            raise Lost
        if _loads(node, name):
            yield node


def of_attribute(program: Program, target: ast.Attribute) -> Iterator[ast.AST]:
    """For `self.name = value`, in a class whose attributes no library reads."""
    owner = next((outer for outer in program.around(target) if isinstance(outer, ast.ClassDef)), None)
    kind = owner and program.home(owner).names.get(owner.name)
    if ast.unparse(target.value) != "self" or not isinstance(kind, type):
        raise Lost
    for base in kind.__mro__:
        is_users = any(source.names.get("__name__") == base.__module__ for source in program.sources.values())
        if target.attr in vars(base) and vars(base)[target.attr] is not None:
            raise Lost
        if not is_users and base.__module__.partition(".")[0] not in _PLAIN_BASES:
            raise Lost
    if program.has(r"vars\(self\)|self\.__dict__"):
        raise Lost
    return (node for node in _references(program, target.attr) if isinstance(node, ast.Attribute))


def of_result(program: Program, function: ast.AST) -> Iterator[ast.AST]:
    """The calls of a function. One that is handed around, or never called by name, has other callers."""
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
    """`which` is a position or a name."""
    positional = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    name = positional[which] if isinstance(which, int) and which < len(positional) else which
    if not isinstance(name, str) or name not in parameters(function):
        raise Lost
    uses_super = any(isinstance(node, ast.Name) and node.id == "super" for node in ast.walk(function))
    if uses_super and positional[:1] == [name]:
        raise Lost
    return of_variable(program, function, name)


def users_function(program: Program, value: object) -> Function | None:
    code = getattr(value, "__code__", None) if type(value).__name__ == "function" else None
    return program.definition(code) if code and is_users_file(code.co_filename) else None
