"""The record of a command that took no optimizer step, and what a training's record says of its inputs."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from asrun.chain.carrying import Carrier
from asrun.chain.inputs import Inputs
from asrun.chain.pairs import Pairs, holds_a_model
from asrun.chain.prepared import staleness
from asrun.chain.touched import Touched
from asrun.recorder.atomic import write_whole
from asrun.recorder.content import content_of
from asrun.recorder.launches import record_in
from asrun.recorder.open_logs import open_logs
from asrun.recorder.scrubbing import scrubbed
from asrun.recorder.spool import SpoolFolder
from asrun.version import __version__
from asrun_schema import evidence as rows
from asrun_schema.codec import encode
from asrun_schema.manifest import PROVENANCE, STEP_EVIDENCE, STEPS, VERSION, Launch, Manifest
from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.chain import Step
from asrun_schema.probe_evidence.tokens import Template
from asrun_schema.values import pack
from asrun_verify.errors import CannotJudge
from asrun_verify.record.evidence import LaunchRecord
from asrun_verify.record.file_roles import is_weights
from asrun_verify.record.later_steps import is_a_step
from asrun_verify.record.launches import read_manifest
from asrun_verify.record.seal import take_seal
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.parts import Part
from asrun_verify.storage.scan import Progress
from asrun_verify.storage.tree import LocalTree

_FIRST_SITE = 10
"""Past those of the publisher's own rows."""


def _rows_of(evidence: Iterable[ProbeEvidence]) -> Iterator[rows.Row]:
    for number, each in enumerate(evidence, _FIRST_SITE):
        yield rows.Site(number, each.name, "probe", "the command's inputs and outputs")
        yield rows.Observation(number, pack(msgspec.to_builtins(each)))


def inputs_of_training(directory: Path, spool_folder: SpoolFolder) -> list[rows.Row]:
    """Copies the records of what it read into the directory."""
    carrier = Carrier(directory / PROVENANCE, directory, spool_folder.launcher.identity.started)
    inputs = Inputs(Touched(spool_folder), directory, carrier)
    read = inputs.of_a_training()
    stale = (staleness(folder, manifest, inputs) for folder, manifest in carrier.records.items())
    return list(_rows_of([*read, *filter(None, stale)]))


def seal_step(
    directory: Path, spool_folder: SpoolFolder, touched: Touched, progress: Progress | None
) -> bool:
    """False if the command wrote nothing there. In a sealed directory, it seals only what it wrote."""
    if not (written := touched.new_files(directory)):
        return False
    found = read_manifest(LocalTree(directory))
    if found and found[0].seal and found[0].seal.sealed > spool_folder.launcher.identity.started:
        return True  # The command has sealed it, through the library.
    is_later = found is not None and _is_later(found[0], written)
    home = f"{STEPS}/{spool_folder.path.name}" if is_later else PROVENANCE
    staged = spool_folder.path / PROVENANCE
    shutil.rmtree(staged, ignore_errors=True)
    whole = LocalTree(directory)
    own = written if is_later else [path for path in whole.sizes if not path.startswith(f"{PROVENANCE}/")]
    made = Files(Part(whole, {path: path for path in own}))
    manifest = _describe(directory, spool_folder, touched, made, staged)
    shutil.rmtree(directory / home, ignore_errors=True)
    shutil.copytree(staged, directory / home)
    tree = Part.under(LocalTree(directory), f"{home}/", f"{PROVENANCE}/").with_files(own)
    seal = take_seal(Files(tree, progress).scanner, growing=open_logs(directory, tree))
    write_whole(directory / home / "manifest.json", encode(msgspec.structs.replace(manifest, seal=seal)))
    return True


def _is_later(manifest: Manifest, written: list[str]) -> bool:
    """A step that is done again takes the place of its earlier record. Nothing takes a training's."""
    if (seal := manifest.seal) is None:
        raise CannotJudge("it holds the record of a run that was never sealed")
    shipped = [file.path for file in seal.files if file.role == "shipped"]
    main = [path for path in shipped if is_weights(path)] or shipped
    return not is_a_step(manifest) or set(main).isdisjoint(written)


def _describe(
    directory: Path, spool_folder: SpoolFolder, touched: Touched, made: Files, staged: Path
) -> Manifest:
    """Writes the evidence, and the records that are carried, into `staged`."""
    identity, name = spool_folder.launcher.identity, spool_folder.path.name
    inputs = Inputs(touched, directory, Carrier(staged, directory, identity.started))
    read = inputs.of_a_step(any(map(holds_a_model, made.tree.sizes)))
    pairs = Pairs(made, inputs, directory)
    record = record_in(spool_folder)
    step = Step(pairs.kind, _templates(record), _weights_read(inputs) if pairs.kind == "export" else [])
    found = [
        rows.Header(VERSION, rows.Stamp("step", 0, identity.started)),
        *_rows_of([step, *read, *pairs.evidence]),
    ]
    found += [rows.Trouble(*each) for each in pairs.troubles.items()]
    found += [rows.Trouble(*each, failed=True) for each in record.failures.items()]
    write_whole(
        staged / name / STEP_EVIDENCE, b"".join(scrubbed(msgspec.json.encode(row)) + b"\n" for row in found)
    )
    launch = Launch(name, identity, [f"{PROVENANCE}/{name}/{STEP_EVIDENCE}"], exit_code=0)
    fields = [msgspec.structs.replace(field, launch=name) for field in pairs.fields.values()]
    manifest = Manifest("asrun-manifest", 1, f"asrun {__version__}", [launch], fields)
    return msgspec.json.decode(scrubbed(msgspec.json.encode(manifest)), type=Manifest)


def _templates(record: LaunchRecord) -> list[str]:
    seen = (one.value for one in record.seen.get(Template.name, []))
    return sorted({each["sha256"] for each in seen if each["role"] == "rendered"})


def _weights_read(inputs: Inputs) -> list[str]:
    paths = (inner for path in inputs.by_path for inner in (path.iterdir() if path.is_dir() else [path]))
    return sorted({content_of(path).sha256 for path in paths if is_weights(path.name) and path.is_file()})
