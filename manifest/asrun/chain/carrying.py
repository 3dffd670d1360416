"""Verifies an input while its files are at hand, and copies its record into the output."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from asrun.chain.lineage import Maker
from asrun.publishing import publish, set_aside
from asrun.publishing.destination import Destination
from asrun.publishing.spooled_launches import launches_of
from asrun.recorder.atomic import write_whole
from asrun.recorder.journal import warn
from asrun_schema.manifest import ANCESTORS, CARRIED_NOTES, MANIFEST_PATH, PROVENANCE, Manifest
from asrun_schema.probe_evidence.chain import Error, Input
from asrun_verify.errors import CannotJudge
from asrun_verify.notes.store import open_stores
from asrun_verify.record.file_roles import role_of
from asrun_verify.record.later_steps import later_steps
from asrun_verify.record.launches import read_manifest, resume_chain
from asrun_verify.report import Report
from asrun_verify.storage.tree import LocalTree, Tree
from asrun_verify.values.plain_data import publishable
from asrun_verify.verdicts import Finding
from asrun_verify.verify import Options, verify

_NOT_CARRIED = ("required-field", "gate-never-ran", "correction", "note-damaged")
"""The findings of the policy and the notes, which are applied again by whoever verifies."""


class Carrier:
    """Copies the records of a command's inputs into one `provenance/` folder."""

    def __init__(
        self, provenance: Path, output: Path, started: float, own_launches: Collection[str] = ()
    ) -> None:
        """`own_launches` are those of the record that is being made: a resumed launch is no ancestor."""
        self._own_launches = own_launches
        self._provenance, self._output, self._started = provenance, output, started
        self.of_folder: dict[Path, Input] = {}
        self.makers: list[Maker] = []

    def carry(self, folder: Path, shown: str, read: list[str]) -> Iterator[Input]:
        """Carry the folder's own record, and those of the later steps that made something which was read."""
        try:
            tree = LocalTree(folder)
            manifest, digest = read_manifest(tree) or (None, "")
            if manifest is None or (manifest.seal and manifest.seal.sealed > self._started):
                raise CannotJudge("it was recorded again while the command ran")
        except CannotJudge as error:
            warn(f"the record of {folder.name} is not carried on: {error}")
            return
        if manifest.launches and manifest.launches[-1].id in self._own_launches:
            return
        own = self.of_folder[folder] = _as_input(shown, manifest, digest, read)
        findings: list[Finding] = []
        # The command has changed its own output since. That record stays there, and is judged there.
        if folder != self._output:
            report = verify(folder, Options(all=True, quick=own.is_checkpoint))
            own.launches, findings = [launch.id for launch in report.launches], report.findings
            if not own.is_checkpoint:
                _add_verdict(own, report)
            copy_record(tree, manifest, digest, self._provenance)
            self._copy_notes(tree, report)
        yield own
        of_later_steps: set[str] = set()
        for step in later_steps(tree, manifest.seal)[0] if manifest.seal else []:
            if not step.folder and (made := (step.tree.places - step.rewritten).intersection(read)):
                of_later_steps |= made
                copy_record(step.tree, step.manifest, step.digest, self._provenance)
                self.makers.append(Maker(folder, step.tree, step.manifest, step.digest))
                later = _as_input(shown, step.manifest, step.digest, sorted(made))
                later.errors = _errors([each for each in findings if each.step == step.digest])
                yield later
        if not of_later_steps.issuperset(read):
            self.makers.append(Maker(folder, tree, manifest, digest))

    def carry_unpublished(self, folder: Path, shown: str, read: list[str]) -> Iterator[Input]:
        """Carry the record of a training that is still running, or was killed, from its spool."""
        with tempfile.TemporaryDirectory() as temporary:
            place = set_aside.place_of(folder)
            if groups := launches_of(folder, None):
                if groups[-1].id in self._own_launches:
                    return
                place = Path(temporary)
                publish.publish(Destination(folder, groups, resumes_from=[folder]), into=place)
            if place and (found := read_manifest(tree := LocalTree(place))):
                own = self.of_folder[folder] = _as_input(shown, *found, read)
                if not own.is_checkpoint and found[0].seal is None:
                    own.errors = [Error("unsealed", "the record was never sealed", path=MANIFEST_PATH)]
                copy_record(tree, *found, self._provenance)
                yield own

    def audit(self, folder: Path, found: Input) -> None:
        """Judge an adapter that has no record by its files, and add the verdict to its input."""
        report = verify(folder, Options(all=True))
        _add_verdict(found, report)
        self._copy_notes(LocalTree(folder), report)

    def _copy_notes(self, tree: Tree, report: Report) -> None:
        with suppress(CannotJudge):
            for store in open_stores(tree, None)[0] if report.notes else []:
                for path in store.sizes:
                    if path.startswith(f"{report.artifact_id}/"):
                        _put(self._provenance, f"{CARRIED_NOTES}/{path}", store.read(path))


def _as_input(shown: str, manifest: Manifest, digest: str, read: list[str]) -> Input:
    seal = manifest.seal
    size = sum(file.size for file in seal.files if file.role == "shipped") if seal else 0
    found = Input(shown, "folder", seal.artifact_id if seal else digest, size, True, digest)
    found.launches = [launch.id for launch in resume_chain(manifest)]
    found.is_checkpoint = all(role_of(f"{path}/") == "checkpoint" for path in read)
    return found


def copy_record(tree: Tree, manifest: Manifest, digest: str, provenance: Path) -> None:
    """Put a record, and all those that it carries, among the ancestors in a `provenance/` folder."""
    own = [MANIFEST_PATH, *(path for launch in manifest.launches for path in launch.evidence)]
    for path in filter(tree.sizes.__contains__, own):
        _put(provenance, f"{ANCESTORS}/{digest[:16]}/{path.removeprefix(f'{PROVENANCE}/')}", tree.read(path))
    for path in tree.sizes:
        if path.startswith(f"{ANCESTORS}/"):
            _put(provenance, path, tree.read(path))


def _put(provenance: Path, path: str, data: bytes) -> None:
    write_whole(provenance / path.removeprefix(f"{PROVENANCE}/"), data)


def _add_verdict(found: Input, report: Report) -> None:
    found.errors = _errors([each for each in report.findings if each.step is None])
    found.checks = sorted({p.check for f in report.fields for p in f.pairs if p.verdict == "confirmed"})


def _errors(findings: list[Finding]) -> list[Error]:
    """Keep the findings that a descendant inherits: errors, and acknowledged contradictions."""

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
