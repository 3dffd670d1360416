"""Notes every folder into which any process of the command puts weights, once a training has begun."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from asrun.instrument.file_log import Access, FileLog
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder import journal
from asrun.recorder.file_records import GivenToProgram, paths_among
from asrun.recorder.spool import SAVES, Save, SpoolFolder
from asrun_schema.probe_evidence.weights import SaveCall
from asrun_verify.record.file_roles import is_weights


class SavedFolders(Watcher):
    """Finds those folders in the file log, and is told of the others by the calls that save."""

    def __init__(self) -> None:
        self._latest: dict[Path, Save] = {}

    def hooks(self) -> Sequence[Hook]:
        return [
            Hook("sys", lambda _sys: self._follow(), [SaveCall]),
            Hook("pyarrow.fs", _install_arrow, [SaveCall]),
        ]

    def note(self, folder: Path) -> None:
        """Note a save into this folder. One before the first step is of a base model or a cache."""
        log, folder = journal.opened(), folder.resolve()
        save = Save(str(folder), log.stamp.id, log.steps_done) if log else Save(str(folder), "", 0)
        if self._latest.get(folder) != save and (spool_folder := _spool_once_trained()):
            self._latest[folder] = save
            spool_folder.append(SAVES, save)

    def _follow(self) -> None:
        SESSION.watcher(FileLog).follow(self._on_write, "write", "rename", "copy")
        SESSION.watcher(FileLog).follow(_on_run, "run")

    def _on_write(self, access: Access) -> None:
        if access.is_native:  # `saving.py` sees whether such a file holds weights, whatever its name.
            return
        if is_weights(access.given):
            self.note(Path(access.given).parent)
        elif access.kind == "rename" and (source := access.source):
            for folder in [folder for folder in list(self._latest) if folder.is_relative_to(source)]:
                self.note(access.real / folder.relative_to(source))


def _install_arrow(module: ModuleType) -> None:
    wrap(module, "copy_files", _copying, SaveCall)


def _copying(
    source: Any, destination: Any, source_filesystem: Any = None, destination_filesystem: Any = None, **_: Any
) -> Watch:
    """Note the folders into which pyarrow copies weights natively, as it does with Ray's checkpoints."""
    yield
    if getattr(destination_filesystem, "type_name", "local") == "local" and _spool_once_trained():
        target = Path(str(destination).removeprefix("file://"))
        for path in [target, *target.rglob("*")]:
            if is_weights(path.name) and path.is_file():
                SESSION.watcher(SavedFolders).note(path.parent)


def _on_run(access: Access) -> None:
    """Note what another program is given, since one such as `cp` may put the model into any such folder."""
    if _spool_once_trained():
        for path in paths_in(access.command, access.path):
            if not os.path.isfile(path):  # A loader may run a decoder on each file of a dataset.
                SESSION.watcher(FileLog).spool(GivenToProgram(path))


def _spool_once_trained() -> SpoolFolder | None:
    spool_folder = SpoolFolder.inherited()
    return spool_folder if spool_folder and spool_folder.has_trained() else None


def paths_in(command: Sequence[str], start: str = "") -> set[str]:
    """Take each argument of a command or a shell line for the path of a folder, or of weights in one."""
    paths = paths_among(command, start)
    return {os.path.dirname(path) if is_weights(path) else path for path in paths}
