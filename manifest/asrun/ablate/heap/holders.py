"""Finds what holds a changed value, and the names by which code could reach it."""

import dataclasses
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType

import torch

from asrun.ablate.heap.state import Node, Place, State, is_users_class
from asrun.analysis.later_uses.uses import Handle, Role
from asrun.capture.reads.watcher import config_reads

_SAVED_ARGUMENTS = {"_hparams": "hparams", "_hparams_initial": "hparams_initial"}
"""Lightning keeps a module's arguments for the module's own code, and for the checkpoint."""


@dataclass
class Holders:
    """All that holds the value at one place of the state."""

    handles: set[Handle] = field(default_factory=set)
    by_a_library: str | None = None
    """A sentence that names the library's object which keeps it, if one does."""
    is_watched: bool = False
    """Whether it lies in a config whose reads the recorder sees."""
    ships_as: set[str] = field(default_factory=set)
    """For a tensor that a save could write: the names of what it is a part of."""


def holders_of(state: State, place: Place) -> Holders:
    watched = config_reads().classes.get(type(place.node.value))
    holders = Holders(is_watched=watched is not None and not watched.is_lost)
    _climb(place, "value", holders, set())
    in_a_module = place.node.parents and place.node.parents[0].label in ("_parameters", "_buffers")
    if place.path in state.tensors and (in_a_module or place.node.kind == "container"):
        _name_the_whole(place.node, holders.ships_as, set())
    return holders


def _climb(place: Place, role: Role, holders: Holders, seen: set[tuple[str, Role]]) -> None:
    """Add the name of a place, and then those of the objects around it, up to a variable or a library."""
    node, label = place
    if (place.path, role) in seen:
        return
    seen.add((place.path, role))
    if node.kind == "variables":
        holders.handles.add(Handle("variable", label, role))
        return
    is_named = not label.startswith("[")
    if is_named:
        name = _SAVED_ARGUMENTS.get(label, label)
        holders.handles.add(Handle("item" if type(node.value) is dict else "member", name, role))
    if role == "owner" and node.kind != "container":
        return  # No library knows the names inside an object of the user's.
    if node.kind == "library" or (node.kind == "instance" and _is_inherited(type(node.value), label)):
        name = f" as `{label}`" if label.isidentifier() else ""
        holders.by_a_library = holders.by_a_library or f"{node.title} keeps it{name}, and may use it later"
        return
    if node.kind == "instance":
        role = "section" if _is_a_config(type(node.value)) else "owner"
        holders.handles.add(Handle("variable", "self", role))
    elif is_named and role != "owner":
        role = "section"
    elif role == "section":
        role = "value"
    for parent in node.parents:
        _climb(parent, role, holders, seen)


def _is_a_config(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "__pydantic_validator__")


def _is_inherited(kind: type, label: str) -> bool:
    """Tell whether a library's base class may use this attribute of the user's object."""
    return label not in _SAVED_ARGUMENTS and any(label in _spelt_by(base) for base in kind.__mro__)


@cache
def _spelt_by(kind: type) -> frozenset[str]:
    """Return the attributes that a library's class may know."""
    if is_users_class(kind) or kind.__module__.startswith("pydantic."):
        return frozenset()
    members = [getattr(each, "fget", each) for each in vars(kind).values()]
    used = (name for each in members if isinstance(each, FunctionType) for name in each.__code__.co_names)
    return frozenset([*vars(kind), *vars(kind).get("__annotations__", ()), *used])


def _name_the_whole(node: Node, names: set[str], seen: set[Node]) -> None:
    """Add the variables that hold a tensor, up through containers and modules to the first other object."""
    if node in seen:
        return
    seen.add(node)
    for parent in node.parents:
        if parent.node.kind == "variables":
            names.add(parent.label)
        elif node.kind == "container" or isinstance(node.value, torch.nn.Module):
            _name_the_whole(parent.node, names, seen)
