"""Finds a config when it is read, if the script puts its path together, as in `"configs/" + name`."""

import os
from collections.abc import Callable

from asrun.instrument.file_log import Access, FileLog
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.user_code import is_users_file

SUFFIXES = (".yaml", ".yml", ".toml", ".json")
"""The suffixes of a config. `.py` is left out: an import opens the source only if it has no bytecode."""
Pointer = tuple[str | None, str]
"""A flag, if there is one, and its argument."""


class ConfigSearch(Watcher):
    """Waits in the file log for the file that each argument points to."""

    def __init__(self) -> None:
        self._expected: dict[Pointer, Callable[[str], None]] = {}

    def expect(self, pointer: Pointer, on_found: Callable[[str], None]) -> None:
        self._expected.setdefault(pointer, on_found)
        SESSION.watcher(FileLog).follow(self._on_read, "read")

    def _on_read(self, access: Access) -> None:
        if self._expected and not access.is_native and access.given.lower().endswith(SUFFIXES):
            path = access.path
            for pointer in list(self._expected):
                if _ends_with(path, pointer[1]) and os.path.isfile(path) and is_users_file(path):
                    self._expected.pop(pointer)(path)


def expect(pointer: Pointer, on_found: Callable[[str], None]) -> None:
    """Give `on_found` the first config to be read whose path ends with the pointer's argument."""
    SESSION.watcher(ConfigSearch).expect(pointer, on_found)


def _ends_with(path: str, argument: str) -> bool:
    """Tell whether a path ends with the argument, or with the argument and a suffix."""
    end = os.sep + os.path.normpath(argument)
    return path.endswith(end) or os.path.splitext(path)[0].endswith(end)
