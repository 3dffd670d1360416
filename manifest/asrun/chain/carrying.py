"""Verifies an input while its files are at hand, and copies its record into the output."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asrun.recorder.atomic import write_whole
from asrun.recorder.journal import warn
from asrun_schema.manifest import ANCESTORS, CARRIED_NOTES, MANIFEST_PATH, PROVENANCE, Manifest
from asrun_schema.probe_evidence.chain import Error, Input
from asrun_verify.errors import CannotJudge
from asrun_verify.notes.store import open_stores
from asrun_verify.record.file_roles import role_of
from asrun_verify.record.later_steps import later_steps
from asrun_verify.record.launches import read_manifest
from asrun_verify.report import Report
from asrun_verify.storage.tree import LocalTree, Tree
from asrun_verify.values.plain_data import publishable
from asrun_verify.verdicts import Finding
from asrun_verify.verify import Options, verify

_NOT_CARRIED = ("required-field", "gate-never-ran", "correction", "note-damaged")
"""The policy and the notes are applied again by whoever verifies."""


class Carrier:
    def __init__(self, provenance: Path, output: Path, started: float) -> None:
        self._provenance, self._output, self._started = provenance, output, started
        self.of_folder: dict[Path, Input] = {}
        self.records: dict[Path, Manifest] = {}

    def carry(self, folder: Path, shown: str, read: list[str]) -> Iterator[Input]:
        """Its own record, and those of the later steps that made something which was read."""
        try:
            tree = LocalTree(folder)
            manifest, digest = read_manifest(tree) or (None, "")
            if manifest is None or (manifest.seal and manifest.seal.sealed > self._started):
                raise CannotJudge("it was recorded again while the command ran")
        except CannotJudge as error:
            warn(f"the record of {folder.name} is not carried on: {error}")
            return
        is_checkpoint = all(role_of(f"{path}/") == "checkpoint" for path in read)
        report = verify(folder, Options(all=True, quick=is_checkpoint))
        size = (
            sum(file.size for file in manifest.seal.files if file.role == "shipped") if manifest.seal else 0
        )
        own = Input(shown, "folder", report.artifact_id or digest, size, True, digest)
        own.launches, own.is_checkpoint = [launch.id for launch in report.launches], is_checkpoint
        if not is_checkpoint:
            _add_verdict(own, report)
        self.of_folder[folder], self.records[folder] = own, manifest
        self._copy(tree, manifest, digest, report)
        yield own
        for step in later_steps(tree, manifest.seal)[0] if manifest.seal else []:
            if step.manifest.seal and not step.folder and not step.tree.places.isdisjoint(read):
                self._copy(step.tree, step.manifest, step.digest, None)
                later = Input(shown, "folder", step.manifest.seal.artifact_id, 0, True, step.digest)
                later.launches = [launch.id for launch in step.manifest.launches]
                later.errors = _errors([each for each in report.findings if each.step == step.digest])
                yield later

    def audit(self, folder: Path, found: Input) -> None:
        """An adapter that has no record is judged by its files."""
        report = verify(folder, Options(all=True))
        _add_verdict(found, report)
        self._copy_notes(LocalTree(folder), report)

    def _copy(self, tree: Tree, manifest: Manifest, digest: str, report: Report | None) -> None:
        if Path(tree.location) == self._output:
            return  # A later step lies beside the record that it follows.
        own = [MANIFEST_PATH, *(path for launch in manifest.launches for path in launch.evidence)]
        for path in filter(tree.sizes.__contains__, own):
            self._put(f"{ANCESTORS}/{digest[:16]}/{path.removeprefix(f'{PROVENANCE}/')}", tree.read(path))
        for path in tree.sizes:
            if path.startswith(f"{ANCESTORS}/"):
                self._put(path, tree.read(path))
        if report:
            self._copy_notes(tree, report)

    def _copy_notes(self, tree: Tree, report: Report) -> None:
        with suppress(CannotJudge):
            for store in open_stores(tree, None)[0] if report.notes else []:
                for path in store.sizes:
                    if path.startswith(f"{report.artifact_id}/"):
                        self._put(f"{CARRIED_NOTES}/{path}", store.read(path))

    def _put(self, path: str, data: bytes) -> None:
        write_whole(self._provenance / path.removeprefix(f"{PROVENANCE}/"), data)


def _add_verdict(found: Input, report: Report) -> None:
    found.errors = _errors([each for each in report.findings if each.step is None])
    found.checks = sorted({p.check for f in report.fields for p in f.pairs if p.verdict == "confirmed"})


def _errors(findings: list[Finding]) -> list[Error]:
    def said(text: str | None) -> str | None:
        return text and publishable(text.partition(" (acknowledged: ")[0])

    return [
        Error(
            f.code,
            said(f.message) or "",
            f.verdict,
            f.field,
            said(f.path),
            said(f.asked),
            said(f.observed),
            f.next_step,
        )
        for f in findings
        if f.code not in _NOT_CARRIED
        and (f.severity == "error" or (f.acknowledged and f.verdict == "contradicted"))
    ]
