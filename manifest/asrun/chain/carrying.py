"""Verifies an input while its files are at hand, and copies its record into the output."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from asrun.chain.copies import copy_ancestors, copy_record, put
from asrun.chain.lineage import Maker
from asrun.chain.shares import Share, Shares, shares_of
from asrun.chain.touched import Touched
from asrun.publishing import publish, set_aside, verdicts
from asrun.publishing.destination import Destination
from asrun.publishing.own_files import is_of_asrun
from asrun.publishing.programs import is_a_retry
from asrun.publishing.spooled_launches import launches_of
from asrun.recorder.journal import warn
from asrun_schema.manifest import CARRIED_NOTES, MANIFEST_PATH, Manifest
from asrun_schema.probe_evidence.chain import Error, Input
from asrun_schema.values import Content
from asrun_verify.errors import CannotJudge
from asrun_verify.notes.store import open_stores
from asrun_verify.record.file_roles import is_loaded, is_weights, role_of
from asrun_verify.record.later_steps import is_a_step
from asrun_verify.record.launches import read_manifest, resume_chain
from asrun_verify.report import Report
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree
from asrun_verify.values.plain_data import publishable
from asrun_verify.verify import Options, verify_files


class Carrier:
    """Copies the records of a command's inputs into one `provenance/` folder."""

    def __init__(
        self, provenance: Path, outputs: list[Path], touched: Touched, own_launches: Collection[str] = ()
    ) -> None:
        """`own_launches` are those of the record that is being made: a resumed launch is no ancestor."""
        self._provenance, self._touched, self._own_launches = provenance, touched, own_launches
        self.outputs = [folder.resolve() for folder in outputs]
        """The folders that the command has changed, so that their earlier records cannot be verified now."""
        self.of_folder: dict[Path, Input] = {}
        self.makers: list[Maker] = []
        self._shares: dict[Path, Shares | None] = {}
        self._unreadable: dict[Path, str] = {}

    def shares_in(self, folder: Path) -> Shares | None:
        """Say which command made each file of a folder. Returns None if it has no record that can be read."""
        if folder not in self._shares:
            self._shares[folder] = None
            try:
                is_aside = folder in self.outputs and not (folder / MANIFEST_PATH).exists()
                tree = LocalTree((set_aside.place_of(folder) if is_aside else None) or folder)
                if found := read_manifest(tree):
                    self._shares[folder] = shares_of(folder, tree, *found)
            except CannotJudge as error:
                if is_of_asrun(folder / MANIFEST_PATH):
                    self._unreadable[folder] = f"its record cannot be read: {error}"
        return self._shares[folder]

    def makers_of(self, folder: Path, path: str) -> list[Maker]:
        """List the records of the commands that made a path in a folder, without carrying them."""
        if (shares := self.shares_in(folder)) is None:
            return []
        found = filter(None, map(shares.of, _with_what_folders_hold([path], shares)))
        return list({share.maker.digest: share.maker for share in found}.values())

    def is_its_own(self, share: Share) -> bool:
        """Tell whether a record is of this very command, or of an earlier try of it that failed as a step."""
        launch, command = share.maker.manifest.launches[-1:], self._touched.launcher.identity.command
        if any(last.id in self._own_launches for last in launch):
            return True
        is_here = share.maker.folder in self.outputs
        return (
            share.has_failed
            and is_a_step(share.maker.manifest)
            and is_a_retry(launch[0].identity.command, command, into_one_folder=is_here)
        )

    def carry(self, folder: Path, shown: str, read: list[str]) -> Iterator[Input]:
        """Carry the records of the commands that made these files of a folder."""
        if (shares := self.shares_in(folder)) is None:
            yield from [_unjudged(shown, self._unreadable[folder])] if folder in self._unreadable else []
            return
        read = _with_what_folders_hold(read, shares)
        by_record: dict[str, list[str]] = {}
        for path in read:
            if (share := shares.of(path)) and not self.is_its_own(share):
                by_record.setdefault(share.maker.digest, []).append(path)
        chosen = _with_their_sources(by_record, shares)
        if any(self._is_newer_than_the_read(each, by_record.get(each.maker.digest, [])) for each in chosen):
            yield _unjudged(shown, "it was made and recorded again while the command ran")
            return
        report = None
        if chosen and folder not in self.outputs:
            report = self._verify(folder, quick=all(role_of(f"{path}/") == "checkpoint" for path in read))
        # The commands of one folder refer to each other by the digests of their whole manifests.
        shorten = len(chosen) == 1 and (folder not in self.outputs or bool(self._own_launches))
        for share in chosen:
            paths = by_record.get(share.maker.digest, [])
            source = self._carry_share(share, shown, paths, report, shorten)
            if paths:
                self.of_folder.setdefault(folder, source)
                self.makers.append(share.maker)
            yield source

    def _is_newer_than_the_read(self, share: Share, paths: list[str]) -> bool:
        """Tell whether a record was sealed while the command ran, and may describe newer files than it read.

        If all those files were only read once they had been written, as in a pipeline, it describes them.
        """
        seal, touched = share.maker.manifest.seal, self._touched
        started = touched.launcher.identity.started
        is_of_this_command = any(each.identity.started == started for each in share.maker.manifest.launches)
        if not seal or seal.sealed <= started or is_of_this_command:
            return False
        return any(touched.was_rewritten_after_the_read(share.maker.folder / path) for path in paths)

    def _carry_share(
        self, share: Share, shown: str, read: list[str], report: Report | None, shorten: bool = False
    ) -> Input:
        source = _as_input(shown, share.maker.manifest, share.maker.digest, read)
        if share.kept:
            source = msgspec.structs.replace(share.kept, path=shown, kept={})
        elif report is None:
            verdicts.add_remembered(source)
        else:
            verdicts.add_verdict(source, report, share.files)
        # A file that was moved out to be read is missing from its folder, and that is no fault of its run.
        source.errors = [e for e in source.errors if e.code != "file-missing" or e.path not in read]
        if source.is_checkpoint:
            source.errors, source.checks = [], []
        if source.is_checkpoint or not any(is_weights(path) for path in read or share.models):
            source.unjudged = source.weights_gap = None
        maker = share.maker
        digest = copy_record(maker.tree, maker.manifest, self._provenance, source.launches, shorten)
        if digest != source.record:
            source.record, source.original = digest, source.original or source.record
        if (shares := self._shares[maker.folder]) and share is not shares.own:
            copy_ancestors(shares.own.maker.tree, self._provenance)
        return source

    def keep(self, share: Share, shown: str) -> Input | None:
        """Carry the record of an earlier command whose models are still in the output, if any are."""
        folder = share.maker.folder
        left = {p: sha256 for p, sha256 in share.models.items() if self._touched.is_older(folder / p)}
        if not left or self.is_its_own(share):
            return None
        source = self._carry_share(share, shown, sorted(left), None)
        return msgspec.structs.replace(source, kept=left, seen=False)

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
                copy_record(tree, found[0], self._provenance)
                yield own

    def audit(self, folder: Path, found: Input) -> None:
        """Judge an adapter that has no record by its files, and add its errors to its input."""
        if report := self._verify(folder, quick=False):
            verdicts.add_verdict(found, report)
            found.unjudged = found.weights_gap = None

    def _verify(self, folder: Path, quick: bool) -> Report | None:
        """Verify a folder, and copy its notes. Returns None if it cannot be read."""
        try:
            report = verify_files(Files(tree := LocalTree(folder)), Options(all=True, quick=quick))
        except (CannotJudge, OSError) as error:
            warn(f"{folder.name} could not be verified: {error}")
            return None
        with suppress(CannotJudge):
            for store in open_stores(tree, None)[0] if report.notes else []:
                for path in store.sizes:
                    if path.startswith(f"{report.artifact_id}/"):
                        put(self._provenance, f"{CARRIED_NOTES}/{path}", store.read(path))
        return report


