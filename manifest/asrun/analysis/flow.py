"""Follows a value forward, from an expression that gives it to everything that the source does with it."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from asrun.analysis.program import Program

Value = TypeVar("Value", bound=Hashable)
"""What an analysis knows about the value of an expression."""
Flows = Iterable[tuple[ast.AST, Value]]
"""The expressions that give a value next, each with what is known about it there."""


class ForwardFlow(ABC, Generic[Value]):
    """Walks from use to use. A subclass says what each kind of use means, and where the value goes next."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def follow(self, starts: Flows[Value]) -> None:
        """Visit every flow once, depth first."""
        pending, seen = [iter(starts)], set()
        while pending:
            if (flow := next(pending[-1], None)) is None:
                pending.pop()
            elif flow not in seen:
                seen.add(flow)
                pending.append(iter(self.step(*flow)))

    def step(self, node: ast.AST, value: Value) -> Flows[Value]:
        """Return where the value of `node` goes next."""
        match parent := self.program.parent(node):
            case ast.Expr():
                return ()
            case ast.Assign(targets=targets):
                return self.assigned(parent, targets, value)
            case ast.AnnAssign(target=target) | ast.NamedExpr(target=target):
                return self.assigned(parent, [target], value)
            case ast.Call() if node is not parent.func:
                return self.passed(parent, node, value)
            case ast.keyword() if isinstance(call := self.program.parent(parent), ast.Call):
                return self.passed(call, node, value)
            case ast.Attribute() | ast.Subscript():
                return self.accessed(parent, node, value)
        return self.used(parent, node, value)

    @abstractmethod
    def assigned(self, assignment: ast.AST, targets: list[ast.expr], value: Value) -> Flows[Value]:
        """Follow a value that is assigned to the targets."""

    @abstractmethod
    def passed(self, call: ast.Call, argument: ast.AST, value: Value) -> Flows[Value]:
        """Follow a value that is an argument of the call."""

    @abstractmethod
    def accessed(self, access: ast.Attribute | ast.Subscript, node: ast.AST, value: Value) -> Flows[Value]:
        """Follow a value whose attribute or item is accessed, or that is itself the index."""

    @abstractmethod
    def used(self, parent: ast.AST, node: ast.AST, value: Value) -> Flows[Value]:
        """Follow a value that is any other part of an expression or a statement."""
