"""Sees the run read and write the files that its config names.

This module names nothing of torch, so that Dynamo passes over its hook instead of tracing it.
"""

import os
import sys
from contextlib import suppress
from typing import Any

from asrun.instrument.evidence import emit, guarded
from asrun.instrument.patch import package_of
from asrun.instrument.session import SESSION
from asrun_schema.probe_evidence.inputs import FileOpened, FileWritten
from asrun_verify.settings.paths import is_data, is_output

_named: dict[str, str] = {}
"""The last component of each path as it was typed, by its real path."""
_names: set[str] = set()
_unread_folders: set[str] = set()
_reported: set[tuple[str, bool]] = set()


def watch(paths: list[str], key: str = "") -> None:
    """An audit hook costs every audited event a call, so there is none until a path is named."""
    for value in paths:
        name, is_folder = os.path.basename(os.path.normpath(value)), os.path.isdir(value)
        if is_data(key) if is_folder else os.path.isfile(value) or (is_output(key) and "." in name):
            if not _named:
                sys.addaudithook(_audit)
            real = os.path.realpath(value)
            _unread_folders.update([real] * (is_folder and real not in _named))
            _named[real] = name
            _names.add(name)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in ("open", "os.rename"):
        with suppress(Exception):
            if event == "os.rename":
                writing(args[1])
            elif package_of(sys._getframe(1)) != "asrun":
                (writing if args[2] & (os.O_WRONLY | os.O_RDWR) else _reading)(args[0])


def _reading(path: Any) -> None:
    path = os.fsdecode(path)
    if os.path.basename(path) in _names and os.path.isfile(path):
        _report(os.path.realpath(path), written=False)
    for folder in _folders_of(path) if _unread_folders else ():
        _report(folder, written=False)


def _folders_of(path: str) -> list[str]:
    """The file itself may be a link to elsewhere. An import is no reading of data."""
    place = os.path.realpath(os.path.dirname(path)) + os.sep
    is_data_file = not path.endswith((".py", ".pyc")) and os.path.isfile(path)
    return [folder for folder in _unread_folders if is_data_file and place.startswith(folder + os.sep)]


def writing(path: Any) -> None:
    """Also for a library that writes natively. Anything but a path is passed over."""
    if isinstance(path, (str, bytes, os.PathLike)) and os.path.basename(os.fsdecode(path)) in _names:
        _report(os.path.realpath(os.fsdecode(path)), written=True)


def _report(real: str, written: bool) -> None:
    if real in _named and (real, written) not in _reported:
        _reported.add((real, written))
        _unread_folders.discard(real)
        late = bool(SESSION.latest and SESSION.latest.steps)
        emit(FileWritten(_named[real]) if written else FileOpened(_named[real], True, late), "files opened")


def loaded(paths: list[str]) -> None:
    """For data files that a library reads natively, or finds in its cache."""
    with guarded("read"):
        for path in paths[:100]:
            emit(FileOpened(os.path.basename(path), os.path.realpath(path) in _named), "datasets")
            _reading(path)
