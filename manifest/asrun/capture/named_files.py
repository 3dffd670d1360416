"""Records that the run read or wrote the files and folders that its config names."""

import os
import re
from functools import lru_cache

from asrun.instrument.evidence import emit, guarded
from asrun.instrument.file_log import Access, FileLog
from asrun.instrument.session import SESSION, Watcher
from asrun_schema.probe_evidence.inputs import FileOpened, FileWritten
from asrun_verify.settings.naming.paths import is_data, is_folder, is_output

_CODE = re.compile(r"\.py(c(\.\d+)?)?$")
_MOST_OTHERS = 100
"""Of the loaded files that no key names, this many are recorded. One shows that there are any."""


class _Awaited:
    """The real paths that have not been read yet, or those that have not been written yet."""

    def __init__(self) -> None:
        self.by_name: dict[str, set[str]] = {}
        """By the last component of the path as it was configured."""
        self.folders: set[str] = set()
        """The folders for which any file inside counts."""
        self._seen: set[str] = set()
        self._real_folder = lru_cache(maxsize=4096)(os.path.realpath)

    def add(self, real: str, name: str, takes_inner_files: bool) -> None:
        if real not in self._seen:
            self.by_name.setdefault(name, set()).add(real)
            if takes_inner_files:
                self.folders.add(real)

    def take(self, access: Access) -> list[str]:
        """Return the paths that this access is the first use of, and stop waiting for them."""
        found = self._folders_around(access) if self.folders else []
        if (paths := self.by_name.get(access.name)) and str(access.real) in paths:
            found.insert(0, str(access.real))
        if not found or (access.kind == "read" and not os.path.isfile(access.given)):
            return []
        self._seen.update(found)
        self.folders.difference_update(found)
        for paths in list(self.by_name.values()):
            paths.difference_update(found)
        return found

    def _folders_around(self, access: Access) -> list[str]:
        """List the awaited folders that hold the file, which may itself be a link to elsewhere."""
        if _CODE.search(access.given):  # An import neither reads nor writes data.
            return []
        place = self._real_folder(os.path.dirname(access.path)) + os.sep
        return [folder for folder in list(self.folders) if place.startswith(folder + os.sep)]


class NamedFiles(Watcher):
    """Waits in the file log for the first read and the first write of each configured path."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        """The last component of each path as it was configured, by its real path."""
        self._unread, self._unwritten = _Awaited(), _Awaited()

    def add(self, path: str, is_read: bool, is_filled: bool) -> None:
        """Wait for a path. The flags say that it is a folder whose files are to be read, or written."""
        name, real = os.path.basename(os.path.normpath(path)), os.path.realpath(path)
        is_new = real not in self.names
        self.names[real] = name
        self._unread.add(real, name, is_read and is_new)
        self._unwritten.add(real, name, is_filled and is_new)
        SESSION.watcher(FileLog).follow(self._on_read, "read")
        SESSION.watcher(FileLog).follow(self._on_write, "write", "rename")

    def _on_read(self, access: Access) -> None:
        for real in self._unread.take(access):
            is_late = bool(SESSION.latest and SESSION.latest.steps)
            emit(FileOpened(self.names[real], True, is_late), "files opened")

    def _on_write(self, access: Access) -> None:
        for real in self._unwritten.take(access):
            emit(FileWritten(self.names[real]), "files opened")


def watch(paths: list[str], key: str = "") -> None:
    """Wait for the use of those of a key's values that name a file, or a folder of inputs or outputs."""
    for value in paths:
        is_file = os.path.isfile(value)
        is_read = os.path.isdir(value) and (is_data(key) or (is_folder(key) and not is_output(key)))
        is_filled = (is_folder(key) or is_output(key)) and not is_data(key) and not is_file
        if is_read or is_filled or is_file:
            SESSION.watcher(NamedFiles).add(value, is_read, is_filled)


def loaded(paths: list[str]) -> None:
    """Record the data files that `datasets` loads, and whether the config names each."""
    with guarded(FileOpened):
        named = SESSION.watcher(NamedFiles).names
        others = 0
        for path in paths:
            is_named = os.path.realpath(path) in named
            others += not is_named
            if is_named or others <= _MOST_OTHERS:
                emit(FileOpened(os.path.basename(path), is_named), "datasets")
