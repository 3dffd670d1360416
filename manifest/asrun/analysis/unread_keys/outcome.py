"""Holds what following a config has found."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Lost(Exception):
    """The value goes where it cannot be followed."""


class PossibleRead(NamedTuple):
    """Keys that the source names at a place, or that escape there."""

    names: frozenset[str]
    how: Literal["named", "escaped"]
    where: str


class FailedLookup(NamedTuple):
    """The keys of a section, and the names that the source looks for in it in vain."""

    keys: frozenset[str | int]
    wanted: frozenset[str]


@dataclass
class TrailOutcome:
    """What the source does with the keys of one trail."""

    reads: list[PossibleRead] = field(default_factory=list)
    failed_lookups: list[FailedLookup] = field(default_factory=list)

    def named(self, name: str, where: str) -> None:
        self.reads.append(PossibleRead(frozenset([name]), "named", where))

    def escaped(self, names: frozenset[str], where: str) -> None:
        self.reads.append(PossibleRead(names, "escaped", where))

    def lacked(self, keys: Iterable[str | int], wanted: Iterable[str]) -> None:
        self.failed_lookups.append(FailedLookup(frozenset(keys), frozenset(wanted)))
