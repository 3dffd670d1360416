"""Sees the run read and write the files that its config names."""

import os
import re
from functools import lru_cache
from types import FrameType, ModuleType
from typing import Any

from asrun.instrument import file_events
from asrun.instrument.evidence import emit, guarded
from asrun.instrument.patch import Watch, package_of, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION
from asrun_schema.probe_evidence.inputs import FileOpened, FileWritten
from asrun_verify.settings.naming.paths import is_data, is_folder, is_output

_CODE = re.compile(r"\.py(c(\.\d+)?)?$")
_named: dict[str, str] = {}
"""The last component of each path as it was typed, by its real path."""
_names: set[str] = set()
_unread_folders: set[str] = set()
_unwritten_folders: set[str] = set()
_reported: set[tuple[str, bool]] = set()


def watch(paths: list[str], key: str = "") -> None:
    for value in paths:
        is_file = os.path.isfile(value)
        is_read = os.path.isdir(value) and (is_data(key) or (is_folder(key) and not is_output(key)))
        is_filled = (is_folder(key) or is_output(key)) and not is_data(key) and not is_file
        if is_read or is_filled or is_file:
            if not _named:
                file_events.listen(_follow, "read", "write", "rename")
            name, real = os.path.basename(os.path.normpath(value)), os.path.realpath(value)
            _unread_folders.update([real] * (is_read and real not in _named))
            _unwritten_folders.update([real] * (is_filled and real not in _named))
            _named[real] = name
            _names.add(name)


def _follow(event: file_events.Event, args: tuple[Any, ...], frame: FrameType | None) -> None:
    if event == "rename":
        writing(args[1])
    elif frame and package_of(frame) != "asrun":
        (writing if event == "write" else _reading)(args[0])


def _reading(path: Any) -> None:
    path = os.fsdecode(path)
    if os.path.basename(path) in _names and os.path.isfile(path):
        _report(os.path.realpath(path), written=False)
    for folder in _holding(path, _unread_folders):
        if os.path.isfile(path):
            _report(folder, written=False)


_real_folder = lru_cache(maxsize=4096)(os.path.realpath)


def _holding(path: str, folders: set[str]) -> list[str]:
    """The file itself may be a link to elsewhere. An import neither reads nor writes data."""
    if not folders or _CODE.search(path):
        return []
    place = _real_folder(os.path.dirname(os.path.abspath(path))) + os.sep
    return [folder for folder in folders if place.startswith(folder + os.sep)]


def writing(path: Any) -> None:
    """Also for a library that writes natively. Anything but a path is passed over."""
    if isinstance(path, (str, bytes, os.PathLike)):
        if os.path.basename(path := os.fsdecode(path)) in _names:
            _report(os.path.realpath(path), written=True)
        for folder in _holding(path, _unwritten_folders):
            _report(folder, written=True)


def _report(real: str, written: bool) -> None:
    if real in _named and (real, written) not in _reported:
        _reported.add((real, written))
        (_unwritten_folders if written else _unread_folders).discard(real)
        late = bool(SESSION.latest and SESSION.latest.steps)
        emit(FileWritten(_named[real]) if written else FileOpened(_named[real], True, late), "files opened")


def _install_h5py(module: ModuleType) -> None:
    wrap(module.File, "__init__", _opening_hdf5, FileOpened)


def _opening_hdf5(_file: Any, name: Any, mode: str = "r", *_: Any, **__: Any) -> Watch:
    """HDF5 opens its files natively, so the audit hook does not see that."""
    yield
    if isinstance(name, (str, bytes, os.PathLike)):
        (_reading if mode in ("r", "r+") else writing)(name)


def loaded(paths: list[str]) -> None:
    """For data files that a library reads natively, or finds in its cache."""
    with guarded(FileOpened):
        for path in paths[:100]:
            emit(FileOpened(os.path.basename(path), os.path.realpath(path) in _named), "datasets")
            _reading(path)


HOOKS = [Hook("h5py._hl.files", _install_h5py, [FileOpened])]
