"""Works out which command made each file of a recorded folder, which several may have written into."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asrun.chain.lineage import Maker, inputs_in
from asrun_schema.manifest import Manifest
from asrun_schema.probe_evidence.chain import Input
from asrun_schema.probe_evidence.weights import OutputFiles
from asrun_verify.record.evidence import LaunchRecord, typed
from asrun_verify.record.file_roles import holds_a_model, is_weights, role_of
from asrun_verify.record.later_steps import carried_record, later_steps, older_models
from asrun_verify.record.launches import read_launches, read_manifest
from asrun_verify.storage.tree import Tree


class Share(NamedTuple):
    """The files of a folder that one command made."""

    maker: Maker
    files: dict[str, str]
    """Their digests, by path."""
    records: list[LaunchRecord]
    """The evidence of its launches, oldest first."""
    kept: Input | None = None
    """What the folder's own record says of it, if it is an earlier run that left a model there."""

    @property
    def inputs(self) -> list[Input]:
        return [each for record in self.records for each in inputs_in(record)]

    @property
    def models(self) -> dict[str, str]:
        """The digests of the models that it ships. Any file counts to which weights were saved."""
        seen = (one.value for record in self.records for one in record.seen.get(OutputFiles.name, []))
        saved = {path for each in seen for path in typed(each, OutputFiles).written}
        return {
            path: digest
            for path, digest in self.files.items()
            if role_of(path) == "shipped" and (self.kept or path in saved or holds_a_model(path))
        }

    @property
    def has_failed(self) -> bool:
        return any(launch.exit_code for launch in self.maker.manifest.launches[-1:])


class Shares(NamedTuple):
    """The commands that made the files of one folder."""

    own: Share
    """The one whose record is the folder's own."""
    others: list[Share]
    """Later steps, and earlier runs whose models are still there."""
    unrecorded: set[str]
    """The models that lay there before, and that no recorded command made."""

    @property
    def all(self) -> list[Share]:
        return [self.own, *self.others]

    def of(self, path: str) -> Share | None:
        """Find the maker of a file. One that no seal lists is taken to come from the folder's own record."""
        found = next((each for each in reversed(self.others) if path in each.files), None)
        return found or (None if path in self.unrecorded else self.own)


def shares_of(folder: Path, tree: Tree, manifest: Manifest, digest: str) -> Shares:
    own, others = _share(Maker(folder, tree, manifest, digest)), []
    for source in {each.record: each for each in own.inputs if each.kept}.values():
        files = {
            path: sha256 for path, sha256 in source.kept.items() if own.files.get(path, sha256) == sha256
        }
        if files and (found := read_manifest(part := carried_record(tree, source.record or ""))):
            others.append(_share(Maker(folder, part, *found))._replace(files=files, kept=source))
    for step in later_steps(tree, manifest.seal)[0] if manifest.seal else []:
        if not step.folder:
            others.append(later := _share(Maker(folder, step.tree, step.manifest, step.digest)))
            for path in step.rewritten:
                later.files.pop(path, None)
    of_others = {path for each in others for path in each.files}
    unrecorded = set(filter(is_weights, older_models(own.records))) - of_others
    for path in of_others | unrecorded:
        own.files.pop(path, None)
    return Shares(own, others, unrecorded)


def behind(share: Share) -> Iterator[Share]:
    """Yield the commands that led to this one, as its record carries them."""
    digests = [each.record for each in share.inputs if not each.kept]
    for digest in digests:
        if digest and (found := read_manifest(part := carried_record(share.maker.tree, digest))):
            yield (earlier := _share(Maker(share.maker.folder, part, *found)))
            digests += [each.record for each in earlier.inputs if each.record not in digests]


def _share(maker: Maker) -> Share:
    sealed = maker.manifest.seal.files if maker.manifest.seal else []
    files = {file.path: file.sha256 for file in sealed if file.role != "evidence"}
    return Share(maker, files, [record for _, record in read_launches(maker.manifest, maker.tree).records])
