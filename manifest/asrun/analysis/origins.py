"""Follows a value back through the source: aliases, loops, unpacking, and the callers of a helper.

It reads no frame's locals: a snapshot of those would keep their tensors alive.
"""

import ast
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from asrun.analysis import expressions
from asrun.analysis.expressions import Keys, Part
from asrun.recorder.source_code import FUNCTIONS, SourceCode, source_of, spans
from asrun.recorder.user_code import LIBRARIES, Owner, owner_of

_MOST_STEPS = 200
_MOST_CALLERS = 8
_RESUMED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Variable(NamedTuple):
    """What lies at `keys` in a variable."""

    name: str
    keys: Keys
    binding: tuple[str, tuple[int, ...]] | None
    """The file and the lines that bound it, which tell it from others of its name. None if not known."""
    kind: type | None = None
    """The type of a global."""


@dataclass
class Origin:
    """A value, with all that it may have come from. `node` is set where it is computed, and no copy."""

    variable: Variable | None = None
    node: ast.expr | None = None
    sources: list["Origin"] = field(default_factory=list)


class _Place(NamedTuple):
    frame: FrameType
    code: SourceCode
    entered: "tuple[ast.AST, ast.Call, _Place] | None" = None
    """A function whose result is being followed, with its call."""


class Tracer:
    def __init__(self, frame: FrameType, field_name: str) -> None:
        self.callers = 0
        """How many frames above this one the answer depends on."""
        self._frame, self._field, self._steps = frame, field_name, 0

    def argument(self, function: str, position: int, keyword: str) -> Origin:
        """Of the call that the frame is making."""
        place = _Place(self._frame, source_of(self._frame))
        call = place.code.call_in(self._frame, function)
        return Origin(sources=self._passed(call, (position,), (keyword,), place) if call else [])

    def _passed(self, call: ast.Call, by_position: Keys, by_name: Keys, place: _Place) -> list[Origin]:
        parts = [Part(ast.Tuple(call.args), by_position), Part(expressions.keywords_of(call), by_name)]
        return self._all([part for part in parts if part.keys], place)

    def _all(self, parts: list[Part], place: _Place) -> list[Origin]:
        return [origin for part in parts for origin in self._trace(part, place)]

    def _trace(self, part: Part, place: _Place) -> list[Origin]:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            return [Origin()]
        if isinstance(part.node, ast.Name):
            return self._variable(part.node, part.keys, place)
        if (copied := expressions.copied_from(part, self._field)) is not None:
            return self._all(copied, place)
        inputs = self._all(expressions.computed_from(part), place) or self._results(part, place)
        return [Origin(node=part.node, sources=inputs)]

    def _results(self, part: Part, place: _Place) -> list[Origin]:
        """What a function of the same file returns."""
        call, nodes = part.node, place.code.nodes
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            return []
        named = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == call.func.id]
        returns = [node for each in named for node in ast.walk(each) if isinstance(node, ast.Return)]
        parts = [Part(each.value, part.keys) for each in returns if each.value]
        return self._all(parts, place._replace(entered=(named[0], call, place))) if len(named) == 1 else []

    def _variable(self, name: ast.Name, keys: Keys, place: _Place) -> list[Origin]:
        code = place.code
        scopes = (s for s in code.scopes_of(name) if code.stores(name.id, s) or name.id in _parameters(s))
        scope = next(scopes, code.tree)
        stores, is_given = self._stores_seen(name, scope, place)
        sources = [origin for store in stores for origin in self._bound(store, keys, place)]
        lines = [store.lineno for store in stores]
        if is_given and name.id in _parameters(scope):
            sources += self._parameter(name.id, scope, keys, place)
            if name.id in _parameters(scope)[-2:]:
                return sources
            lines += [] if keys else [getattr(scope, "lineno", 0)]
        elif not stores:
            sources.append(Origin())
        sources += self._put_in(name, scope, keys, place) if keys else []
        kind = type(place.frame.f_globals.get(name.id)) if scope is code.tree else None
        binding = (place.frame.f_code.co_filename, tuple(lines)) if lines else None
        return [Origin(Variable(name.id, keys, binding, kind), sources=sources)]

    def _stores_seen(self, name: ast.Name, scope: ast.AST, place: _Place) -> tuple[list[ast.Name], bool]:
        """A function sees an outer variable as it is where that scope's frame now stands."""
        code, stores = place.code, place.code.stores(name.id, scope)
        use: ast.AST | None = name
        if stores and code.function_of(stores[0]) is not code.function_of(name):
            frame = _frame_of(scope, place.frame)
            use = frame and code.call_in(frame, "")
        return code.reaching(stores, use) if use else (stores, True)

    def _bound(self, target: ast.AST, keys: Keys, place: _Place) -> list[Origin]:
        match binder := place.code.parents[target]:
            case ast.Tuple(items) | ast.List(items):
                has_star = any(isinstance(item, ast.Starred) for item in items)
                index = None if has_star else [item is target for item in items].index(True)
                return self._bound(binder, (index, *keys), place)
            case ast.Assign() | ast.AnnAssign() | ast.NamedExpr():
                return self._trace(Part(binder.value, keys), place) if binder.value else []
            case ast.For() | ast.comprehension():
                return self._trace(Part(binder.iter, (None, *keys)), place)
        return [Origin()]

    def _put_in(self, name: ast.Name, scope: ast.AST, keys: Keys, place: _Place) -> list[Origin]:
        """What is stored into a container after it was made, and into `self` by any method."""
        code, found = place.code, []
        within = code.parents[scope] if name.id == "self" and scope is not code.tree else scope
        for use in (code.parents[each] for each in code.names[name.id] if within in code.around(each)):
            if not isinstance(use, (ast.Attribute, ast.Subscript)):
                continue
            key = use.attr if isinstance(use, ast.Attribute) else expressions.key_of(use.slice)
            call = code.parents[use]
            if isinstance(use.ctx, ast.Store):
                if key in (None, keys[0]) or (keys[0] is None and expressions.is_key_of(self._field, key)):
                    found += self._bound(use, keys[1:], place)
            elif isinstance(call, ast.Call) and key in ("update", "extend", "append"):
                inner = keys[1:] if key == "append" else keys
                found += self._passed(call, (0, *inner), keys, place)
        return found

    def _parameter(self, name: str, function: ast.AST, keys: Keys, place: _Place) -> list[Origin]:
        assert isinstance(function, FUNCTIONS)
        is_method = isinstance(place.code.parents[function], ast.ClassDef)
        positional = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
        if is_method and positional[:1] in (["self"], ["cls"]) and name == positional.pop(0):
            return []
        if not (found := self._call_of(function, place)):
            return [Origin()]
        call, caller = found
        starred, double_starred = _parameters(function)[-2:]
        if name == starred:
            index = keys[0] + len(positional) if keys and isinstance(keys[0], int) else None
            return self._passed(call, (index, *keys[1:]), (), caller)
        if name == double_starred:
            return self._passed(call, (), keys, caller)
        by_position = (positional.index(name), *keys) if name in positional else ()
        return self._passed(call, by_position, (name, *keys), caller) or [Origin()]

    def _call_of(self, function: ast.AST, place: _Place) -> tuple[ast.Call, _Place] | None:
        if place.entered and place.entered[0] is function:
            return place.entered[1:]
        own, near = _frame_of(function, place.frame), list(itertools.islice(_up(self._frame), _MOST_CALLERS))
        caller = own and own.f_back
        if not own or caller not in near or own.f_code.co_flags & _RESUMED:
            return None
        self.callers = max(self.callers, near.index(caller))
        if _is_library(caller) and not _is_library(own):
            return None
        code = source_of(caller)
        call = code.call_in(caller, own.f_code.co_name)
        return (call, _Place(caller, code)) if call else None


def _parameters(scope: ast.AST) -> list[str]:
    """The last two are those with one star and with two, or empty."""
    if not isinstance(scope, FUNCTIONS):
        return []
    given = scope.args
    every = [*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg]
    return [each.arg if each else "" for each in every]


def _up(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _frame_of(scope: ast.AST, inner: FrameType) -> FrameType | None:
    name = "<module>" if isinstance(scope, ast.Module) else getattr(scope, "name", "<lambda>")
    own = (frame for frame in _up(inner) if frame.f_code.co_filename == inner.f_code.co_filename)
    return next(
        (frame for frame in own if frame.f_code.co_name == name and spans(scope, frame.f_lineno)), None
    )


def _is_library(frame: FrameType) -> bool:
    return owner_of(frame.f_code.co_filename) in (*LIBRARIES, Owner.PYTHON)
