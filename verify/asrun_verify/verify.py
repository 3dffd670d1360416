"""Verifies a directory: it gathers the evidence, judges it, and returns the report."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from asrun_schema.manifest import MANIFEST_PATH, Manifest, Seal
from asrun_schema.probe_evidence.chain import ChainStep, Input
from asrun_schema.probe_evidence.experiments import Experiment
from asrun_schema.probe_evidence.rehearsal import Rehearsed
from asrun_schema.probe_evidence.weights import OutputFiles
from asrun_verify.context.measurements import refs_of
from asrun_verify.context.sources import ExternalInputs, LaunchContext
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.judging import findings
from asrun_verify.judging.acknowledgements import acknowledge, lines_to_paste
from asrun_verify.judging.apply_notes import apply_notes, check_adoption
from asrun_verify.judging.crashes import cause_of, raise_if_asked
from asrun_verify.judging.find_policy import find_policy
from asrun_verify.judging.judge import judge_field, merged
from asrun_verify.judging.load import load_launches
from asrun_verify.judging.not_checked import not_checked
from asrun_verify.judging.several import add_others, is_unusable, most_telling
from asrun_verify.judging.unread import doubt_unread, unread
from asrun_verify.notes.lookup import history_of, identify
from asrun_verify.notes.store import expected_notes, open_stores
from asrun_verify.record.evidence import typed
from asrun_verify.record.later_steps import LaterStep, later_steps, models_beside_a_step
from asrun_verify.record.launches import read_manifest
from asrun_verify.record.nearby import Nearby, records_inside, records_near
from asrun_verify.record.seal import check_seal
from asrun_verify.report import Report, cannot_judge
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.parts import Part
from asrun_verify.storage.quick import LEFT_UNREAD
from asrun_verify.storage.scan import FileScan, Progress
from asrun_verify.storage.tree import Tree
from asrun_verify.values.secrets import redact
from asrun_verify.values.wording import counted, listed
from asrun_verify.verdicts import Coverage, FieldReport, Finding, Severity

if TYPE_CHECKING:
    from asrun_verify.judging.policy import Policy
    from asrun_verify.signing.verify import Signed

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Options:
    """Holds the options of `manifest verify`, under the same names."""

    strict: bool = False
    all: bool = False
    config: Location | None = None
    policy: Location | None = None
    notes: Location | None = None
    expect: str | None = None
    base: Location | None = None
    adapter: Location | None = None
    data: Location | None = None
    baseline: Location | None = None
    quick: bool = False
    public_key: Location | None = None
    signature: Location | None = None
    notes_key: Location | Sequence[Location] = ()
    expect_note: str | Sequence[str] = ()


def verify(
    location: Location,
    options: Options,
    progress: Progress | None = None,
    scans: dict[str, FileScan] | None = None,
) -> Report:
    """Verify a directory, a file or a URL. It never raises for bad input: the report then has the status
    "error", and names the cause. `scans` are those of files that the caller has only just read, to seal them.
    """
    files = None
    try:
        files = Files(open_tree(location), progress)
        files.scanner.done.update(scans or {})
        nearby = records_near(files.tree)
        return _verify_nearby(files, nearby, options) if nearby.records else _verify_all(files, options)
    except (CannotJudge, OSError) as error:
        recorded = files is not None and MANIFEST_PATH in vars(files.tree).get("sizes", ())
        return cannot_judge(redact(os.fspath(location)), redact(str(error)), recorded)


def _verify_all(files: Files, options: Options) -> Report:
    """Verify a directory, and let it fail if the record of a folder inside it does."""
    report = verify_files(files, options)
    plain = Options(options.strict, policy=options.policy, notes=options.notes, quick=options.quick)
    steps = {f"{step.name}/" for step in report.chain if step.place == "later"}
    inside = records_inside(files.tree, steps) if report.mode == "recorded" else []
    inner = (verify(each, replace(plain, notes_key=options.notes_key)) for each in inside)
    add_others(report, [each for each in inner if each.status == "fail" or is_unusable(each)], report.path)
    return report


def _verify_nearby(files: Files, nearby: Nearby, options: Options) -> Report:
    """Verify the records below or around the place that was named.

    The place itself is audited as well if it holds another model, or if notes or a signature may be about it.
    """
    tree, unsigned = files.tree, replace(options, signature=None, public_key=None, expect_note=())
    recorded = (Files(each, files.scanner.progress) for each in nearby.records)
    others = [
        verify_files(e, unsigned, nearby.file) if tree.only else _verify_all(e, unsigned) for e in recorded
    ]
    main = most_telling(others)
    has_notes = any(store.sizes for store in open_stores(tree, options.notes)[0])
    if nearby.has_own_model or has_notes or options.signature or options.public_key:
        own = verify_files(files, replace(options, expect=None, expect_note=()))
        if nearby.has_own_model or own.notes or options.signature:
            others.append(own)
        main = own if nearby.has_own_model else main
    add_others(main, [each for each in others if each is not main], tree.name)
    errors = list(expected_notes(main.notes, options.expect_note))
    if nearby.uncovered:
        message = f"{nearby.uncovered} was added after the seal, so the record says nothing about it"
        main.findings = [each for each in main.findings if each.path != nearby.uncovered]
        errors.append(Finding("file-added", "error", message, path=nearby.uncovered))
    if errors:
        main.status, main.findings[:0] = "fail", errors
    return main


def verify_or_explain(location: Location, options: Options, progress: Progress | None = None) -> Report:
    """Verify for the command, where a crash must neither look like a failed run nor stop a batch."""
    try:
        return verify(location, options, progress)
    except Exception as error:
        raise_if_asked(error)
        return cannot_judge(redact(os.fspath(location)), f"the verifier itself failed: {cause_of(error)}")


def verify_files(files: Files, options: Options, only: str | None = None) -> Report:
    """Verify files that may have been scanned already, as the sealer's have. Raises `CannotJudge`.

    With `only`, the report is that of the step which made this file.
    """
    tree = files.tree
    tree.quick = options.quick
    policy = find_policy(options.policy, tree.name)
    signed = _signed(options)
    manifest, digest = read_manifest(tree) or (None, None)
    later, added = later_steps(tree, manifest.seal) if manifest and manifest.seal else ([], set())
    own = Files(Part.without(tree, added), files.scanner.progress) if added else files
    report, contexts, stores, confirmed_by_notes = _judge_record(own, manifest, digest, options, policy)
    if signed:
        signed.check(report, files.scanner)
    if later or any(each.record.seen.keys() & {Input.name, ChainStep.name} for each in contexts):
        from asrun_verify.judging.chain import Chain

        def judge_later(step: LaterStep) -> tuple[Report, list[LaunchContext]]:
            plain = Options(strict=options.strict, notes=options.notes, notes_key=options.notes_key)
            return _judge_record(Files(step.tree), step.manifest, step.digest, plain, policy)[:2]

        chain = Chain(report, tree, manifest.seal if manifest else None, stores, options.notes_key)
        chain.add(contexts, [(each, *judge_later(each)) for each in later])
        if only:
            chain.narrow_to(only)
        chain.add_unchecked()
    if tree.failure:
        raise tree.failure
    _say_what_was_skipped(report, files)
    if report.notes:
        from asrun_verify.judging.replays import add_replays

        add_replays(report)
    if policy:
        policy.enforce(report)
    report.to_acknowledge = lines_to_paste(report.findings, policy is None or policy.is_toml)
    findings.conclude(report)
    report.fields += (
        confirmed_by_notes  # Only now, so that they satisfy no requirement and cannot make the run pass.
    )
    report.coverage = Coverage.of(report.fields)
    for seen in contexts[-1].record.seen.get(OutputFiles.name, [])[-1:]:
        with suppress(Unobserved):
            report.other_folders = typed(seen.value, OutputFiles).other_folders
    report.not_checked = not_checked(report.fields, contexts[-1], report.chain)
    if not options.all:
        report.fields = [field for field in report.fields if _is_listed(field)]
    return report


def _judge_record(
    files: Files, manifest: Manifest | None, digest: str | None, options: Options, policy: "Policy | None"
) -> tuple[Report, list[LaunchContext], list[Tree], list[FieldReport]]:
    """Judge one record against its own files. Also return its launches, the stores of notes, and what only
    notes confirm.
    """
    report = Report(
        "error", "recorded" if manifest else "reconstructed", files.tree.name, manifest_digest=digest
    )
    files.scanner.takes_checksums = manifest is not None and compares_checksums(manifest)
    report.findings += _identity(manifest, digest, files, options)
    stores = _read_notes(report, manifest.seal if manifest else None, files, options, policy)
    elsewhere = _elsewhere(options)
    if manifest and (others := models_beside_a_step(manifest, files.tree)):
        files = Files(Part.without(files.tree, others), files.scanner.progress)
    contexts, found = load_launches(manifest, files, options.config, elsewhere)
    report.findings += found
    for context in contexts:
        context.facts |= {"notes": report.notes, "stores": stores}
    confirmed_by_notes = _judge(report, contexts, options, policy)
    for source in filter(None, vars(elsewhere).values()):
        if source.tree.failure:
            raise source.tree.failure
    report.findings += _unreadable(files, report.findings)
    return report, contexts, stores, confirmed_by_notes


def compares_checksums(manifest: Manifest) -> bool:
    """Tell whether a record has the check that holds the saved tensors against the live model's checksums."""
    return any(ref.version >= 3 for field in manifest.fields for ref in refs_of(field, "saved_is_live"))


