"""What the processes of one launcher have seen of the keys, in one file that all of them append to.

A loader's workers come and go with every epoch, and end without notice. With a journal each they would fill
the record with files; here each adds only what no process has said before.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from asrun.instrument.evidence import record_failure
from asrun.recorder.stamps import host_id
from asrun_schema.probe_evidence.reads import How, Reads

_encode = msgspec.json.Encoder().encode


class _Ledger:
    def __init__(self, folder: str) -> None:
        # Appends are atomic within one machine only.
        self.path = Path(folder, f"reads-{host_id()}")
        self.said = set(self.lines())
        self.added = self.failed = False

    def lines(self) -> list[bytes]:
        try:
            return self.path.read_bytes().split(b"\n")[:-1]
        except FileNotFoundError:
            return []

    def add(self, rows: Iterable[tuple[Any, ...]]) -> None:
        if new := [line for line in map(_encode, rows) if line not in self.said]:
            self.said.update(new)
            self.added = True
            with open(self.path, "ab", buffering=0) as file:
                file.write(b"\n".join(new) + b"\n")


@cache
def _of(folder: str, pid: int) -> _Ledger:
    return _Ledger(folder)


def _own() -> _Ledger:
    return _of(_folder, os.getpid())


_folder = ""


def begin(folder: str) -> None:
    global _folder
    _folder = folder


def launcher() -> str:
    return f"{os.path.basename(_folder)}-{host_id()}"


def add(*row: Any) -> None:
    _own().add([row])


def use(names: Iterable[str], how: How, where: str = "") -> None:
    _own().add(("use", name, how, where, None) for name in sorted(names))


def has_added() -> bool:
    return _own().added


def rows() -> list[list[Any]]:
    """Raises if what this process wrote is no longer there, as when the script wiped the spool."""
    own = _own()
    lines = own.lines()
    if own.failed or not own.said <= set(lines):
        raise OSError("a part of the reads was lost")
    return [msgspec.json.decode(line) for line in lines]


def go_blind() -> None:
    """A read may have been missed, so that no key can be called unread."""
    with suppress(Exception):
        _own().failed = True
        add("blind")


@contextmanager
def or_blind() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record_failure([Reads], error)
        go_blind()
