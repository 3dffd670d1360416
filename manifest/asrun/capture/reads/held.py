"""The keys that a value holds, without their values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from asrun_schema.nesting import DEEPEST


@dataclass(frozen=True)
class Held:
    """A section of a config, or with no `parts`, something made from its values, such as their dump."""

    names: frozenset[str]
    """Every key in it, at any depth."""
    parts: "frozenset[tuple[str | int, Held | None]] | None" = None
    """Its own keys or positions, each with the section under it, if there is one."""

    @classmethod
    def of(cls, parts: "Mapping[Any, Held | None]") -> "Held":
        below = (part.names for part in parts.values() if part)
        names = frozenset(key for key in parts if isinstance(key, str)).union(*below)
        return cls(names, frozenset(parts.items()))

    @property
    def children(self) -> "dict[str | int, Held | None]":
        return dict(self.parts or ())

    def mixed(self) -> "Held":
        return Held(self.names)

    def paths(self, prefix: str = "") -> Iterator[tuple[str, str]]:
        """Each key's dotted name, and its last part."""
        for key, part in self.parts or ():
            name = f"{prefix}{key}"
            if isinstance(key, str):
                yield name, key
            if part:
                yield from part.paths(f"{name}." if isinstance(key, str) else prefix)


def of_dict(value: Any, depth: int = 0) -> Held | None:
    if not isinstance(value, dict) or depth > DEEPEST:
        return None
    return Held.of({key: of_dict(item, depth + 1) for key, item in dict.items(value) if type(key) is str})
