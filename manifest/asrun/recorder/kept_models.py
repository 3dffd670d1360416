"""Keeps in the spool what is needed to judge a model when it is sealed: where its base lies, and its adapter.

These files are never published, and are deleted with the spool.
"""

from pathlib import Path
from typing import Any

import msgspec

from asrun.recorder.atomic import write_whole
from asrun_verify.artifacts.weights import paths_of
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree


class BasePlace(msgspec.Struct):
    """The folder from which a training loaded its base, and the size and time of its weights files then."""

    folder: str
    versions: dict[str, tuple[int, int]]


class AdapterNote(msgspec.Struct):
    """The config of a kept adapter, and the live parameters that a merge of it would account for."""

    config: dict[str, Any]
    parameters: list[str]


class Kept:
    """The files that lie beside one process's evidence in the spool."""

    def __init__(self, evidence_file: Path) -> None:
        self.adapter = evidence_file.with_suffix(".adapter.safetensors")
        self.checksums = evidence_file.with_suffix(".base-checksums")
        self._note, self._base = evidence_file.with_suffix(".adapter"), evidence_file.with_suffix(".base")

    def keep_base(self, files: Files) -> None:
        write_whole(self._base, msgspec.json.encode(BasePlace(files.tree.location, _versions(files))))

    def base(self) -> Files | None:
        """Open the base's folder, unless none was noted, or its weights have changed since the load."""
        try:
            place = msgspec.json.decode(self._base.read_bytes(), type=BasePlace)
            files = Files(LocalTree(place.folder))
            return files if _versions(files) == place.versions != {} else None
        except (OSError, CannotJudge, Unobserved, msgspec.DecodeError):
            return None

    def keep_note(self, note: AdapterNote) -> None:
        write_whole(self._note, msgspec.json.encode(note))

    def note(self) -> AdapterNote | None:
        is_kept = self._note.is_file() and self.adapter.is_file()
        return msgspec.json.decode(self._note.read_bytes(), type=AdapterNote) if is_kept else None


def _versions(files: Files) -> dict[str, tuple[int, int]]:
    found = {path: Path(files.tree.location, path).stat() for path in paths_of(files, "", "model")}
    return {path: (status.st_size, status.st_mtime_ns) for path, status in found.items()}
