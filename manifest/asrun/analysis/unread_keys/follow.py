"""Follows a config from the start of its trail to all that the source does with it.

Only what is listed here is understood. Any other use lets every key in the value escape.
"""

import ast
from collections.abc import Collection

from asrun.analysis.flow import Flows, ForwardFlow
from asrun.analysis.frames import Instruction
from asrun.analysis.known_calls import Analysis, Effect, KnownCalls
from asrun.analysis.program import Program
from asrun.analysis.syntax import COMPREHENSIONS, called, has_star, is_read
from asrun.analysis.unread_keys import bindings
from asrun.analysis.unread_keys.calls import CallFollower
from asrun.analysis.unread_keys.key_tree import KeyTree, Trail
from asrun.analysis.unread_keys.outcome import Lost, TrailOutcome

_MOST_STEPS = 20_000
_LOADING = KnownCalls(Analysis.UNREAD_KEYS, Effect.LOAD)
_LOOKUPS = KnownCalls(Analysis.UNREAD_KEYS, Effect.GET_ITEM)
_MIXING = (ast.Dict, ast.List, ast.FormattedValue, ast.JoinedStr, ast.BinOp, *COMPREHENSIONS)


def follow_trail(program: Program, trail: Trail, watched: Collection[type] = ()) -> TrailOutcome:
    """Find the keys that the source may read. `watched` has the classes whose reads the recorder has seen."""
    flow = _KeyFlow(program, watched)
    try:
        flow.follow(reversed(list(flow.starts(trail))))
    except Lost:
        flow.outcome.escaped(
            trail.keys.names, trail.start.place if isinstance(trail.start, Instruction) else ""
        )
    return flow.outcome


