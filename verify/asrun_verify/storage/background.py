"""Hashes files for a seal while the caller does other work."""

import threading
from collections.abc import Iterable
from contextlib import suppress

from asrun_verify.storage.scan import FileScan, Progress, Scanner
from asrun_verify.storage.tree import Tree


class BackgroundScanner(Scanner):
    """Begins to scan some files on another thread. A call of `scan` waits for it, and reads the rest."""

    def __init__(self, tree: Tree, paths: list[str], progress: Progress | None) -> None:
        super().__init__(tree, progress)
        self._versions = {path: tree.version(path) for path in paths}
        self._thread = threading.Thread(target=self._scan_ahead, daemon=True)
        with suppress(RuntimeError):  # No thread can be started.
            self._thread.start()

    def _scan_ahead(self) -> None:
        with suppress(Exception):  # The next scan meets the same obstacle, and reports it.
            super().scan(self._versions, whole=True)

    def scan(
        self, paths: Iterable[str], ends: dict[str, list[int]] | None = None, whole: bool = False
    ) -> dict[str, FileScan]:
        if self._thread.is_alive():
            self._thread.join()
        return super().scan(paths, ends, whole)

    def unchanged(self) -> dict[str, FileScan]:
        """Return the scans of those files, without any that has been written to since they began."""
        scans = self.scan(self._versions, whole=True)
        return {
            path: scan for path, scan in scans.items() if not self.tree.changed(path, self._versions[path])
        }