def _judge(
    report: Report, contexts: list[LaunchContext], options: Options, policy: "Policy | None"
) -> list[FieldReport]:
    """Fill in the fields and their findings. Return the fields that only a note confirms."""
    report.launches = [context.launch for context in contexts if context.launch]
    report.fields = judge_launches(contexts, policy)
    doubt_unread(contexts[-1], report.fields)
    if report.notes or Experiment.name in contexts[-1].record.seen:
        from asrun_verify.judging.experiments import apply_experiments

        apply_experiments(report, contexts[-1], options.strict, policy.require if policy else ())
    if report.notes or Rehearsed.name in contexts[-1].record.seen:
        from asrun_verify.judging.rehearsals import apply_rehearsals

        report.findings += apply_rehearsals(report, contexts[-1])
    confirmed_by_notes = apply_notes(report, contexts[-1])
    report.findings[:0] = findings.of_fields([*report.fields, *confirmed_by_notes], options.strict)
    report.findings += unread(contexts[-1], report.fields)
    report.findings += findings.recorder_failures((each.record for each in contexts), options.strict)
    return confirmed_by_notes


def judge_launches(contexts: list[LaunchContext], policy: "Policy | None" = None) -> list[FieldReport]:
    if policy:
        for context in contexts:
            context.fields[:] = map(policy.apply, context.fields)
    reports = (judge_field(asked, context) for context in contexts for asked in context.fields)
    return merged([report for report in reports if report])


