"""Digests the checkout's source files as they are imported, so that later edits change nothing."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from asrun.recorder import git, journal
from asrun.recorder.spool import Launcher
from asrun.recorder.user_code import Owner, owner_of
from asrun_schema.probe_evidence.inputs import IMPORTED_CODE

_NEVER_COMMITTED = (Owner.ASRUN, Owner.SITE_PACKAGES, Owner.GENERATED)
"""A library's checkout, or one that pip put in the repository, can be a part of the commit."""
_MOST_MISSES = 8
"""Python repeats each search that fails here, and accelerate looks for a missing package in every step. So a
module that was missing this often in the same folders is left to Python, and to `sweep`."""


class ImportedFiles:
    """Holds the files of one checkout that this process has imported."""

    def __init__(self, launcher: Launcher) -> None:
        self.root = os.path.join(launcher.repository or "", "")
        self.commit = launcher.identity.code.commit
        self.blobs: dict[str, list[str]] = {}
        self.left_to_python: set[str] = set()
        """The modules that are no longer looked for. If one turns up, it was written since the launch."""
        self._looked_at: set[str] = set()
        self._began = launcher.identity.started

    def see(self, name: str, file: object, late: bool = False) -> None:
        """Digest a module's file if it lies in the checkout.

        A file that is found `late`, and was written since the launch began, may not be what ran.
        """
        if (
            not self.commit
            or not isinstance(file, str)
            or not file.endswith(".py")
            or file in self._looked_at
        ):
            return
        self._looked_at.add(file)
        if owner_of(file) in _NEVER_COMMITTED or name == "sitecustomize":
            return
        with suppress(OSError):
            path = os.path.realpath(file)
            if (
                path.startswith(self.root)
                and owner_of(path) is not Owner.PYTHON
                and not (late and name not in self.left_to_python and os.path.getmtime(path) > self._began)
            ):
                with open(path, "rb") as source:
                    blobs = git.blob_ids(source.read(), self.commit)
                self._add(path[len(self.root) :].replace(os.sep, "/"), blobs)

    def _add(self, path: str, blobs: list[str]) -> None:
        self.blobs[path] = blobs
        if log := journal.opened():
            log.probe(IMPORTED_CODE, {path: blobs}, "imports")

    def sweep(self, late: bool = True) -> None:
        """Find what came in without the import system's finders, as the main script does."""
        for name, module in list(sys.modules.items()) if self.commit else ():
            try:  # `suppress` would be most of the time of this loop over thousands of modules.
                self.see(name, object.__getattribute__(module, "__dict__").get("__file__"), late)
            except Exception:
                continue

    def report(self, log: journal.Journal) -> None:
        """Write the imports so far to a journal that was opened after them."""
        if self.blobs:
            log.probe(IMPORTED_CODE, dict(self.blobs), "imports")


class _Watcher:
    """Sees what Python's other finders find, and finds no module itself."""

    def __init__(self) -> None:
        self.sources: ImportedFiles | None = None
        self.after_import: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._misses: dict[str, tuple[list[str], int]] = {}
        """For each module that was not found, where it was last looked for, and how often there."""

    def invalidate_caches(self) -> None:
        """Look for every module again. Python calls this for a program that has written or installed one."""
        self._misses.clear()

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        folders = list(sys.path if path is None else path)
        searched, misses = self._misses.get(name, (None, 0))
        if searched != folders:
            misses = 0
        elif misses >= _MOST_MISSES and name not in self.after_import:
            return None
        finders = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            if not hasattr(finder, "find_spec"):
                return None
            if spec := finder.find_spec(name, path, target):
                if self.sources:
                    self.sources.see(name, spec.origin)
                if name in self.after_import:
                    _call_after(spec, self.after_import[name])
                return spec
        self._misses[name] = folders, misses + 1
        if self.sources and misses + 1 >= _MOST_MISSES:
            self.sources.left_to_python.add(name)
        return None


def _call_after(spec: ModuleSpec, hooks: list[Callable[[ModuleType], None]]) -> None:
    """Have the hooks called once the module has been executed.

    A source file's loader is made for that one module, so it can be changed in place and put back.
    """
    loader: Any = spec.loader
    if isinstance(loader, type) or not hasattr(loader, "exec_module"):
        return
    execute = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        with suppress(AttributeError):
            del loader.exec_module
        execute(module)
        if module.__name__ == spec.name:
            for hook in hooks:
                hook(module)

    with suppress(AttributeError):
        loader.exec_module = exec_module


_WATCHER = _Watcher()


def watch(launcher: Launcher) -> ImportedFiles:
    found = _WATCHER.sources = ImportedFiles(launcher)
    _WATCHER.install()
    found.sweep(late=False)
    return found


def find_modules() -> None:
    """Make `after_import` work in a process whose code is not recorded."""
    _WATCHER.install()


def sources() -> ImportedFiles | None:
    return _WATCHER.sources


def sweep() -> None:
    if _WATCHER.sources:
        _WATCHER.sources.sweep()


def after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call the hook each time that the module has been imported, and now if it already is."""
    _WATCHER.after_import.setdefault(name, []).append(hook)
    if module := sys.modules.get(name):
        hook(module)
