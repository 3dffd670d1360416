"""What the code that is still to run does with a name."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Literal

from asrun.ablate.later.code import Future, users_modules, word_of
from asrun.ablate.later.holders import Held, Name, Role
from asrun.capture.reads.static.program import called, parameters
from asrun_schema.probe_evidence.experiments import Text
from asrun_verify.topics.experiments.trials import plainest

Way = Literal["variable", "member", "item"]
_SHOWING = re.compile(r"p?print|info|debug|warn(ing)?|set_(description|postfix)|write(_text)?|(safe_)?dump")
_SAVING = re.compile(r"save(_\w+)?|mkdir|makedirs")
_SPELLING = re.compile(r"str|repr|format|join|round|Path|dumps|to_yaml")
_COPYING = re.compile(r"vars|(as|to_|_as)?dict|model_dump|to_container|(deep)?copy|items")
_REFLECTING = ("vars", "getattr", "asdict", "copy", "deepcopy")
_LOOKING_UP = ("get", "pop", "getattr", "setdefault")
_LOADING = re.compile(r"(\w+_)?loads?|parse_\w+|argv")
_SHIPPING = re.compile(r"save(_\w+)?|export|load_state_dict|copy_to|apply_shadow")
_PASSING_ON = (ast.BinOp, ast.Dict, ast.List, ast.Tuple, ast.JoinedStr, ast.keyword, ast.Starred)


@dataclass
class Uses:
    acts: str | None = None
    under_way: str | None = None
    """A use whose result is in no variable, such as the length of a running loop."""
    text: Text = "same"


class Search:
    def __init__(self, future: Future) -> None:
        self._future, self._program = future, future.program
        self._uses, self._under_way = Uses(), set(future.under_way)
        self._followed: set[tuple[Name, Way]] = set()

    def of(self, held: Held) -> Uses:
        for name in sorted(held.items):
            self._follow(name, "item")
        for name in sorted(held.members):
            self._follow(name, "member")
        for name in sorted(held.variables):
            self._follow(name, "variable")
        return self._uses

    def of_the_key(self, leaf: str) -> str | None:
        """For a value that no object holds: it may be on the stack, or be read from its file again."""
        loads = any(_LOADING.fullmatch(word_of(node) or "") for node in self._future.nodes)
        self._follow((leaf, "value"), "member")
        return self._uses.under_way or (self._uses.acts if loads else None)

    def _follow(self, name: Name, way: Way) -> None:
        if (name, way) in self._followed:
            return
        self._followed.add((name, way))
        word, role = name
        for node in self._future.nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                if way != "variable" and word in re.split(r"[./{}]", node.value):
                    self._constant(node, role)
            elif (
                word_of(node) == word
                and way != "item"
                and (way == "variable" or isinstance(node, ast.Attribute))
            ):
                self._mention(node, role)

    def _mention(self, node: ast.AST, role: Role) -> None:
        is_read = isinstance(getattr(node, "ctx", None), ast.Load)
        if is_read or isinstance(self._program.parent(node), ast.AugAssign):
            self._flow(node, role, node)

    def _constant(self, node: ast.Constant, role: Role) -> None:
        parent = self._program.parent(node)
        if isinstance(parent, ast.Subscript):
            self._mention(parent, role)
        elif isinstance(parent, ast.Call) and called(parent) in _LOOKING_UP:
            self._flow(parent, role, node)
        elif not isinstance(parent, (ast.JoinedStr, ast.Expr, ast.Dict)):
            self._flow(node, "value", node)

    def _flow(self, node: ast.AST, role: Role, origin: ast.AST, text: Text | None = None) -> None:
        """`node` gives the value, or something that holds it. `text` says that it is only text by now."""
        parent = self._program.parent(node)
        if isinstance(parent, (ast.Assign, ast.AnnAssign, ast.NamedExpr)):
            self._assigned(getattr(parent, "targets", None) or [parent.target], role, origin)  # type: ignore[union-attr]
        elif isinstance(parent, ast.IfExp) and node is not parent.test:
            self._flow(parent, role, origin, text)
        elif isinstance(parent, ast.keyword) and parent.arg and role != "value":
            self._passed(self._program.parent(parent), role, origin, text)
        elif isinstance(parent, ast.Call):
            if node is not parent.func:
                self._passed(parent, role, origin, text)
            elif role == "value":
                self._acts(origin)
        elif role != "value" and isinstance(parent, (ast.Attribute, ast.Subscript)):
            self._member(parent, role, origin)
        elif role == "owner" or isinstance(parent, ast.Expr):
            return
        elif isinstance(parent, ast.FormattedValue):
            self._flow(parent, "value", origin, text or "repeats" if node is parent.value else "differs")
        elif isinstance(parent, _PASSING_ON):
            self._flow(parent, "value", origin, text or ("lists" if isinstance(parent, ast.Dict) else None))
        else:
            self._acts(origin)

    def _member(self, member: ast.Attribute | ast.Subscript, role: Role, origin: ast.AST) -> None:
        """A member that is spelt out is followed under its own name, if it leads to the value."""
        call = self._program.parent(member)
        if isinstance(member, ast.Subscript):
            if not word_of(member.slice) or not isinstance(member.slice, ast.Constant):
                self._flow(member, "owner" if role == "owner" else "value", origin)
        elif member.attr == "__dict__":
            self._flow(member, "value", origin, "lists")
        elif isinstance(call, ast.Call) and call.func is member and role == "section":
            is_spelt = member.attr in _LOOKING_UP and call.args and isinstance(call.args[0], ast.Constant)
            if not is_spelt and member.attr not in self._future.defined:
                self._flow(call, "value", origin, "lists" if _COPYING.fullmatch(member.attr) else None)

    def _assigned(self, targets: list[ast.expr], role: Role, origin: ast.AST) -> None:
        for target in targets:
            if isinstance(target, (ast.Name, ast.Attribute)) and (
                role != "value" or isinstance(target, ast.Name)
            ):
                self._follow(
                    (word_of(target) or "", role), "variable" if isinstance(target, ast.Name) else "member"
                )
            elif role != "owner":
                self._acts(origin)

    def _passed(self, call: ast.AST, role: Role, origin: ast.AST, text: Text | None) -> None:
        name = called(call) if isinstance(call, ast.Call) else ""
        is_spelt = name in _LOOKING_UP and any(
            isinstance(a, ast.Constant) for a in getattr(call, "args", [])[1:2]
        )
        is_users = name in self._future.defined and not self._is_a_librarys(call)
        if role != "value" and is_users:
            for parameter in self._parameters(name):
                self._follow((parameter, role), "variable")
        elif role != "value" and (is_spelt or (role == "owner" and name not in _REFLECTING)):
            return
        elif is_users:
            self._acts(origin)
        elif _SHOWING.fullmatch(name) or (_SAVING.fullmatch(name) and (text or role == "section")):
            self._uses.text = plainest([self._uses.text, text or ("repeats" if role == "value" else "lists")])
        elif _SPELLING.fullmatch(name) or _COPYING.fullmatch(name):
            self._flow(call, "value", origin, text or ("repeats" if role == "value" else "lists"))
        else:
            self._acts(origin)

    def _is_a_librarys(self, call: ast.AST) -> bool:
        """`torch.save` is not the user's own `save`."""
        module = self._program.value(getattr(getattr(call, "func", call), "value", call))
        return isinstance(module, ModuleType) and module.__name__ not in users_modules()

    def _parameters(self, name: str) -> Iterator[str]:
        for each in self._future.defined[name]:
            functions = (node for node in ast.walk(each) if isinstance(node, ast.FunctionDef))
            yield from (parameter for function in functions for parameter in parameters(function))

    def _acts(self, origin: ast.AST) -> None:
        place = self._program.place(origin)
        if origin in self._under_way:
            self._uses.under_way = self._uses.under_way or f"the code at {place}, which uses it, is under way"
        self._uses.acts = self._uses.acts or f"the code at {place} is still to run, and uses it"


