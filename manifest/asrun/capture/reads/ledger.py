"""Collects what the processes of one launcher have seen of the keys, in one file that all of them append to.

A loader's workers come and go with every epoch, and end without notice. With a journal each they would fill
the record with files; here each adds only what no process has said before.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from asrun.instrument.evidence import record_failure
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.stamps import host_id
from asrun_schema.probe_evidence.reads import How, Reads


class _Entry(msgspec.Struct, tag=True, array_like=True):
    """One line of the ledger."""


class Offered(_Entry):
    """Flags or keys of which any read is seen or allowed for, by dotted name, each with its last part."""

    kind: Literal["flags", "keys"]
    names: dict[str, str]


class ParserOptions(_Entry):
    """The options that a parser knows."""

    names: list[str]


class Used(_Entry):
    """A key was read, is named by the source, or escaped."""

    name: str
    how: How
    where: str = ""
    step: int | None = None


class LastReads(_Entry):
    """The steps that a process had done when it last read each key."""

    steps: dict[str, int]


class Unwatched(_Entry):
    """Keys whose reads are no longer seen as they happen."""

    names: list[str]


class TrailOpened(_Entry):
    """A config has yet to be followed through the source. Until then its keys have escaped."""

    id: str
    names: list[str]


class TrailClosed(_Entry):
    """A config has been followed."""

    id: str


class Mismatched(_Entry):
    """Keys of a section that no code names, and the names that the program looked for instead."""

    unknown: list[str]
    wanted: list[str]
    dropped: bool


class Blind(_Entry):
    """A read may have been missed."""


class Reported(_Entry):
    """A process has written the evidence."""


Entry = (
    Offered
    | ParserOptions
    | Used
    | LastReads
    | Unwatched
    | TrailOpened
    | TrailClosed
    | Mismatched
    | Blind
    | Reported
)


class _LedgerFile:
    """One process's view of the file."""

    def __init__(self, folder: str) -> None:
        self.folder, self.pid = folder, os.getpid()
        self.path = Path(folder, f"reads-{host_id()}")  # Appends are atomic within one machine only.
        self.known = set(self.lines())
        self.added = self.failed = False

    def lines(self) -> list[bytes]:
        try:
            return self.path.read_bytes().split(b"\n")[:-1]
        except FileNotFoundError:
            return []

    def append(self, entries: Iterable[Entry]) -> None:
        if new := [line for line in map(msgspec.json.encode, entries) if line not in self.known]:
            self.known.update(new)
            self.added = True
            with open(self.path, "ab", buffering=0) as file:
                file.write(b"\n".join(new) + b"\n")


class Ledger(Watcher):
    """Reads and appends to the ledger in `folder`."""

    def __init__(self) -> None:
        self.folder = ""
        self._opened: _LedgerFile | None = None

    @property
    def _file(self) -> _LedgerFile:
        """Return this process's view, which a forked child does not inherit."""
        file = self._opened
        if file is None or (file.folder, file.pid) != (self.folder, os.getpid()):
            file = self._opened = _LedgerFile(self.folder)
        return file

    @property
    def launcher(self) -> str:
        return f"{os.path.basename(self.folder)}-{host_id()}"

    @property
    def has_added(self) -> bool:
        """Whether this process has added anything new."""
        return self._file.added

    def add(self, entry: Entry) -> None:
        self._file.append([entry])

    def use(self, names: Iterable[str], how: How, where: str = "") -> None:
        """Add a use of each name, at an unknown step."""
        self._file.append(Used(name, how, where) for name in sorted(names))

    def entries(self) -> list[Entry]:
        """List the entries of all processes. Raise if some are gone, as when the script wiped the spool."""
        file = self._file
        lines = file.lines()
        if file.failed or not file.known <= set(lines):
            raise OSError("a part of the reads was lost")
        return list(map(msgspec.json.Decoder(Entry).decode, lines))

    def go_blind(self, error: Exception) -> None:
        """Record that the watching failed, so that no key is called unread."""
        record_failure([Reads], error)
        with suppress(Exception):
            self._file.failed = True
            self.add(Blind())

    @contextmanager
    def or_blind(self) -> Iterator[None]:
        """Go blind if the block raises, and keep the exception from the program."""
        try:
            yield
        except Exception as error:
            self.go_blind(error)


def begin(folder: str) -> None:
    """Keep the ledger in this folder from now on."""
    SESSION.watcher(Ledger).folder = folder
