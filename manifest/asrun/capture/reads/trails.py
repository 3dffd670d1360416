"""Keeps what is to be looked up in the source when the process ends."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from asrun.analysis.frames import Instruction
from asrun.analysis.unread_keys.key_tree import Trail
from asrun.capture.reads.ledger import Ledger, Offered, TrailClosed, TrailOpened
from asrun.recorder.stamps import opaque

_MOST_TRAILS = 2000
Dropper = Literal["parser", "schema"]


class MissingNames(NamedTuple):
    """The keys of a section, and the names that the program looked for in it in vain."""

    keys: frozenset[str]
    wanted: frozenset[str]
    dropped_by: Dropper | None
    """What threw those keys away, if anything did."""


class Trails:
    """The configs that this process has yet to follow, and the lookups that may show a typo."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.pending: dict[Trail, None] = {}
        self.missing: set[MissingNames] = set()
        self.offered: set[str] = set()
        """The last part of every key that is watched."""

    def add(self, trail: Trail) -> None:
        """Open a trail. Its keys count as escaped until it has been followed."""
        if trail in self.pending or not trail.keys.names:
            return
        if trail.start is None or len(self.pending) >= _MOST_TRAILS:
            self._ledger.use(trail.keys.names, "escaped")
        else:
            self.pending[trail] = None
            self._ledger.add(TrailOpened(_id_of(trail), sorted(trail.keys.names)))

    def close(self) -> None:
        """Say that every pending trail has been followed."""
        for trail in self.pending:
            self._ledger.add(TrailClosed(_id_of(trail)))

    def offer(self, kind: Literal["flags", "keys"], paths: Iterable[tuple[str, str]]) -> None:
        """Say that from now on any read of these keys is seen or allowed for."""
        names = dict(sorted(paths))
        self.offered.update(names.values())
        self._ledger.add(Offered(kind, names))

    def lacked(
        self, keys: Iterable[object], wanted: Iterable[str], dropped_by: Dropper | None = None
    ) -> None:
        """Note that a section with these keys did not have the wanted ones."""
        if len(self.missing) < _MOST_TRAILS:
            names = frozenset(key for key in keys if type(key) is str)
            self.missing.add(MissingNames(names, frozenset(wanted), dropped_by))


def _id_of(trail: Trail) -> str:
    """Return an id that is the same in every process, so that a worker need not follow its parent's trail."""
    code, offset = trail.start[:2] if isinstance(trail.start, Instruction) else (trail.start, None)
    where = code and (code.co_filename, code.co_firstlineno, code.co_name, offset)
    return opaque(where, trail.kind, sorted(trail.keys.paths()), sorted(trail.keys.names))
