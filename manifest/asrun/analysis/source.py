"""Parses and indexes one source file, and finds in it the code that a frame is running."""

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType

from asrun.analysis.frames import Instruction
from asrun.analysis.syntax import FUNCTIONS, end, spans


class SourceFile:
    """One file's syntax tree, with the parent of each node and the occurrences of each variable."""

    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.tree = ast.parse(text)
        self.nodes = list(ast.walk(self.tree))
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.variables: dict[str, list[ast.Name]] = {}
        self._by_first_line: dict[int, list[ast.AST]] = {}
        for node in self.nodes:
            if isinstance(node, ast.Name):
                self.variables.setdefault(node.id, []).append(node)
            elif isinstance(node, (*FUNCTIONS, ast.GeneratorExp)):
                line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                self._by_first_line.setdefault(line, []).append(node)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that enclose this one, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def innermost(self, node: ast.AST, kinds: tuple[type[ast.AST], ...]) -> ast.AST:
        """Return the nearest enclosing node of one of these kinds, or else the module."""
        return next((outer for outer in self.around(node) if isinstance(outer, kinds)), self.tree)

    def definitions(self, code: CodeType) -> list[ast.AST]:
        """List what the code may have been compiled from. Two lambdas on one line cannot be told apart."""
        return [self.tree] if code.co_name == "<module>" else self._by_first_line.get(code.co_firstlineno, [])

    def expression_at(self, instruction: Instruction) -> ast.expr | None:
        """Return the call, attribute or subscript that the instruction computes, if that is certain."""
        position = instruction.end_of_expression()
        found = [
            node
            for node in self.nodes
            if isinstance(node, (ast.Call, ast.Attribute, ast.Subscript)) and end(node) == position
        ]
        return found[0] if len(found) == 1 else None

    def call_at(self, instruction: Instruction, function: str = "") -> ast.Call | None:
        """Return the call that the instruction makes.

        Where its exact position is not kept, or pytest has moved it, its line and the function's name decide.
        """
        calls = [node for node in self.nodes if isinstance(node, ast.Call) and spans(node, instruction.line)]
        exact = self.expression_at(instruction) if len(calls) > 1 else None
        found = [call for call in calls if call is exact]
        found = found or [call for call in calls if ast.unparse(call.func).endswith(function)] or calls
        return found[0] if len(found) == 1 else None


def source_of(frame: FrameType) -> SourceFile:
    """Return the frame's file. It is empty if it cannot be read or parsed, as for `python -c`."""
    path = frame.f_code.co_filename
    return _parsed(path, "".join(linecache.getlines(path, frame.f_globals)))


@lru_cache(maxsize=8)
def _parsed(path: str, text: str) -> SourceFile:
    try:
        return SourceFile(path, text)
    except (SyntaxError, ValueError):
        return SourceFile(path, "")