def _with_what_folders_hold(read: list[str], shares: Shares) -> list[str]:
    """Put its files in the place of each folder. Of one with a model, only those that a loader takes."""
    known = dict.fromkeys([*(path for each in shares.all for path in each.files), *shares.unrecorded])
    found = []
    for path in read:
        start = "" if path == "." else f"{path}/"
        inside = [] if path in known else [each for each in known if each.startswith(start)]
        inside = [each for each in inside if role_of(each) == "shipped"] or inside
        names = {each: each.removeprefix(start) for each in inside}
        model = [each for each, name in names.items() if is_loaded(name)]
        found += (model if any(map(is_weights, model)) else inside) or [path]
    return found


def _with_their_sources(digests: Collection[str], shares: Shares) -> list[Share]:
    """List these commands, and the others of the same folder that they read from."""
    chosen = [each for each in shares.all if each.maker.digest in digests]
    for share in chosen:  # The list grows.
        sources = {each.record for each in share.inputs if not each.kept}
        sources -= {each.maker.digest for each in chosen}
        chosen += [each for each in shares.all if each.maker.digest in sources]
    return chosen


def _unjudged(shown: str, why: str) -> Input:
    """Stand for an input whose record cannot be had, so that it does not drop out of the chain in silence."""
    warn(f"the record of {os.path.basename(shown)} is not carried on: {why}")
    return Input(shown, "folder", Content.of_text(shown).sha256, 0, unjudged=publishable(why))


def _as_input(shown: str, manifest: Manifest, digest: str, read: list[str]) -> Input:
    seal = manifest.seal
    size = sum(file.size for file in seal.files if file.role == "shipped") if seal else 0
    found = Input(shown, "folder", seal.artifact_id if seal else digest, size, True, digest)
    found.launches = [launch.id for launch in resume_chain(manifest)]
    found.is_checkpoint = bool(read) and all(role_of(f"{path}/") == "checkpoint" for path in read)
    return found
