"""Finds the model that the user named, and what the record of its training holds."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from asrun.chain.lineage import Maker, lineage, step_in
from asrun.chain.shares import shares_of
from asrun.chain.touched import record_around
from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.replay import ReferenceInputs, ReferenceOutputs
from asrun_schema.probe_evidence.weights import BaseModel
from asrun_verify.artifacts.gguf_files import GgufModel, models_in
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.weights import has_weights
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.record.evidence import LaunchRecord, typed
from asrun_verify.record.file_roles import role_of
from asrun_verify.record.launches import read_manifest
from asrun_verify.record.seal import check_seal
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.scan import Scanner
from asrun_verify.storage.tree import LocalTree, is_url
from asrun_verify.values.wording import listed

Kind = TypeVar("Kind", bound=ProbeEvidence)


class Training(NamedTuple):
    """What the record of the training that made the model holds."""

    maker: Maker
    inputs: ReferenceInputs | None
    outputs: ReferenceOutputs | None
    why_no_outputs: str
    base: str | None

    def saved_model(self) -> Path | None:
        """Return the folder of the model that it saved, if that is still where and as it was."""
        seal = self.maker.manifest.seal
        with suppress(CannotJudge):
            tree = LocalTree(self.maker.folder)
            if seal and (found := read_manifest(tree)) and found[1] == self.maker.digest:
                is_changed = any(each.code == "file-changed" for each in check_seal(seal, Scanner(tree)))
                return None if is_changed else _model_folder(self.maker.folder)
        return None


class Target:
    """The folder or the file that is replayed."""

    def __init__(self, location: str) -> None:
        if is_url(location):
            raise CannotJudge("PATH must be on this machine; a server is named with --url")
        if not os.path.exists(location):
            raise CannotJudge(f"{location}: no such file or folder")
        self._path = Path(os.path.abspath(location))
        folder = self._path if self._path.is_dir() else self._path.parent
        recorded = record_around(folder, None)
        self.artifact = recorded or (self._path if self._path.suffix == ".gguf" else folder)
        """What the note is about: the recorded folder around the path, if there is one."""
        if role_of(f"{os.path.relpath(folder, self.artifact)}/") == "checkpoint":
            self.artifact = folder  # The record describes the end of the training.

    def model(self) -> Path:
        """Return the GGUF file, or the folder that a loader is given."""
        if self._path.is_file():
            return self._path if self._path.suffix == ".gguf" else self._path.parent
        if folder := _model_folder(self._path):
            return folder
        files = [
            self._path / each.path for each in _ggufs_in(self._path) if each.kind in ("model", "adapter")
        ]
        if len(files) != 1:
            held = f"holds {listed(path.name for path in files)}; name one" if files else None
            raise CannotJudge(
                f"{self._path.name} {held or 'holds no model that transformers or llama.cpp loads'}"
            )
        return files[0]

    def training(self) -> Training | None:
        """Follow the records back to the nearest training. Return None if none was recorded."""
        for maker in lineage(self._makers(), Path.cwd()):
            if step_in(record := maker.record) is None:
                base = _last(record, BaseModel)
                reason = record.trouble(ReferenceOutputs.name) or "its record has none"
                inputs, outputs = _last(record, ReferenceInputs), _last(record, ReferenceOutputs)
                return Training(maker, inputs, outputs, reason, base.source if base else None)
        return None

    def _makers(self) -> list[Maker]:
        """Return the record of the command that made the file or folder, if there is one."""
        tree = LocalTree(self.artifact)
        if (found := read_manifest(tree)) is None:
            return []
        share = shares_of(self.artifact, tree, *found).of(self._path.relative_to(self.artifact).as_posix())
        return [share.maker] if share else []


def is_gguf_adapter(path: Path) -> bool:
    return any(each.kind == "adapter" for each in _ggufs_in(path))


def _ggufs_in(path: Path) -> list[GgufModel]:
    """Read what a GGUF file holds, or those at the top of a folder."""
    files = Files(LocalTree(path))
    try:
        return models_in(files, leaving_out=(each for each in files.tree.sizes if "/" in each))
    except Unobserved as reason:
        raise CannotJudge(str(reason)) from None


def _model_folder(path: Path) -> Path | None:
    files = Files(LocalTree(path))
    home = Directory(files).home
    return path / home if has_weights(files, home) else None


def _last(record: LaunchRecord, kind: type[Kind]) -> Kind | None:
    try:
        return next((typed(one.value, kind) for one in reversed(record.seen.get(kind.name, []))), None)
    except Unobserved as reason:
        raise CannotJudge(f"the training's record cannot be read: {reason}") from None