def is_saved(future: Future, names: set[str]) -> bool:
    """Whether one of these variables, or one that is assigned from it, goes into a call that saves."""
    names = set(names)
    assignments = [node for node in future.nodes if isinstance(node, ast.Assign)]
    for node in sorted(assignments, key=lambda node: node.lineno):
        if any(_is_part_of(each, names) for each in _branches(node.value)):
            names.update(target.id for target in node.targets if isinstance(target, ast.Name))
    calls = (
        node for node in future.nodes if isinstance(node, ast.Call) and _SHIPPING.fullmatch(called(node))
    )
    return any(
        _is_part_of(part, names)
        for call in calls
        for given in (*call.args[:1], *[call.func] * (called(call) != "load_state_dict"))
        for part in _branches(given)
    )


def _branches(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.IfExp):
        return [*_branches(node.body), *_branches(node.orelse)]
    return (
        [part for each in node.values for part in _branches(each)] if isinstance(node, ast.Dict) else [node]
    )


def _is_part_of(node: ast.AST, names: set[str]) -> bool:
    """`ema`, `ema.module` and `ema.half().state_dict()`, but not `ema(inputs)`."""
    while isinstance(node, ast.Attribute) or (
        isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    ):
        node = node.value if isinstance(node, ast.Attribute) else node.func
    return isinstance(node, ast.Name) and node.id in names
