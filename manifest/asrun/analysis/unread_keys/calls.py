"""Follows a config into a function that it is passed to, or into a method of its own."""

import ast
import dataclasses
import inspect
from collections.abc import Collection, Iterable
from types import ModuleType

from asrun.analysis.flow import Flows
from asrun.analysis.known_calls import Analysis, Effect, KnownCalls
from asrun.analysis.program import Program
from asrun.analysis.syntax import Function, called, has_star, is_unpacked, parameters
from asrun.analysis.unread_keys import bindings
from asrun.analysis.unread_keys.key_tree import KeyTree
from asrun.analysis.unread_keys.outcome import Lost, TrailOutcome

_COPYING = KnownCalls(Analysis.UNREAD_KEYS, Effect.COPY)
_SHOWING = KnownCalls(
    Analysis.UNREAD_KEYS, Effect.PRINT, Effect.SAVE, Effect.TEXT, Effect.LIST, Effect.GET_ATTRIBUTE
)
"""These act on no value, but their result may hold any of them."""
_TRACKING = ("wandb.init", "wandb.config.update", "swanlab.init", "trackio.init")
_READS_A_TRACKER = r"(wandb|swanlab|trackio|run|experiment|\))\w*\.config\b(?!\.update)|import config\b"


class CallFollower:
    """Finds where the keys go that a call is given. Each method raises `Lost` if it cannot tell."""

    def __init__(self, program: Program, watched: Collection[type], outcome: TrailOutcome) -> None:
        self._program, self._watched, self._outcome = program, watched, outcome

    def argument(self, call: ast.Call, argument: ast.AST, keys: KeyTree) -> Flows[KeyTree]:
        """Follow an argument of any call."""
        validates, unpacks = called(call) == "model_validate", is_unpacked(argument, call)
        callee = self._program.value(getattr(call.func, "value", call.func) if validates else call.func)
        if isinstance(callee, type) and keys.is_section and (unpacks or validates):
            if callee in self._watched and hasattr(callee, "model_fields"):
                return ()  # The reads of this pydantic model were seen as they happened.
            if dataclasses.is_dataclass(callee):
                return self._into_dataclass(call, callee, keys)
        if functions := self._users_functions(call, callee):
            return [
                flow
                for function, filled in functions
                for flow in self._into_function(function, filled, call, argument, keys)
            ]
        if called(call) in ("spawn", "Process") and (flows := self._into_process(call, argument, keys)):
            return flows
        return self.by_a_library(call, keys, unpacks)

    def by_a_library(self, call: ast.Call, keys: KeyTree, unpacks: bool = False) -> Flows[KeyTree]:
        """Follow a library's call by its name, unless it could be the user's function of that name."""
        name, spelt = called(call), ast.unparse(call.func)
        owner = self._program.value(call.func.value) if isinstance(call.func, ast.Attribute) else None
        if not isinstance(owner, (ModuleType, type)) and self._program.functions(name):
            raise Lost
        if spelt in _TRACKING and not self._program.has(_READS_A_TRACKER):
            return ()
        if name in ("len", "isinstance") and keys.is_section:
            return ()
        if name in _COPYING and (name != "merge" or spelt.endswith("OmegaConf.merge")):
            return [(call, keys)]
        if name in _SHOWING and "stdin" not in spelt and (not unpacks or name == "format"):
            return [(call, keys.mixed())]
        raise Lost

    def method(self, call: ast.Call, keys: KeyTree) -> Flows[KeyTree]:
        """Follow the object of a method call."""
        name = called(call)
        if keys.is_section and name == "update":
            return ()
        is_known = name in _COPYING or name in _SHOWING
        if keys.is_section and not is_known and (methods := self._program.functions(name)):
            return self.as_self(methods, keys)
        return self.by_a_library(call, keys)

    def as_self(self, methods: Iterable[Function], keys: KeyTree) -> Flows[KeyTree]:
        """Follow the first parameter of each method."""
        return [flow for method in methods for flow in self._as_parameter(method, 0, keys)]

    def _as_parameter(self, function: Function, which: int | str, keys: KeyTree) -> Flows[KeyTree]:
        return [(use, keys) for use in bindings.of_parameter(self._program, function, which)]

    def _definition(self, value: object) -> Function | None:
        """Return the source of a value that is a function of the user's."""
        code = getattr(value, "__code__", None) if type(value).__name__ == "function" else None
        return self._program.function_of(code) if code else None

    def _users_functions(self, call: ast.Call, callee: object) -> list[tuple[Function, int]]:
        """List the definitions that the call may reach, each with how many parameters Python fills itself."""
        if isinstance(callee, type):
            function = self._definition(inspect.getattr_static(callee, "__init__"))
            return [(function, 1)] if function else []
        if function := self._definition(callee):
            return [(function, 0)]
        if isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) == "self":
            named = self._program.functions(called(call))
            methods = [each for each in named if parameters(each)[:1] == ["self"]]
            is_own = any(self._program.parent(each) in self._program.around(call) for each in methods)
            if is_own and not any(each.decorator_list for each in methods):
                return [(each, 1) for each in methods]
        return []

    def _into_dataclass(self, call: ast.Call, kind: type, keys: KeyTree) -> Flows[KeyTree]:
        """Follow a section into a dataclass whose `__init__` is generated and has a field for each key."""
        initialiser = inspect.getattr_static(kind, "__init__")
        fields = {field.name for field in dataclasses.fields(kind)}
        if not initialiser.__code__.co_filename.startswith("<") or not fields.issuperset(keys.children):
            raise Lost
        if hook := getattr(kind, "__post_init__", None):
            if (function := self._definition(hook)) is None:
                raise Lost
            yield from self.as_self([function], keys)
        yield call, keys

    def _into_function(
        self, function: Function, filled: int, call: ast.Call, argument: ast.AST, keys: KeyTree
    ) -> Flows[KeyTree]:
        if is_unpacked(argument, call):
            return self._unpacked(function, keys)
        if has_star(call.args):
            raise Lost
        keyword = next((each.arg for each in call.keywords if each.value is argument), None)
        which = keyword or filled + next(at for at, each in enumerate(call.args) if each is argument)
        return self._as_parameter(function, which, keys)

    def _unpacked(self, function: Function, keys: KeyTree) -> Flows[KeyTree]:
        """Follow `**section`: each key goes to its parameter, and the others to `**kwargs`."""
        if not keys.is_section:
            raise Lost
        names, kwargs = parameters(function), function.args.kwarg.arg if function.args.kwarg else None
        rest = {}
        for key, part in keys.children.items():
            if key not in names or key == kwargs:
                rest[key] = part
                continue
            self._outcome.named(str(key), self._program.place(function))
            if part:
                yield from self._as_parameter(function, key, part)
        if rest and kwargs:
            self._outcome.lacked(rest, set(names) - set(keys.children) - {"self", kwargs})
            yield from self._as_parameter(function, kwargs, KeyTree.of(rest))

    def _into_process(self, call: ast.Call, argument: ast.AST, keys: KeyTree) -> Flows[KeyTree]:
        """Follow `Process(target=work, args=...)`, and `spawn(work, args=...)`, which puts the rank first."""
        given = {each.arg: each.value for each in call.keywords}
        target = given.get("target") or given.get("fn") or next(iter(call.args), None)
        function = target and self._definition(self._program.value(target))
        if not function or argument is not given.get("args"):
            return []
        filled = called(call) == "spawn"
        return [
            flow
            for at, part in keys.children.items()
            if part
            for flow in self._as_parameter(function, int(at) + filled, part)
        ]
