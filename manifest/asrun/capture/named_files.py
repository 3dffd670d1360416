"""Sees the run open the files that its config names.

This module names nothing of torch, so that Dynamo passes over its hook instead of tracing it.
"""

import os
import sys
from contextlib import suppress
from typing import Any

from asrun.instrument.evidence import emit, guarded
from asrun.instrument.patch import package_of
from asrun_schema.probe_evidence.inputs import FileOpened

_awaited: dict[str, set[str]] = {}
"""Real paths, by their last component."""
_named: set[str] = set()


def watch(paths: list[str]) -> None:
    """An audit hook costs every audited event a call, so there is none until a file is named."""
    if paths and not _named:
        sys.addaudithook(_audit)
    for path in paths:
        _named.add(os.path.realpath(path))
        _awaited.setdefault(os.path.basename(path), set()).add(os.path.realpath(path))


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and _awaited:
        with suppress(Exception):
            path = os.fsdecode(args[0])
            reads = not args[2] & (os.O_WRONLY | os.O_RDWR)
            if reads and os.path.basename(path) in _awaited and package_of(sys._getframe(1)) != "asrun":
                _opened(os.path.basename(path), os.path.realpath(path))


def _opened(name: str, real: str) -> None:
    if real in _awaited[name]:
        _awaited[name].discard(real)
        emit(FileOpened(name, True), "files opened")


def loaded(paths: list[str]) -> None:
    """For data files that a library reads natively, or finds in its cache."""
    with guarded("read"):
        for path in paths[:100]:
            emit(FileOpened(os.path.basename(path), os.path.realpath(path) in _named), "datasets")
