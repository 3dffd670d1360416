"""Asks the kernel which of the files that a command names are read, by any program and in any way.

This tells an input from a folder that only shares its name with an argument, even if the program is not
Python. It uses inotify, which the command cannot notice. Where that is missing, nothing is learnt.
"""

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from asrun.chain.touched import Touched, files_under, is_a_model_folder, record_around
from asrun.recorder import file_records
from asrun.recorder.file_records import WatchedFile
from asrun.recorder.spool import SpoolFolder
from asrun_verify.record.file_roles import is_weights

_WATCHES = 1000
"""A user has only so many, and the command may need some. A file with no watch may have been read."""
_READ, _WRITTEN, _ONLY_ONCE = 0x01 | 0x10, 0x02, 0x80000000
"""A file that is mapped into memory shows only as one that was closed without being written."""
_EVENT = struct.Struct("iIII")
_OVERFLOW = -1


@contextmanager
def watching(spool_folder: SpoolFolder) -> Iterator[None]:
    """Watch the files while the command runs, and log what became of each. It never raises."""
    descriptor, watches = -1, dict[Path, int]()
    with suppress(Exception):
        if sys.platform == "linux" and (files := _files_to_watch(Touched(spool_folder))):
            descriptor, watches = _begin(files)
    try:
        yield
    finally:
        if descriptor >= 0:
            with suppress(OSError):
                _end(descriptor, watches, spool_folder)


def _files_to_watch(touched: Touched) -> list[Path]:
    """List the named files that are models or have a record, with the weights first."""
    places = (
        path
        for path in touched.suggested
        if is_weights(path.name) or is_a_model_folder(path) or record_around(path.resolve(), touched.here)
    )
    files = dict.fromkeys(file for place in places for file in islice(files_under(place), _WATCHES))
    return sorted(files, key=lambda file: not is_weights(file.name))[:_WATCHES]


def _begin(files: list[Path]) -> tuple[int, dict[Path, int]]:
    import ctypes

    library = ctypes.CDLL(None)
    descriptor = library.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    events = ctypes.c_uint32(_READ | _WRITTEN | _ONLY_ONCE)
    watches = {file: library.inotify_add_watch(descriptor, os.fsencode(file), events) for file in files}
    return descriptor, {file: watch for file, watch in watches.items() if watch >= 0}


def _end(descriptor: int, watches: dict[Path, int], spool_folder: SpoolFolder) -> None:
    """Log each file's first event. One that was written first has lost its old content, and was not read."""
    data = b""
    with open(descriptor, "rb", buffering=0) as events:
        while block := events.read(1 << 16):
            data += block
    seen = [(watch, mask) for watch, mask, _, _ in _EVENT.iter_unpack(data)]
    if all(watch != _OVERFLOW for watch, _ in seen):
        read, log = (
            {watch for watch, mask in seen if mask & _READ},
            file_records.own_file(str(spool_folder.path)),
        )
        for file, watch in watches.items():
            with suppress(ValueError):  # The path is no valid text.
                file_records.append(log, WatchedFile(str(file), watch in read))