def early_faults(
    context: LaunchContext, policy_file: Location | None, directory: Location | None, start: Location | None
) -> list[Finding]:
    """Return the errors of a launch that is still running. `start` is the folder in which it was started.

    The policy is read only when there is a fault, so a healthy run never imports what reads it.
    """
    faults = _contradictions(judge_launches([context]))
    if not faults or not (policy := find_policy(policy_file, directory, start)):
        return faults
    fields = judge_launches([context], policy)
    report = Report("error", "recorded", "", fields, _contradictions(fields))
    acknowledge(policy.acknowledge, report)
    remaining = {(each.code, each.field) for each in report.findings if each.severity == "error"}
    return [fault for fault in faults if (fault.code, fault.field) in remaining]


def _contradictions(fields: list[FieldReport]) -> list[Finding]:
    found = findings.of_fields([field for field in fields if field.verdict == "contradicted"], strict=False)
    return [finding for finding in found if finding.severity == "error"]


def _identity(
    manifest: Manifest | None, digest: str | None, files: Files, options: Options
) -> Iterator[Finding]:
    if options.expect is not None and digest != options.expect.lower().removeprefix("sha256:"):
        message = f"the manifest's digest is {digest}" if digest else "the directory has no manifest"
        yield Finding(
            "unexpected-manifest", "error", f"{message}; expected {options.expect}", path=MANIFEST_PATH
        )
    if manifest and manifest.seal:
        yield from check_seal(manifest.seal, files.scanner, whole=options.signature is not None)
    elif manifest or _has_evidence(files.tree):
        cause = "was never sealed" if manifest else "has evidence files and no manifest"
        finding = Finding("unsealed", "error", f"the record {cause}", path=MANIFEST_PATH)
        if manifest and manifest.launches and manifest.launches[-1].exit_code:
            finding.next_step = (
                "Fix what ended the command, and run or resume it. One that succeeds is sealed."
            )
        yield finding


