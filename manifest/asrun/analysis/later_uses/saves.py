"""Tells whether the remaining code saves a model."""

import ast
import re

from asrun.analysis.later_uses.remaining import RemainingCode
from asrun.analysis.syntax import called

_SHIPPING = re.compile(r"save(_\w+)?|export|load_state_dict|copy_to|apply_shadow")
"""These write a model's weights to a file, or into another model that may be saved."""


def is_saved(code: RemainingCode, variables: set[str]) -> bool:
    """Tell whether one of the variables, or one that is assigned from it, goes into a call that saves."""
    names = set(variables)
    assignments = [node for node in code.nodes if isinstance(node, ast.Assign)]
    for node in sorted(assignments, key=lambda node: node.lineno):
        if any(_is_part_of(each, names) for each in _candidates(node.value)):
            names.update(target.id for target in node.targets if isinstance(target, ast.Name))
    calls = (node for node in code.nodes if isinstance(node, ast.Call) and _SHIPPING.fullmatch(called(node)))
    return any(_is_part_of(part, names) for call in calls for part in _shipped_by(call))


def _shipped_by(call: ast.Call) -> list[ast.expr]:
    """List what a call may write: its first argument, and its own object unless that is being loaded."""
    given = call.args[:1] if called(call) == "load_state_dict" else [*call.args[:1], call.func]
    return [part for each in given for part in _candidates(each)]


def _candidates(node: ast.expr) -> list[ast.expr]:
    """List the branches of a conditional expression and the values of a dict, or else the node itself."""
    match node:
        case ast.IfExp(body=first, orelse=second):
            return [*_candidates(first), *_candidates(second)]
        case ast.Dict(values=values):
            return [part for each in values for part in _candidates(each)]
    return [node]


def _is_part_of(node: ast.AST, names: set[str]) -> bool:
    """Tell whether the node is like `ema`, `ema.module` or `ema.half().state_dict()`, but not `ema(x)`."""
    match node:
        case ast.Attribute(value=owner) | ast.Call(func=ast.Attribute(value=owner)):
            return _is_part_of(owner, names)
    return isinstance(node, ast.Name) and node.id in names
