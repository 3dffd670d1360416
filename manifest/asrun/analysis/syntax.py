"""Answers the questions about a node of a syntax tree that need no other part of its file."""

import ast

Function = ast.FunctionDef | ast.AsyncFunctionDef
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.AsyncFor, ast.While)


def start(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def end(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def spans(node: ast.AST, line: int) -> bool:
    """Tell whether the line lies in the node. A node with no position, such as a module, spans every line."""
    return getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", line)


def name_of(node: ast.AST) -> str | None:
    """Return the name that a variable, an attribute or a string literal spells."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
    return None


def is_read(node: ast.AST) -> bool:
    """Tell whether a variable, an attribute or an item is read, rather than assigned or deleted."""
    return isinstance(getattr(node, "ctx", None), ast.Load)


def called(call: ast.Call) -> str:
    """Return the last name of what is called, such as `dumps` for `json.dumps(x)`, or an empty string."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def is_unpacked(argument: ast.AST, call: ast.Call) -> bool:
    """Tell whether the call passes the argument as `**argument`."""
    return any(keyword.arg is None and keyword.value is argument for keyword in call.keywords)


def has_star(items: list[ast.expr]) -> bool:
    return any(isinstance(item, ast.Starred) for item in items)


def parameters(scope: ast.AST) -> list[str]:
    """List the names of all a function's parameters. Any other node has none."""
    declared = ast.iter_child_nodes(scope.args) if isinstance(scope, FUNCTIONS) else ()
    return [node.arg for node in declared if isinstance(node, ast.arg)]


def positional_parameters(function: Function | ast.Lambda) -> list[str]:
    return [node.arg for node in (*function.args.posonlyargs, *function.args.args)]