def _has_evidence(tree: Tree) -> bool:
    """Tell whether there are evidence files, by their first bytes: the user may keep JSON lines in a folder
    called `provenance/` too.
    """
    paths = (path for path in tree.sizes if path.startswith("provenance/") and path.endswith(".jsonl"))
    return any(re.match(rb'\s*\[\s*"header"', tree.head(path, 32)) for path in paths)


def _signed(options: Options) -> "Signed | None":
    if options.signature is None and options.public_key is None:
        return None
    if options.signature is None or options.public_key is None:
        raise CannotJudge("--signature and --public-key go together")
    if options.quick:
        raise CannotJudge("a signature covers every byte, so it cannot be checked with --quick")
    from asrun_verify.signing.verify import Signed

    return Signed(options.signature, options.public_key)


def _read_notes(
    report: Report, seal: Seal | None, files: Files, options: Options, policy: "Policy | None"
) -> list[Tree]:
    """Add the artifact's notes to the report, and return their stores.

    A directory with no seal is hashed for its id only when something is bound to an id.
    """
    stores, absent = open_stores(files.tree, options.notes)
    report.findings += absent
    is_named = policy and any(entry.artifact_id for entry in policy.acknowledge)
    if seal or is_named or any(store.sizes for store in stores):
        artifact = identify(files.scanner, seal)
        history = history_of(artifact, stores, options.notes_key)
        report.artifact_id, report.notes = artifact.id, history.notes
        report.findings += history.findings
        if history.adoption:
            report.findings += check_adoption(history.adoption, files.scanner)
    report.findings += expected_notes(report.notes, options.expect_note)
    return stores


def _say_what_was_skipped(report: Report, files: Files) -> None:
    if not files.tree.quick:
        return
    report.skipped = list(filter(files.tree.skips, files.tree.sizes))
    size = sum(files.tree.sizes[path] for path in report.skipped)
    what = f"{counted(len(report.skipped), 'large file')} unread ({size:,} bytes): {listed(report.skipped)}"
    message = f"--quick left the content of {what}" if size else "--quick found no large file to skip"
    severity: Severity = "warning" if report.skipped else "note"
    report.findings.append(Finding("quick", severity, message, path=report.path))


def _elsewhere(options: Options) -> ExternalInputs:
    places = (options.base, options.adapter, options.data, options.baseline)
    return ExternalInputs(*(None if place is None else Files(open_tree(place)) for place in places))


def _unreadable(files: Files, reported: list[Finding]) -> list[Finding]:
    known = {finding.path for finding in reported if finding.severity == "error"}
    damage = [finding.message for finding in reported if finding.code == "weights_intact"]
    known |= {path for path in files.damaged if any(f" {path} " in message for message in damage)}
    known |= {path for path, cause in files.unreadable.items() if LEFT_UNREAD in cause}
    causes = {
        path: cause for path, cause in (files.tree.refused | files.unreadable).items() if path not in known
    }
    return [
        Finding("file-unreadable", "warning", f"{path} was not read: {why}", path=path)
        for path, why in causes.items()
    ]


def _is_listed(field: FieldReport) -> bool:
    """Tell whether a field is listed without --all. A default that nothing checks is not."""
    measured = any("measurement" in pair.figures for pair in field.pairs)
    return measured or field.origin != "default" or field.verdict not in ("unpaired", "waived")
