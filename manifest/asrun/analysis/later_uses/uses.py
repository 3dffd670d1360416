"""Finds what the remaining code does with a value, given the names that lead to it."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, NamedTuple

from asrun.analysis.flow import Flows, ForwardFlow
from asrun.analysis.known_calls import Analysis, Effect, KnownCalls
from asrun.analysis.later_uses.remaining import RemainingCode
from asrun.analysis.syntax import called, is_read, is_unpacked, name_of, parameters
from asrun_schema.probe_evidence.experiments import Text
from asrun_verify.topics.experiments.trials import plainest

_PRINTING = KnownCalls(Analysis.LATER_USES, Effect.PRINT)
_SAVING = KnownCalls(Analysis.LATER_USES, Effect.SAVE)
_FORMATTING = KnownCalls(Analysis.LATER_USES, Effect.TEXT, Effect.CONVERT, Effect.COMPUTE)
_COPYING = KnownCalls(Analysis.LATER_USES, Effect.COPY, Effect.LIST)
_LOOKUPS = KnownCalls(Analysis.LATER_USES, Effect.GET_ITEM, Effect.GET_ATTRIBUTE)
_LOADING = KnownCalls(Analysis.LATER_USES, Effect.LOAD)
_REFLECTING = ("vars", "getattr", "asdict", "copy", "deepcopy")
"""These reach the attributes of any object, without knowing their names."""
_CONTAINING = (ast.BinOp, ast.Dict, ast.List, ast.Tuple, ast.JoinedStr, ast.Starred)

Role = Literal["value", "section", "owner"]
"""The value itself, a config or container that has it under a name, or any other object that has it."""


class Handle(NamedTuple):
    """A name by which code could reach the value, or something that holds it."""

    way: Literal["item", "member", "variable"]
    """An `item` is in a plain dict, which no attribute reaches. A `member` may be an attribute or a key."""
    name: str
    role: Role


@dataclass
class LaterUses:
    """What the remaining code does with a value. Users read the two reasons."""

    acts: str | None = None
    """The first use that does more than print it."""
    under_way: str | None = None
    """The first use whose result is in no variable, such as the length of a running loop."""
    text: Text = "same"
    """How the value shows in what is printed."""


def uses_through(code: RemainingCode, handles: Iterable[Handle]) -> LaterUses:
    flow = _NameFlow(code)
    flow.follow(start for handle in sorted(handles) for start in flow.mentions(handle))
    return flow.uses


def use_of_key(code: RemainingCode, key: str) -> str | None:
    """Explain how a key can act though no object holds its value: it is on the stack, or is loaded again."""
    uses = uses_through(code, [Handle("member", key, "value")])
    loads = any(name_of(node) in _LOADING for node in code.nodes)
    return uses.under_way or (uses.acts if loads else None)


class _Carried(NamedTuple):
    """How an expression holds the value."""

    role: Role
    mention: ast.AST
    """The name from which it was followed, which is the place that a use is reported at."""
    text: Text | None = None
    """How the value shows in it, if it is only text by now."""

    def as_value(self, text: Text | None = None) -> "_Carried":
        return _Carried("value", self.mention, text)

    @property
    def printed(self) -> Text:
        return self.text or ("repeats" if self.role == "value" else "lists")


class _NameFlow(ForwardFlow[_Carried]):
    """Carries a value through the remaining code, from every mention of a name that leads to it."""

    def __init__(self, code: RemainingCode) -> None:
        super().__init__(code.program)
        self.uses = LaterUses()
        self._code = code
        self._followed: set[Handle] = set()

    def mentions(self, handle: Handle) -> Flows[_Carried]:
        """Yield the expressions that read a name, unless it has been followed already."""
        if handle in self._followed:
            return
        self._followed.add(handle)
        way, name, role = handle
        for node in self._code.nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                if way != "variable" and name in re.split(r"[./{}]", node.value):
                    yield from self._in_a_string(node, role)
            elif name_of(node) == name and (
                way == "variable" or (way == "member" and isinstance(node, ast.Attribute))
            ):
                yield from self._if_read(node, role)

    def _if_read(self, node: ast.AST, role: Role) -> Flows[_Carried]:
        if is_read(node) or isinstance(self.program.parent(node), ast.AugAssign):
            yield node, _Carried(role, node)

    def _in_a_string(self, string: ast.Constant, role: Role) -> Flows[_Carried]:
        """Follow the lookup that has the string as its key, or else the string, as if it were the value."""
        parent = self.program.parent(string)
        if isinstance(parent, ast.Subscript):
            yield from self._if_read(parent, role)
        elif isinstance(parent, ast.Call) and called(parent) in _LOOKUPS:
            yield parent, _Carried(role, string)
        elif not isinstance(parent, (ast.JoinedStr, ast.Expr, ast.Dict)):
            yield string, _Carried("value", string)

    def assigned(self, assignment: ast.AST, targets: list[ast.expr], carried: _Carried) -> Flows[_Carried]:
        for target in targets:
            if isinstance(target, ast.Name):
                yield from self.mentions(Handle("variable", target.id, carried.role))
            elif isinstance(target, ast.Attribute) and carried.role != "value":
                yield from self.mentions(Handle("member", target.attr, carried.role))
            elif carried.role != "owner":
                self._acts(carried)
        if isinstance(assignment, ast.NamedExpr):  # It is an expression too, with the same value.
            yield assignment, carried

    def passed(self, call: ast.Call, argument: ast.AST, carried: _Carried) -> Flows[_Carried]:
        if is_unpacked(argument, call):
            if carried.role == "owner":
                return
            carried = carried.as_value(carried.text)
        name, role = called(call), carried.role
        names_a_key = name in _LOOKUPS and any(isinstance(each, ast.Constant) for each in call.args[1:2])
        is_users = name in self._code.defined and not self._is_a_librarys(call)
        if role != "value" and is_users:
            for parameter in self._parameters(name):
                yield from self.mentions(Handle("variable", parameter, role))
        elif role != "value" and (names_a_key or (role == "owner" and name not in _REFLECTING)):
            return
        elif is_users:
            self._acts(carried)
        elif name in _PRINTING or (name in _SAVING and (carried.text or role == "section")):
            self.uses.text = plainest([self.uses.text, carried.printed])
        elif name in _FORMATTING or name in _COPYING:
            yield call, carried.as_value(carried.printed)
        else:
            self._acts(carried)

    def accessed(
        self, access: ast.Attribute | ast.Subscript, node: ast.AST, carried: _Carried
    ) -> Flows[_Carried]:
        """Follow an access that may give any member. One that names its member is followed by that name."""
        call = self.program.parent(access)
        if carried.role == "value":
            self._acts(carried)
        elif isinstance(access, ast.Subscript):
            if not isinstance(access.slice, ast.Constant) or not name_of(access.slice):
                yield access, _Carried("owner" if carried.role == "owner" else "value", carried.mention)
        elif access.attr == "__dict__":
            yield access, carried.as_value("lists")
        elif isinstance(call, ast.Call) and call.func is access and carried.role == "section":
            names_a_key = access.attr in _LOOKUPS and call.args and isinstance(call.args[0], ast.Constant)
            if not names_a_key and access.attr not in self._code.defined:
                yield call, carried.as_value("lists" if access.attr in _COPYING else None)

    def used(self, parent: ast.AST, node: ast.AST, carried: _Carried) -> Flows[_Carried]:
        if isinstance(parent, ast.IfExp) and node is not parent.test:
            yield parent, carried
        elif carried.role == "owner" or (carried.role == "section" and isinstance(parent, ast.Call)):
            return
        elif isinstance(parent, ast.FormattedValue):
            yield parent, carried.as_value((carried.text or "repeats") if node is parent.value else "differs")
        elif isinstance(parent, _CONTAINING):
            yield (
                parent,
                carried.as_value(carried.text or ("lists" if isinstance(parent, ast.Dict) else None)),
            )
        else:
            self._acts(carried)

    def _is_a_librarys(self, call: ast.Call) -> bool:
        """Tell whether the call names a library's module, so that `torch.save` is not the user's `save`."""
        module = self.program.value(getattr(call.func, "value", call))
        return isinstance(module, ModuleType) and not self.program.has_module(module.__name__)

    def _parameters(self, name: str) -> Iterator[str]:
        """Yield the parameters of every function in the user's functions and classes of this name."""
        for each in self._code.defined[name]:
            functions = (node for node in ast.walk(each) if isinstance(node, ast.FunctionDef))
            yield from (parameter for function in functions for parameter in parameters(function))

    def _acts(self, carried: _Carried) -> None:
        place = self.program.place(carried.mention)
        if carried.mention in self._code.under_way:
            self.uses.under_way = self.uses.under_way or f"the code at {place}, which uses it, is under way"
        self.uses.acts = self.uses.acts or f"the code at {place} is still to run, and uses it"
