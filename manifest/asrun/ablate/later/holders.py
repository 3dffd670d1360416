"""Who holds a changed value, and the names by which code could reach it."""

import dataclasses
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType
from typing import Literal

import torch

from asrun.ablate.later.state import Node, Place, State, is_users_class
from asrun.capture.reads import classes

Role = Literal["value", "section", "owner"]
"""The value itself, a config or container that has it under a name, or another object that has."""
Name = tuple[str, Role]
_SAVED_ARGUMENTS = {"_hparams": "hparams", "_hparams_initial": "hparams_initial"}
"""Lightning keeps a module's arguments for the module's own code, and for the checkpoint."""


@dataclass
class Held:
    variables: set[Name] = field(default_factory=set)
    members: set[Name] = field(default_factory=set)
    items: set[Name] = field(default_factory=set)
    """In a plain dict, which no attribute reaches."""
    by_a_library: str | None = None
    is_watched: bool = False
    """Whether it lies in a config whose reads the recorder sees."""
    ships_as: set[str] = field(default_factory=set)
    """For a tensor that a save could write: the names of what it is a part of."""


def holding(state: State, place: Place) -> Held:
    watched = classes.watched.get(type(place.node.value))
    held = Held(is_watched=watched is not None and not watched.is_lost)
    _climb(place, "value", held, set())
    in_a_module = place.node.parents and place.node.parents[0].label in ("_parameters", "_buffers")
    if place.path in state.tensors and (in_a_module or place.node.kind == "container"):
        _name_the_whole(place.node, held.ships_as, set())
    return held


def _climb(place: Place, role: Role, held: Held, seen: set[tuple[str, Role]]) -> None:
    node, label = place
    if (place.path, role) in seen:
        return
    seen.add((place.path, role))
    if node.kind == "variables":
        held.variables.add((label, role))
        return
    is_named = not label.startswith("[")
    if is_named:
        names = held.items if type(node.value) is dict else held.members
        names.add((_SAVED_ARGUMENTS.get(label, label), role))
    if role == "owner" and node.kind != "container":
        return  # No library knows the names inside an object of the user's.
    if node.kind == "library" or (node.kind == "instance" and _is_inherited(type(node.value), label)):
        name = f" as `{label}`" if label.isidentifier() else ""
        held.by_a_library = held.by_a_library or f"{node.title} keeps it{name}, and may use it later"
        return
    if node.kind == "instance":
        role = "section" if _is_a_config(type(node.value)) else "owner"
        held.variables.add(("self", role))
    elif is_named and role != "owner":
        role = "section"
    elif role == "section":
        role = "value"
    for parent in node.parents:
        _climb(parent, role, held, seen)


def _is_a_config(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "__pydantic_validator__")


def _is_inherited(kind: type, label: str) -> bool:
    return label not in _SAVED_ARGUMENTS and any(label in _spelt_by(base) for base in kind.__mro__)


@cache
def _spelt_by(kind: type) -> frozenset[str]:
    """The attributes that a library's class may know."""
    if is_users_class(kind) or kind.__module__.startswith("pydantic."):
        return frozenset()
    members = [getattr(each, "fget", each) for each in vars(kind).values()]
    used = (name for each in members if isinstance(each, FunctionType) for name in each.__code__.co_names)
    return frozenset([*vars(kind), *vars(kind).get("__annotations__", ()), *used])


def _name_the_whole(node: Node, names: set[str], seen: set[Node]) -> None:
    """Up through containers and modules, as far as the first other object."""
    if node in seen:
        return
    seen.add(node)
    for parent in node.parents:
        if parent.node.kind == "variables":
            names.add(parent.label)
        elif node.kind == "container" or isinstance(node.value, torch.nn.Module):
            _name_the_whole(parent.node, names, seen)