class _KeyFlow(ForwardFlow[KeyTree]):
    """Carries the keys of a config from each expression to the next, by Python's rules of scope."""

    def __init__(self, program: Program, watched: Collection[type]) -> None:
        super().__init__(program)
        self.outcome = TrailOutcome()
        self._calls = CallFollower(program, watched, self.outcome)
        self._steps = 0

    def starts(self, trail: Trail) -> Flows[KeyTree]:
        """Return the expressions that first give the trail's config."""
        if not isinstance(trail.start, Instruction):
            if not trail.start or (function := self.program.function_of(trail.start)) is None:
                raise Lost
            return self._calls.as_self([function], trail.keys)
        node = self.program.expression_at(trail.start)
        if trail.kind == "view":
            if isinstance(node, ast.Call):
                return self._calls.by_a_library(node, trail.keys, any(k.arg is None for k in node.keywords))
            if isinstance(node, ast.Subscript):
                return [(node, trail.keys.mixed())]
            if isinstance(node, ast.Attribute) and node.attr == "__dict__":
                return [(node, trail.keys)]
        elif isinstance(node, ast.Call) and (
            called(node) in _LOADING or hasattr(self.program.value(node.func), "model_fields")
        ):
            return [(node, trail.keys)]
        raise Lost

    def step(self, node: ast.AST, keys: KeyTree) -> Flows[KeyTree]:
        """Return where the keys go next, last use first, or let them escape if any use is not understood."""
        self._steps += 1
        try:
            if self._steps > _MOST_STEPS:
                raise Lost
            return reversed(list(super().step(node, keys)))
        except Lost:
            self.outcome.escaped(keys.names, self.program.place(node))
            return ()

    def assigned(self, assignment: ast.AST, targets: list[ast.expr], keys: KeyTree) -> Flows[KeyTree]:
        for target in targets:
            yield from self._bind(target, keys)
        if isinstance(assignment, ast.NamedExpr):
            yield assignment, keys

    def passed(self, call: ast.Call, argument: ast.AST, keys: KeyTree) -> Flows[KeyTree]:
        match call:
            case ast.Call(ast.Name("getattr" | "hasattr"), [owner, key, *_]) if owner is argument:
                return self._look_up(call, keys, key)
        return self._calls.argument(call, argument, keys)

    def accessed(self, access: ast.Attribute | ast.Subscript, node: ast.AST, keys: KeyTree) -> Flows[KeyTree]:
        if not is_read(access):
            if node is not access.value or not keys.is_section:
                raise Lost
            return ()
        if isinstance(access, ast.Subscript):
            return self._look_up(access, keys, access.slice if node is access.value else None)
        return self._attribute(access, keys)

    def used(self, parent: ast.AST, node: ast.AST, keys: KeyTree) -> Flows[KeyTree]:
        match parent:
            case ast.AugAssign(target=target, op=ast.Add()) if not keys.is_section:
                return self._bind(target, keys)
            case ast.For(target=target) | ast.comprehension(target=target) if node is parent.iter:
                return self._bind(target, keys.mixed())
            case ast.Return():
                return [(call, keys) for call in bindings.of_result(self.program, self.program.scope(parent))]
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]) if keys.is_section:
                return ()
            case ast.Compare(ops=[ast.In() | ast.NotIn()], left=ast.Constant() as key) if keys.is_section:
                self._look_up(parent, keys, key)
                return ()
            case ast.If() | ast.Assert() | ast.UnaryOp(op=ast.Not()) if keys.is_section:
                return ()
            case ast.IfExp() | ast.BoolOp() | ast.BinOp(op=ast.BitOr()) if keys.is_section:
                return () if node is getattr(parent, "test", None) else [(parent, keys)]
        return [(parent, _contained(parent, node, keys))]

    def _bind(self, target: ast.expr, keys: KeyTree) -> Flows[KeyTree]:
        """Follow the keys to the reads of an assignment's target."""
        match target:
            case ast.Name(id=name):
                scope = self.program.scope(target)
                yield from ((use, keys) for use in bindings.of_variable(self.program, scope, name))
            case ast.Attribute():
                yield from ((use, keys) for use in bindings.of_attribute(self.program, target))
            case ast.Tuple(elts=targets) if not has_star(targets):
                is_tuple = any(isinstance(key, int) for key in keys.children)
                for at, each in enumerate(targets):
                    if part := keys.children.get(at) if is_tuple else keys.mixed():
                        yield from self._bind(each, part)
            case _:
                raise Lost

    def _look_up(self, result: ast.AST, keys: KeyTree, key: ast.AST | None) -> Flows[KeyTree]:
        """Note that a key is named, and follow the section under it. A computed key may give any value."""
        if not keys.is_section or not isinstance(key, ast.Constant) or not isinstance(key.value, (str, int)):
            return [(result, keys.mixed())]
        name, children = key.value, keys.children
        if isinstance(name, str):
            self.outcome.named(name, self.program.place(result))
            if name not in children:
                if name in keys.names:  # So this may be a section further in.
                    raise Lost
                self.outcome.lacked(children, [name])
        return [(result, part)] if (part := children.get(name)) else ()

    def _attribute(self, attribute: ast.Attribute, keys: KeyTree) -> Flows[KeyTree]:
        """Follow an attribute of the config, which may be a key, a method or a property."""
        name, call = attribute.attr, self.program.parent(attribute)
        if isinstance(call, ast.Call) and call.func is attribute:
            if keys.is_section and name in _LOOKUPS and call.args:
                return self._look_up(call, keys, call.args[0])
            if name not in keys.children:
                return self._calls.method(call, keys)
        if name == "__dict__":
            return [(attribute, keys)]
        if name not in keys.children:
            if properties := self.program.functions(name):
                return self._calls.as_self(properties, keys)
            if hasattr(dict, name) or name.startswith(("_", "model_")):
                raise Lost
        return self._look_up(attribute, keys, ast.Constant(name))


def _contained(parent: ast.AST, node: ast.AST, keys: KeyTree) -> KeyTree:
    """Return the keys of a literal, a text or a comprehension of which the value is a part."""
    if isinstance(parent, ast.Tuple) and not has_star(parent.elts):
        return KeyTree.of({next(at for at, each in enumerate(parent.elts) if each is node): keys})
    if isinstance(parent, ast.Dict) and (None, node) in list(zip(parent.keys, parent.values, strict=True)):
        return keys  # As in `{**config}`.
    if isinstance(parent, _MIXING):
        return keys.mixed()
    raise Lost
