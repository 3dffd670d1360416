"""Follows a value back through aliases, loops, unpacking and the callers of a helper.

It reads no frame's locals: a snapshot of those would keep their tensors alive.
"""

import ast
import inspect
import itertools
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from asrun.analysis.frames import Instruction, outwards
from asrun.analysis.read_back import assignments, expressions
from asrun.analysis.read_back.expressions import Keys, Selection
from asrun.analysis.source import SourceFile, source_of
from asrun.analysis.syntax import FUNCTIONS, has_star, parameters, positional_parameters, spans
from asrun.recorder.user_code import LIBRARIES, Owner, owner_of

_MOST_STEPS = 200
_MOST_CALLERS = 8
_RESUMED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Binding(NamedTuple):
    """The lines that assigned a variable, which tell it from others of its name."""

    path: str
    lines: tuple[int, ...]


class Variable(NamedTuple):
    """What lies at `keys` in a variable."""

    name: str
    keys: Keys
    binding: Binding | None
    """None if it is not known."""
    kind: type | None = None
    """The variable's type, if it is a global."""


class Instance(NamedTuple):
    """What lies at `keys` in an object of a known class."""

    kind: type
    keys: Keys


@dataclass
class Origin:
    """A value, with all that it may have come from. An empty one stands for an unknown source."""

    variable: Variable | None = None
    node: ast.expr | None = None
    """The expression that computes the value, if it is no copy."""
    sources: list["Origin"] = field(default_factory=list)
    built: Instance | None = None
    """Set if the expression calls a class."""


class _Context(NamedTuple):
    """The frame and the file in which an expression is followed."""

    frame: FrameType
    source: SourceFile
    entered: "tuple[ast.AST, ast.Call, _Context] | None" = None
    """A function whose result is being followed, with its call and the caller's context."""


class Tracer:
    """Traces the value of one field back from the call that a frame is making."""

    def __init__(self, frame: FrameType, field_name: str) -> None:
        self.callers = 0
        """How many frames above this one the answer depends on."""
        self._frame, self._field, self._steps = frame, field_name, 0

    def argument(self, function: str, position: int, keyword: str) -> Origin:
        """Trace the argument that the frame passes to the function, by position or by keyword."""
        context = _Context(self._frame, source_of(self._frame))
        call = context.source.call_at(Instruction.of(self._frame), function)
        return Origin(sources=self._passed(call, (position,), (keyword,), context) if call else [])

    def _passed(self, call: ast.Call, by_position: Keys, by_name: Keys, context: _Context) -> list[Origin]:
        parts = [
            Selection(ast.Tuple(call.args), by_position),
            Selection(expressions.keywords_of(call), by_name),
        ]
        return self._all([part for part in parts if part.keys], context)

    def _all(self, parts: list[Selection], context: _Context) -> list[Origin]:
        return [origin for part in parts for origin in self._trace(part, context)]

    def _trace(self, part: Selection, context: _Context) -> list[Origin]:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            return [Origin()]
        if isinstance(part.node, ast.Name):
            return self._variable(part.node, part.keys, context)
        if (copied := expressions.copied_from(part, self._field)) is not None:
            return self._all(copied, context)
        inputs = self._all(expressions.computed_from(part), context) or self._results(part, context)
        kind = _global_at(part.node.func, context) if isinstance(part.node, ast.Call) else None
        built = Instance(kind, part.keys) if isinstance(kind, type) else None
        return [Origin(node=part.node, sources=inputs, built=built)]

    def _results(self, part: Selection, context: _Context) -> list[Origin]:
        """Trace what a call returns, if it calls a function of the same file."""
        call, nodes = part.node, context.source.nodes
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            return []
        named = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == call.func.id]
        if len(named) != 1:
            return []
        returns = [node for node in ast.walk(named[0]) if isinstance(node, ast.Return)]
        parts = [Selection(each.value, part.keys) for each in returns if each.value]
        return self._all(parts, context._replace(entered=(named[0], call, context)))

    def _variable(self, name: ast.Name, keys: Keys, context: _Context) -> list[Origin]:
        scope = assignments.scope_of(context.source, name)
        stores, may_be_unassigned = _stores_seen(name, scope, context)
        sources = [origin for store in stores for origin in self._assigned(store, keys, context)]
        lines = [store.lineno for store in stores]
        if may_be_unassigned and name.id in parameters(scope):
            sources += self._parameter(name.id, scope, keys, context)
            if name.id in _starred_parameters(scope):
                return sources
            lines += [] if keys else [getattr(scope, "lineno", 0)]
        elif not stores:
            sources.append(Origin())
        sources += self._put_in(name, scope, keys, context) if keys else []
        kind = type(context.frame.f_globals.get(name.id)) if scope is context.source.tree else None
        binding = Binding(context.source.path, tuple(lines)) if lines else None
        return [Origin(Variable(name.id, keys, binding, kind), sources=sources)]

    def _assigned(self, target: ast.AST, keys: Keys, context: _Context) -> list[Origin]:
        """Trace what an assignment or a loop gives to the target."""
        match binder := context.source.parents[target]:
            case ast.Tuple(items) | ast.List(items):
                index = None if has_star(items) else [item is target for item in items].index(True)
                return self._assigned(binder, (index, *keys), context)
            case ast.Assign() | ast.AnnAssign() | ast.NamedExpr():
                return self._trace(Selection(binder.value, keys), context) if binder.value else []
            case ast.For() | ast.comprehension():
                return self._trace(Selection(binder.iter, (None, *keys)), context)
        return [Origin()]

    def _put_in(self, name: ast.Name, scope: ast.AST, keys: Keys, context: _Context) -> list[Origin]:
        """Trace what is stored into a container after it was made, and into `self` by any method."""
        source, found = context.source, []
        within = source.parents[scope] if name.id == "self" and scope is not source.tree else scope
        for use in (
            source.parents[each] for each in source.variables[name.id] if within in source.around(each)
        ):
            if not isinstance(use, (ast.Attribute, ast.Subscript)):
                continue
            key = use.attr if isinstance(use, ast.Attribute) else expressions.key_of(use.slice)
            call = source.parents[use]
            if isinstance(use.ctx, ast.Store):
                if key in (None, keys[0]) or (keys[0] is None and expressions.is_key_of(self._field, key)):
                    found += self._assigned(use, keys[1:], context)
            elif isinstance(call, ast.Call) and key in ("update", "extend", "append"):
                inner = keys[1:] if key == "append" else keys
                found += self._passed(call, (0, *inner), keys, context)
        return found

    def _parameter(self, name: str, function: ast.AST, keys: Keys, context: _Context) -> list[Origin]:
        """Trace what the function's caller passed for the parameter."""
        assert isinstance(function, FUNCTIONS)
        is_method = isinstance(context.source.parents[function], ast.ClassDef)
        positional = positional_parameters(function)
        if is_method and positional[:1] in (["self"], ["cls"]) and name == positional.pop(0):
            return []
        if not (found := self._call_of(function, context)):
            return [Origin()]
        call, caller = found
        starred, double_starred = _starred_parameters(function)
        if name == starred:
            index = keys[0] + len(positional) if keys and isinstance(keys[0], int) else None
            return self._passed(call, (index, *keys[1:]), (), caller)
        if name == double_starred:
            return self._passed(call, (), keys, caller)
        by_position = (positional.index(name), *keys) if name in positional else ()
        return self._passed(call, by_position, (name, *keys), caller) or [Origin()]

    def _call_of(self, function: ast.AST, context: _Context) -> tuple[ast.Call, _Context] | None:
        """Find the call that entered the function, unless a library called the user's code."""
        if context.entered and context.entered[0] is function:
            return context.entered[1:]
        own = _frame_of(function, context.frame)
        near = list(itertools.islice(outwards(self._frame), _MOST_CALLERS))
        caller = own and own.f_back
        if not own or caller not in near or own.f_code.co_flags & _RESUMED:
            return None
        self.callers = max(self.callers, near.index(caller))
        if _is_library(caller) and not _is_library(own):
            return None
        source = source_of(caller)
        call = source.call_at(Instruction.of(caller), own.f_code.co_name)
        return (call, _Context(caller, source)) if call else None


