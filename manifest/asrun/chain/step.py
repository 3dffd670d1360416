"""Writes the record of a command that took no optimizer step."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from asrun.chain.carrying import Carrier
from asrun.chain.earlier_records import EarlierRecords
from asrun.chain.inputs import Inputs
from asrun.chain.pairs import Pairs
from asrun.chain.step_fields import StepFields
from asrun.chain.touched import Touched
from asrun.publishing import own_files, sites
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
from asrun_schema.manifest import (
    ANCESTORS,
    PROVENANCE,
    STEP_EVIDENCE,
    STEPS,
    VERSION,
    Launch,
    Manifest,
    Paired,
)
from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.chain import ChainStep, Input
from asrun_schema.probe_evidence.tokens import Template
from asrun_schema.values import pack
from asrun_verify.record.evidence import LaunchRecord
from asrun_verify.record.file_roles import holds_a_model, is_weights, other_models, role_of
from asrun_verify.record.launches import read_manifest
from asrun_verify.record.seal import take_seal
from asrun_verify.storage.background import BackgroundScanner
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.parts import Part
from asrun_verify.storage.scan import FileScan, Progress
from asrun_verify.storage.tree import LocalTree


def rows_of(evidence: Iterable[ProbeEvidence]) -> Iterator[rows.Row]:
    """Yield the rows that hold this evidence on a command's inputs and outputs."""
    for number, each in enumerate(evidence, sites.FIRST_INPUT):
        yield rows.Site(number, each.name, "probe", "the command's inputs and outputs")
        yield rows.Observation(number, pack(msgspec.to_builtins(each)))


def seal_step(
    directory: Path, spool_folder: SpoolFolder, touched: Touched, progress: Progress | None
) -> dict[str, FileScan] | None:
    """Seal what a command wrote into a directory, and return the scans of its weights, or None if it wrote
    nothing there.

    A command that failed is sealed with its exit status, so that whatever reads its files inherits that.
    """
    written, has_failed = touched.new_files(directory), bool(spool_folder.launcher.exit_code)
    if not any(not has_failed or role_of(path) == "shipped" for path in written):
        return None
    make_room(directory)
    whole, started = LocalTree(directory), spool_folder.launcher.identity.started
    found = read_manifest(whole)
    if found and found[0].seal and found[0].seal.sealed > started:
        return {}  # The command has sealed it, through the library.
    earlier = EarlierRecords(whole, *found, written, touched) if found else None
    is_later = earlier is not None and not earlier.is_replaced
    lasting = earlier.lasting_steps if earlier and not is_later else []
    of_others = {path for step in lasting for path in step.tree.places} - set(written)
    own = written if is_later else [p for p in whole.sizes if role_of(p) != "evidence" and p not in of_others]
    older = sorted(set(own) - set(written))
    judged = sorted(set(own) - other_models(older, written))
    made = Files(Part(whole, {path: path for path in judged}))
    made.scanner = hashing = BackgroundScanner(
        made.tree, [path for path in written if is_weights(path) and path in made], progress
    )

    def inputs_with(in_place: list[Path] | None) -> tuple[Inputs, list[Input]]:
        shutil.rmtree(staged, ignore_errors=True)
        inputs = Inputs(touched, directory, carrier := Carrier(staged, [directory], touched))
        read = inputs.of_a_step([directory / path for path in judged if holds_a_model(path)], in_place)
        shares = None if is_later else carrier.shares_in(directory.resolve())
        replaced = (each for each in (shares.all if shares else []) if of_others.isdisjoint(each.files))
        return inputs, [*read, *filter(None, (carrier.keep(e, inputs.shown(directory)) for e in replaced))]

    staged = spool_folder.path / PROVENANCE
    in_place = earlier.read_in_place() if earlier else []
    inputs, read = inputs_with(in_place if in_place or is_later else None)
    if earlier and not in_place and (in_place := earlier.unseen_in_place(read)):
        inputs, read = inputs_with(in_place)
    manifest = _describe(directory, spool_folder, inputs, read, made, older, staged)
    if earlier and not is_later:
        earlier.give_way(is_an_ancestor=bool(in_place))
    if found and is_later:
        _share_ancestors(staged, directory, found[1])
    home = f"{STEPS}/{spool_folder.path.name}" if is_later else PROVENANCE
    shutil.copytree(staged, directory / home, dirs_exist_ok=True)
    now = LocalTree(directory)
    record = {p: PROVENANCE + p.removeprefix(home) for p in now.sizes if p.startswith(f"{home}/")}
    tree = Part(now, {name: p for p, name in record.items() if p not in of_others}).with_files(own)
    scanner = Files(tree, progress).scanner
    scanner.done.update(hashing.unchanged())
    seal = take_seal(scanner, growing=open_logs(directory, tree))
    write_whole(directory / home / "manifest.json", encode(msgspec.structs.replace(manifest, seal=seal)))
    return {path: scanner.done[path] for path in own if is_weights(path) and path in scanner.done}


def _share_ancestors(staged: Path, directory: Path, own_digest: str) -> None:
    """Put a later step's ancestors among the directory's, so that all steps share one copy."""
    carried = staged.parent / ANCESTORS
    shutil.rmtree(carried / own_digest[:16], ignore_errors=True)
    for path in own_files.carried_files(staged):
        if not (target := directory / path.relative_to(staged.parent)).exists():
            write_whole(target, path.read_bytes())
    shutil.rmtree(carried, ignore_errors=True)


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
    status, record = spool_folder.launcher.exit_code or 0, record_in(spool_folder)
    # The files of a command that failed may be half written, so nothing is compared with them.
    pairs = StepFields(made, inputs) if status else Pairs(made, inputs, directory)
    kind = pairs.kind if isinstance(pairs, Pairs) else "other"
    pairings = (field.pairing for field in pairs.fields.values() if isinstance(field.pairing, Paired))
    is_a_copy = any(check.id == "weights_copied" for each in pairings for check in each.checks)
    copied = _weights_read(inputs, directory) if is_a_copy else []
    step = ChainStep(kind, _templates(record), copied, older)
    found = [
        rows.Header(VERSION, rows.Stamp("step", 0, identity.started)),
        *rows_of([step, *read, *pairs.evidence]),
    ]
    found += [rows.Trouble(*each) for each in pairs.troubles.items()]
    found += [rows.Trouble(*each, failed=True) for each in record.failures.items()]
    write_whole(staged / name / STEP_EVIDENCE, as_lines(found))
    launch = Launch(name, identity, [f"{PROVENANCE}/{name}/{STEP_EVIDENCE}"], exit_code=status)
    fields = [msgspec.structs.replace(field, launch=name) for field in pairs.fields.values()]
    manifest = Manifest("asrun-manifest", 1, f"asrun {__version__}", [launch], fields)
    return msgspec.json.decode(scrubbed(msgspec.json.encode(manifest)), type=Manifest)


def _templates(record: LaunchRecord) -> list[str]:
    """List the digests of the chat templates that the command rendered."""
    seen = (one.value for one in record.seen.get(Template.name, []))
    return sorted({each["sha256"] for each in seen if each["role"] == "rendered"})


def _weights_read(inputs: Inputs, output: Path) -> list[str]:
    """List the digests of the weights that it read. A file that it rewrote in place would match itself."""
    paths = (
        inner
        for path, each in inputs.by_path.items()
        if not each.unread
        for inner in (path.iterdir() if path.is_dir() else [path])
    )
    paths = (path for path in paths if not (path.is_relative_to(output) and inputs.touched.is_new(path)))
    return sorted({content_of(path).sha256 for path in paths if is_weights(path.name) and path.is_file()})
