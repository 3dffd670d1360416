"""Writes the record of a command that took no optimizer step, and adds a training's inputs to its own."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from asrun.chain.carrying import Carrier
from asrun.chain.earlier_records import EarlierRecords
from asrun.chain.inputs import Inputs
from asrun.chain.pairs import Pairs
from asrun.chain.prepared import staleness
from asrun.chain.touched import Touched
from asrun.publishing.destination import Destination
from asrun.publishing.launches import record_in
from asrun.publishing.open_logs import open_logs
from asrun.publishing.publish import make_room
from asrun.publishing.publisher_rows import as_lines
from asrun.recorder.atomic import write_whole
from asrun.recorder.content import content_of
from asrun.recorder.scrubbing import scrubbed
from asrun.recorder.spool import SpoolFolder
from asrun.version import __version__
from asrun_schema import evidence as rows
from asrun_schema.codec import encode
from asrun_schema.manifest import PROVENANCE, STEP_EVIDENCE, STEPS, VERSION, Launch, Manifest
from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.chain import ChainStep, Input
from asrun_schema.probe_evidence.tokens import Template
from asrun_schema.values import pack
from asrun_verify.judging.crashes import raise_if_asked
from asrun_verify.record.evidence import LaunchRecord
from asrun_verify.record.file_roles import holds_a_model, is_weights, role_of
from asrun_verify.record.launches import read_manifest
from asrun_verify.record.seal import take_seal
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.parts import Part
from asrun_verify.storage.scan import Progress
from asrun_verify.storage.tree import LocalTree

_FIRST_SITE = 10
"""The first site number that the publisher's own rows leave free."""


def _rows_of(evidence: Iterable[ProbeEvidence]) -> Iterator[rows.Row]:
    for number, each in enumerate(evidence, _FIRST_SITE):
        yield rows.Site(number, each.name, "probe", "the command's inputs and outputs")
        yield rows.Observation(number, pack(msgspec.to_builtins(each)))


def add_inputs(destination: Destination, into: Path | None = None) -> None:
    """Work out what each training read, and copy the records of that into the folder, or else `into`."""
    by_command: dict[SpoolFolder, list[rows.Row]] = {}
    for each in destination.groups:
        if (spool_folder := each.first.spool_folder) not in by_command:
            try:
                by_command[spool_folder] = _inputs_of_training(destination, spool_folder, into)
            except Exception as error:  # The training's own record is worth more than its inputs'.
                raise_if_asked(error)
                reason = f"{type(error).__name__}: {error}"[:300]
                by_command[spool_folder] = [rows.Trouble(Input.name, reason, failed=True)]
        each.inputs = by_command[spool_folder]


def _inputs_of_training(
    destination: Destination, spool_folder: SpoolFolder, into: Path | None
) -> list[rows.Row]:
    directory = destination.directory
    started, own = spool_folder.launcher.identity.started, [each.id for each in destination.groups]
    carrier = Carrier((into or directory) / PROVENANCE, directory, started, own)
    inputs = Inputs(Touched(spool_folder), directory, carrier)
    read = inputs.of_a_training([directory, *destination.others, *destination.resumes_from])
    stale = (staleness(maker, inputs) for maker in carrier.makers)
    return list(_rows_of([*read, *filter(None, stale)]))