def _global_at(node: ast.expr, context: _Context) -> Any:
    """Look up a global or a dotted name such as `torch.optim.AdamW`, without running any of its code."""
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_global_at(node.value, context), node.attr, None)
    if isinstance(node, ast.Name) and assignments.scope_of(context.source, node) is context.source.tree:
        return context.frame.f_globals.get(node.id)
    return None


def _stores_seen(name: ast.Name, scope: ast.AST, context: _Context) -> tuple[list[ast.Name], bool]:
    """Return the stores whose value the name may have, and whether it may have that of none.

    A function sees an outer variable as it is at the place where the outer scope's frame now stands.
    """
    source, stores = context.source, assignments.stores_in(context.source, name.id, scope)
    use: ast.AST | None = name
    if stores and not assignments.in_one_function(source, stores[0], name):
        frame = _frame_of(scope, context.frame)
        use = frame and source.call_at(Instruction.of(frame))
    return assignments.reaching(source, stores, use) if use else (stores, True)


def _starred_parameters(function: ast.AST) -> list[str | None]:
    """Return the names of `*args` and `**kwargs`, with None for one that the function lacks."""
    assert isinstance(function, FUNCTIONS)
    return [each.arg if each else None for each in (function.args.vararg, function.args.kwarg)]


def _frame_of(scope: ast.AST, inner: FrameType) -> FrameType | None:
    """Find the nearest frame, from `inner` outwards, that is running the scope."""
    name = "<module>" if isinstance(scope, ast.Module) else getattr(scope, "name", "<lambda>")
    own = (frame for frame in outwards(inner) if frame.f_code.co_filename == inner.f_code.co_filename)
    return next(
        (frame for frame in own if frame.f_code.co_name == name and spans(scope, frame.f_lineno)), None
    )


def _is_library(frame: FrameType) -> bool:
    return owner_of(frame.f_code.co_filename) in (*LIBRARIES, Owner.PYTHON)
