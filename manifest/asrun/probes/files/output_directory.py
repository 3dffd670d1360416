"""Learns the output directory from where the weights go, by whatever route."""

import os
import sys
from pathlib import Path
from typing import Any

from asrun.capture.command_line import words
from asrun.instrument.evidence import log
from asrun.instrument.file_events import PATH_TYPES
from asrun.instrument.file_log import Access, FileLog
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.atomic import write_whole
from asrun.recorder.scratch import holds_much_else, is_scratch
from asrun.recorder.spool import SAVED_HERE, SpoolFolder
from asrun_verify.artifacts.saved_models import may_hold_weights
from asrun_verify.settings.naming.config_flags import NAMES_THE_OUTPUT

_MODEL_FILES = (".pt", ".pth", ".pt2", ".ckpt", ".bin", ".safetensors", ".pkl", ".pickle", ".joblib", ".npz")
_EXPORTS = (".onnx", ".gguf", ".msgpack", ".h5", ".distcp")


class OutputDirectory(Watcher):
    """Works out the output directory of the plain loops in this process, and keeps the spool told of it.

    Loops that save into several folders have their common parent as their output. If that holds much else,
    the output is the folder that a flag such as `--save_dir` names, or else the last one.
    """

    def __init__(self) -> None:
        self._directory: Path | None = None
        self._spool_files: set[Path] = set()
        """The spool's file of each loop that has this directory."""
        self._saves: dict[Path, Path] = {}
        """The folder of each file or folder that weights were saved as."""
        self._is_in_a_buffer = self._has_begun = False

    def begin(self) -> None:
        """Follow the file log from now on, unless the user has named the directory."""
        if not self._has_begun:
            self._has_begun = True
            if (spool_folder := SpoolFolder.inherited()) and not spool_folder.launcher.directory:
                SESSION.watcher(FileLog).follow(self._on_write, "write", "rename", "copy")

    def saved(self, path: Path | None, folder: Path | None) -> None:
        """Note a save of weights.

        With no path they went into a buffer, and the next file that may hold them is taken for it.
        """
        self.begin()
        self._is_in_a_buffer = path is None
        if path and folder:
            if not self._saves:
                self._forget()
            self._saves[path.resolve()] = folder.resolve()
            self._learn(folder.resolve())

    def written(self, path: Path) -> None:
        """Note the write of a resolved path, which may hold the model although no save of it was seen."""
        if self._awaits_a_file() and not is_scratch(path):
            if self._is_in_a_buffer and may_hold_weights(path.name):
                self.saved(path, path.parent)
            elif not self._saves and path.name.endswith(_MODEL_FILES + _EXPORTS):
                self._learn(path.parent)

    def _awaits_a_file(self) -> bool:
        current = SESSION.latest
        is_a_plain_loop = bool(current and current.steps and not current.runs_loop)
        return is_a_plain_loop and (self._is_in_a_buffer or not self._saves)

    def _on_write(self, access: Access) -> None:
        # `saving.py` tells of a native write, once it has seen what the file holds.
        if access.is_native or not SESSION.latest or SESSION.latest.log.stamp.pid != os.getpid():
            return
        if (source := access.source) is None:
            if self._awaits_a_file():
                self.written(access.real)
        elif access.kind == "rename" or is_scratch(source) or source.parent == Path.cwd():
            self._moved(source, access.real)

    def _moved(self, source: Path, target: Path) -> None:
        """Follow weights that were saved under a temporary name, when the file or its folder is moved."""
        saves, before = self._saves, set(self._saves.values())
        for path in [path for path in saves if path.is_relative_to(source)]:
            folder, now = saves.pop(path), target / path.relative_to(source)
            saves[now] = now if folder == path else now.parent
        if set(saves.values()) != before:
            folders, of_the_loops = list(dict.fromkeys(saves.values())), self._spool_files
            self._forget()
            if first := next((folder for folder in folders if folder != Path.cwd()), None):
                self._directory, self._spool_files = first, of_the_loops
            for folder in folders:
                self._learn(folder)

    def _learn(self, folder: Path) -> None:
        """Make the output directory take in a resolved folder that has got weights."""
        if (own := _spool_file()) is None:
            return
        if folder == Path.cwd():
            own.with_name(SAVED_HERE).touch()
            return
        if earlier := self._directory:
            common = Path(os.path.commonpath([folder, earlier]))
            if not holds_much_else(common):
                folder = common
            elif _is_named(earlier) and not _is_named(folder):
                folder = earlier
            else:
                self._spool_files = set()
        self._directory = folder
        self._spool_files.add(own)
        for path in list(self._spool_files):
            write_whole(path, os.fsencode(folder))

    def _forget(self) -> None:
        for path in self._spool_files:
            path.unlink(missing_ok=True)
        self._directory, self._spool_files = None, set()


def learn_directory(folder: Path) -> None:
    """Note the output directory that a framework gives for the current training."""
    if own := _spool_file():
        write_whole(own, os.fsencode(folder.resolve()))


def _spool_file() -> Path | None:
    """Name the file of the spool that holds the current training's output directory."""
    current = log()
    return current.spool_folder / f"{current.stamp.id}.directory" if current.spool_folder else None


def _is_named(folder: Path) -> bool:
    """Tell whether a flag such as `--save_dir` names this folder, or one around it."""
    flags = (each for each in words.read(sys.argv[1:]) if NAMES_THE_OUTPUT.search(each.name or ""))
    named = {Path(os.path.realpath(each.value)) for each in flags if isinstance(each.value, str)}
    return any(folder.is_relative_to(each) and not Path.cwd().is_relative_to(each) for each in named)


def path_of(file: Any) -> Path | None:
    """Return where a path or an open file lies, or None for a buffer."""
    name = file if isinstance(file, PATH_TYPES) else getattr(file, "name", None)
    if isinstance(name, int) or name == "":
        name = os.path.realpath(f"/dev/fd/{file.fileno()}")
        return Path(name) if os.path.isfile(name) else None
    return Path(os.fsdecode(name)) if isinstance(name, PATH_TYPES) else None
