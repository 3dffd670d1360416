"""Finds the user's code that a stopped program may still run."""

import ast
import builtins
import sys
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType
from typing import Any

from asrun.analysis.frames import Instruction, is_users_code
from asrun.analysis.program import Program
from asrun.analysis.syntax import LOOPS, Function, called, name_of

_UNFOLLOWABLE = ("eval", "exec", "globals", "locals", "import_module", "system", "Popen", "check_call")


class RemainingCode:
    """The rest of each frame on the stack, the callbacks, and every function or class that these name.

    `stack` is innermost first. `callbacks` is the code that can run without being named.
    """

    def __init__(self, program: Program, stack: Sequence[FrameType], callbacks: Iterable[CodeType]) -> None:
        self.program = program
        self.doubt: str | None = None
        """Why code may run that is not among `nodes`."""
        self.defined: dict[str, list[Function | ast.ClassDef]] = {}
        """The user's functions and classes by name, whether or not they can still run."""
        for node in program.nodes():
            if isinstance(node, Function | ast.ClassDef):
                self.defined.setdefault(node.name, []).append(node)
        self._begun: list[ast.AST] = []
        self._ahead = [n for code in callbacks for each in program.definitions(code) for n in ast.walk(each)]
        for at, frame in enumerate(stack):
            if is_users_code(frame.f_code):
                may_repeat = at + 1 < len(stack) and not is_users_code(stack[at + 1].f_code)
                self._add_frame(Instruction.of(frame), may_repeat)
        self.under_way = set(self._with_callees(self._begun))
        """The headers of running loops, and unfinished expressions. Their values are in no variable."""
        self.nodes = self._with_callees([*self._begun, *self._ahead])
        self.doubt = self.doubt or next(filter(None, map(self._doubt_about, self.nodes)), None)

    def _add_frame(self, instruction: Instruction, may_repeat: bool) -> None:
        """Add the rest of a frame's code, or all of it if a library may call it again."""
        scopes = self.program.definitions(instruction.code)
        if not scopes and instruction.code.co_name not in ("<listcomp>", "<dictcomp>", "<setcomp>"):
            self.doubt = "a part of the program has no source to read"
        node = self.program.expression_at(instruction)
        call = node if isinstance(node, ast.Call) and not hasattr(builtins, called(node)) else None
        for scope in scopes:
            body = getattr(scope, "body", None)
            if may_repeat or not isinstance(body, list):
                self._ahead += ast.walk(scope)
            if isinstance(body, list):
                self._add_block(body, instruction.line, call)

    def _add_block(self, block: list[Any], line: int, call: ast.Call | None) -> None:
        """Add the statements of a block from the line on, at which `call` is under way."""
        for statement in block:
            if statement.lineno > line:
                self._ahead += ast.walk(statement)
            elif statement.end_lineno >= line:
                self._add_running(statement, line, call)

    def _add_running(self, statement: ast.stmt, line: int, call: ast.Call | None) -> None:
        """Add what is left of a statement that has begun.

        The arguments of `call` are left out, since the callee's frame has them.
        """
        blocks = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
        blocks += [each.body for name in ("handlers", "cases") for each in getattr(statement, name, [])]
        inside = {node for block in blocks for each in block for node in ast.walk(each)}
        header = [node for node in ast.walk(statement) if node not in inside]
        passed = set(ast.walk(call)) - {call} if call and call in header else set()
        is_decided = isinstance(statement, (ast.If, ast.While)) and statement.body[0].lineno <= line
        if not is_decided:
            self._begun += (node for node in header if node not in passed)
        if isinstance(statement, LOOPS):
            self._ahead += ast.walk(statement)
        else:
            for block in blocks:
                self._add_block(block, line, call)

    def _with_callees(self, nodes: Iterable[ast.AST]) -> list[ast.AST]:
        """Add every definition whose name these nodes spell, and then those that it names in turn."""
        found, names = dict.fromkeys(nodes), set[str]()
        waiting = list(found)
        while waiting:
            if (name := name_of(waiting.pop())) and name not in names:
                names.add(name)
                new = [n for each in self.defined.get(name, ()) for n in ast.walk(each) if n not in found]
                found |= dict.fromkeys(new)
                waiting += new
        return list(found)

    def _doubt_about(self, node: ast.AST) -> str | None:
        """Explain how the node runs code that has not been read, if it does."""
        if isinstance(node, ast.Call):
            is_a_namesake = not isinstance(node.func, ast.Name) and hasattr(builtins, called(node))
            starts_a_process = ast.unparse(node.func).startswith("subprocess.")
            if starts_a_process or (called(node) in _UNFOLLOWABLE and not is_a_namesake):
                return f"the code at {self.program.place(node)} is still to run, and cannot be followed"
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            modules = [getattr(node, "module", None) or alias.name for alias in node.names]
            if not all(name in sys.modules or name in sys.stdlib_module_names for name in modules):
                return f"the code that {self.program.place(node)} imports is still to run"
        return None