def seal_step(
    directory: Path, spool_folder: SpoolFolder, touched: Touched, progress: Progress | None
) -> bool:
    """Seal what a command wrote into a directory. Returns False if it wrote nothing there."""
    if not (written := touched.new_files(directory)):
        return False
    make_room(directory)
    whole, started = LocalTree(directory), spool_folder.launcher.identity.started
    found = read_manifest(whole)
    if found and found[0].seal and found[0].seal.sealed > started:
        return True  # The command has sealed it, through the library.
    earlier = EarlierRecords(whole, *found, written) if found else None
    is_later = earlier is not None and not earlier.is_replaced
    lasting = earlier.lasting_steps if earlier and not is_later else []
    of_others = {path for step in lasting for path in step.tree.places} - set(written)
    own = written if is_later else [p for p in whole.sizes if role_of(p) != "evidence" and p not in of_others]
    made = Files(Part(whole, {path: path for path in own}))

    def inputs_with(in_place: list[Path] | None) -> tuple[Inputs, list[Input]]:
        shutil.rmtree(staged, ignore_errors=True)
        inputs = Inputs(touched, directory, Carrier(staged, directory, started))
        return inputs, inputs.of_a_step(any(map(holds_a_model, own)), in_place)

    staged = spool_folder.path / PROVENANCE
    in_place = earlier.read_in_place(touched) if earlier else []
    inputs, read = inputs_with(in_place if in_place or is_later else None)
    if earlier and not in_place and (in_place := earlier.unseen_in_place(touched, read)):
        inputs, read = inputs_with(in_place)
    older = sorted(set(own) - set(written))
    manifest = _describe(directory, spool_folder, inputs, read, made, older, staged)
    if earlier and not is_later:
        earlier.give_way(is_an_ancestor=bool(in_place))
    home = f"{STEPS}/{spool_folder.path.name}" if is_later else PROVENANCE
    shutil.copytree(staged, directory / home, dirs_exist_ok=True)
    now = LocalTree(directory)
    record = {p: PROVENANCE + p.removeprefix(home) for p in now.sizes if p.startswith(f"{home}/")}
    tree = Part(now, {name: p for p, name in record.items() if p not in of_others}).with_files(own)
    seal = take_seal(Files(tree, progress).scanner, growing=open_logs(directory, tree))
    write_whole(directory / home / "manifest.json", encode(msgspec.structs.replace(manifest, seal=seal)))
    return True


def _describe(
    directory: Path,
    spool_folder: SpoolFolder,
    inputs: Inputs,
    read: list[Input],
    made: Files,
    older: list[str],
    staged: Path,
) -> Manifest:
    """Write the step's evidence into `staged`, and return its manifest, as yet unsealed."""
    identity, name = spool_folder.launcher.identity, spool_folder.path.name
    pairs = Pairs(made, inputs, directory)
    record = record_in(spool_folder)
    step = ChainStep(
        pairs.kind,
        _templates(record),
        _weights_read(inputs, directory) if pairs.kind == "export" else [],
        older,
    )
    found = [
        rows.Header(VERSION, rows.Stamp("step", 0, identity.started)),
        *_rows_of([step, *read, *pairs.evidence]),
    ]
    found += [rows.Trouble(*each) for each in pairs.troubles.items()]
    found += [rows.Trouble(*each, failed=True) for each in record.failures.items()]
    write_whole(staged / name / STEP_EVIDENCE, as_lines(found))
    launch = Launch(name, identity, [f"{PROVENANCE}/{name}/{STEP_EVIDENCE}"], exit_code=0)
    fields = [msgspec.structs.replace(field, launch=name) for field in pairs.fields.values()]
    manifest = Manifest("asrun-manifest", 1, f"asrun {__version__}", [launch], fields)
    return msgspec.json.decode(scrubbed(msgspec.json.encode(manifest)), type=Manifest)


def _templates(record: LaunchRecord) -> list[str]:
    """List the digests of the chat templates that the command rendered."""
    seen = (one.value for one in record.seen.get(Template.name, []))
    return sorted({each["sha256"] for each in seen if each["role"] == "rendered"})


def _weights_read(inputs: Inputs, output: Path) -> list[str]:
    """List the digests of the weights that it read. A file that it rewrote in place would match itself."""
    paths = (inner for path in inputs.by_path for inner in (path.iterdir() if path.is_dir() else [path]))
    paths = (path for path in paths if not (path.is_relative_to(output) and inputs.touched.is_new(path)))
    return sorted({content_of(path).sha256 for path in paths if is_weights(path.name) and path.is_file()})
