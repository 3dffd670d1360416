"""The places from which a config is to be followed through the source, when the process ends."""

from collections.abc import Iterable
from types import CodeType
from typing import Literal, NamedTuple

from asrun.capture.reads import ledger
from asrun.capture.reads.callers import Site
from asrun.capture.reads.held import Held
from asrun.recorder.stamps import opaque

_MOST_TRAILS = 2000
Dropper = Literal["parser", "schema"]


class Trail(NamedTuple):
    start: Site | CodeType | None
    """An expression, or a function whose first parameter it is. None if no code of the user's has it."""
    held: Held
    kind: Literal["made", "view", "constructed", "leftover"] = "made"
    """`made`: nothing sees its reads. `view`: taken of a watched object, as by `vars`. `constructed`: a
    watched object, before it was watched. `leftover`: the words that a parser did not know."""

    @property
    def id(self) -> str:
        """The same in every process, so that a worker that repeats its parent's trail need not follow it."""
        code, offset = self.start[:2] if isinstance(self.start, Site) else (self.start, None)
        where = code and (code.co_filename, code.co_firstlineno, code.co_name, offset)
        return opaque(where, self.kind, sorted(self.held.paths()), sorted(self.held.names))


pending: dict[Trail, None] = {}
mismatches: set[tuple[frozenset[str], frozenset[str], Dropper | None]] = set()
"""The keys of a section, the names that it lacked, and what dropped those keys, if anything did."""
offered: set[str] = set()
"""The last part of every key that is watched."""


def add(trail: Trail) -> None:
    """Until a trail has been followed, its keys have escaped."""
    if trail in pending or not trail.held.names:
        return
    if trail.start is None or len(pending) >= _MOST_TRAILS:
        ledger.use(trail.held.names, "escaped")
    else:
        pending[trail] = None
        ledger.add("open", trail.id, sorted(trail.held.names))


def offer(kind: Literal["flags", "keys"], paths: Iterable[tuple[str, str]]) -> None:
    """From now on, any read of these keys is seen or allowed for."""
    names = dict(sorted(paths))
    offered.update(names.values())
    ledger.add(kind, names)


def lacked(keys: Iterable[object], wanted: Iterable[str], dropped_by: Dropper | None = None) -> None:
    if len(mismatches) < _MOST_TRAILS:
        mismatches.add((frozenset(key for key in keys if type(key) is str), frozenset(wanted), dropped_by))
