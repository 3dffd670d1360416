"""Follows a value from one expression to all that the source does with it.

Only what is listed here is understood. Any other use lets every key in the value escape.
"""

import ast
from collections.abc import Iterable

from asrun.capture.reads import ledger, trails
from asrun.capture.reads.held import Held
from asrun.capture.reads.static import bindings, calls
from asrun.capture.reads.static.bindings import Lost
from asrun.capture.reads.static.calls import Flows
from asrun.capture.reads.static.program import Program

_MOST_STEPS = 20_000
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def follow(program: Program, starts: Iterable[tuple[ast.AST, Held]]) -> None:
    left, seen = list(starts), set()
    while left:
        node, held = flow = left.pop()
        if flow not in seen:
            seen.add(flow)
            try:
                if len(seen) > _MOST_STEPS:
                    raise Lost
                left += list(_step(program, node, held))
            except Lost:
                ledger.use(held.names, "escaped", program.place(node))


def _step(program: Program, node: ast.AST, held: Held) -> Flows:
    """Where the value of `node` goes next."""
    is_section = held.parts is not None
    match parent := program.parent(node):
        case ast.Expr():
            return
        case ast.Assign(targets=targets):
            for target in targets:
                yield from _bind(program, target, held)
        case ast.AnnAssign(target=target):
            yield from _bind(program, target, held)
        case ast.NamedExpr(target=target):
            yield from [*_bind(program, target, held), (parent, held)]
        case ast.AugAssign(target=target, op=ast.Add()) if not is_section:
            yield from _bind(program, target, held)
        case ast.For(target=target) | ast.comprehension(target=target) if node is parent.iter:
            yield from _bind(program, target, held.mixed())
        case ast.Return():
            yield from ((call, held) for call in bindings.of_result(program, program.scope(parent)))
        case ast.Subscript() | ast.Attribute() if not isinstance(parent.ctx, ast.Load):
            if node is not parent.value or not is_section:
                raise Lost
        case ast.Subscript():
            yield from _look_up(program, parent, held, parent.slice if node is parent.value else None)
        case ast.Attribute():
            yield from _member(program, parent, held)
        case ast.Call() | ast.keyword():
            call = parent if isinstance(parent, ast.Call) else program.parent(parent)
            if not isinstance(call, ast.Call) or node is call.func:
                raise Lost
            if calls.looks_up(call) and node is call.args[0]:
                yield from _look_up(program, call, held, call.args[1])
            else:
                yield from calls.passed(program, call, node, held)
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]) if is_section:
            return
        case ast.Compare(ops=[ast.In() | ast.NotIn()], left=ast.Constant() as key) if is_section:
            list(_look_up(program, parent, held, key))
        case ast.If() | ast.Assert() | ast.UnaryOp(op=ast.Not()) if is_section:
            return
        case ast.IfExp() if node is parent.test:
            if not is_section:
                raise Lost
        case ast.IfExp() | ast.BoolOp() | ast.BinOp(op=ast.BitOr()) if is_section:
            yield parent, held
        case _:
            yield parent, _contained(parent, node, held)


def _contained(parent: ast.AST, node: ast.AST, held: Held) -> Held:
    """What a display, a text or a comprehension holds, if the value is a part of it."""
    if isinstance(parent, ast.Tuple) and not any(isinstance(each, ast.Starred) for each in parent.elts):
        return Held.of({next(at for at, each in enumerate(parent.elts) if each is node): held})
    if isinstance(parent, ast.Dict) and any(
        k is None and v is node for k, v in zip(parent.keys, parent.values, strict=True)
    ):
        return held
    if isinstance(
        parent, (ast.Dict, ast.List, ast.FormattedValue, ast.JoinedStr, ast.BinOp, *_COMPREHENSIONS)
    ):
        return held.mixed()
    raise Lost


def _bind(program: Program, target: ast.expr, held: Held) -> Flows:
    match target:
        case ast.Name(id=name):
            yield from ((use, held) for use in bindings.of_variable(program, program.scope(target), name))
        case ast.Attribute():
            yield from ((use, held) for use in bindings.of_attribute(program, target))
        case ast.Tuple(elts=targets) if not any(isinstance(each, ast.Starred) for each in targets):
            for at, each in enumerate(targets):
                if part := held.children.get(at) if _is_tuple(held) else held.mixed():
                    yield from _bind(program, each, part)
        case _:
            raise Lost


def _is_tuple(held: Held) -> bool:
    return any(isinstance(key, int) for key in held.children)


def _look_up(program: Program, result: ast.AST, held: Held, key: ast.AST | None) -> Flows:
    if held.parts is None or not isinstance(key, ast.Constant) or not isinstance(key.value, (str, int)):
        yield result, held.mixed()
        return
    name, children = key.value, held.children
    if isinstance(name, str):
        ledger.use([name], "named", program.place(result))
        if name not in children:
            if name in held.names:  # So this may be a section further in.
                raise Lost
            trails.lacked(children, [name])
    if part := children.get(name):
        yield result, part


def _member(program: Program, attribute: ast.Attribute, held: Held) -> Flows:
    name, call = attribute.attr, program.parent(attribute)
    if isinstance(call, ast.Call) and call.func is attribute:
        if held.parts is not None and name in ("get", "pop", "setdefault") and call.args:
            return _look_up(program, call, held, call.args[0])
        if name not in held.children:
            return calls.method_of(program, call, held)
    if name == "__dict__":
        return iter([(attribute, held)])
    if name not in held.children:
        if properties := program.functions(name):
            return calls.as_self(program, properties, held)
        if hasattr(dict, name) or name.startswith(("_", "model_")):
            raise Lost
    return _look_up(program, attribute, held, ast.Constant(name))
