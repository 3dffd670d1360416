"""Describes what is followed: the keys that a value holds, and the place where the source gets the value."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any, Literal, NamedTuple

from asrun.analysis.frames import Instruction
from asrun_schema.nesting import DEEPEST


@dataclass(frozen=True)
class KeyTree:
    """The keys that a value holds, without their values."""

    names: frozenset[str]
    """Every key in it, at any depth."""
    parts: "frozenset[tuple[str | int, KeyTree | None]] | None" = None
    """A section's own keys or positions, each with the section under it, if there is one. None for something
    that is only made from a section's values, such as their dump."""

    @classmethod
    def of(cls, parts: "Mapping[Any, KeyTree | None]") -> "KeyTree":
        below = (part.names for part in parts.values() if part)
        names = frozenset(key for key in parts if isinstance(key, str)).union(*below)
        return cls(names, frozenset(parts.items()))

    @property
    def is_section(self) -> bool:
        return self.parts is not None

    @property
    def children(self) -> "dict[str | int, KeyTree | None]":
        return dict(self.parts or ())

    def mixed(self) -> "KeyTree":
        """Describe something that may hold any of these values, in no known arrangement."""
        return KeyTree(self.names)

    def paths(self, prefix: str = "") -> Iterator[tuple[str, str]]:
        """Yield each key's dotted name, with its last part."""
        for key, part in self.parts or ():
            name = f"{prefix}{key}"
            if isinstance(key, str):
                yield name, key
            if part:
                yield from part.paths(f"{name}." if isinstance(key, str) else prefix)


def keys_of_dict(value: Any, depth: int = 0) -> KeyTree | None:
    """Return the keys of a dict and of the dicts in it, or None for any other value."""
    if not isinstance(value, dict) or depth > DEEPEST:
        return None
    return KeyTree.of(
        {key: keys_of_dict(item, depth + 1) for key, item in dict.items(value) if type(key) is str}
    )


class Trail(NamedTuple):
    """A place from which a config is to be followed through the source."""

    start: Instruction | CodeType | None
    """The expression that gives it, or a function whose first parameter it is. None if no code of the user's
    has it."""
    keys: KeyTree
    kind: Literal["made", "view", "constructed", "leftover"] = "made"
    """`made`: nothing sees its reads. `view`: taken of a watched object, as by `vars`. `constructed`: a
    watched object, before it was watched. `leftover`: the arguments that a parser did not know."""
