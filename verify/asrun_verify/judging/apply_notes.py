"""Applies the active notes to a report. They can add errors, and never take one away."""

import io
from typing import get_args

import msgspec

from asrun_schema import evidence as rows
from asrun_schema.manifest import VERSION, Origin
from asrun_schema.note import Adoption, Correction, Measured
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import Unreadable
from asrun_verify.judging import judge
from asrun_verify.notes.describe import phrase
from asrun_verify.record.evidence import LaunchRecord, Process
from asrun_verify.record.seal import check_seal
from asrun_verify.storage.scan import Scanner
from asrun_verify.verdicts import FieldReport, Finding, NoteReport, PairReport, Results

_AGREEING = ("confirmed", "waived")


def check_adoption(entry: NoteReport, scanner: Scanner) -> list[Finding]:
    statement = entry.note.statement
    seal = statement.manifest.seal if isinstance(statement, Adoption) else None
    findings = check_seal(seal, scanner) if seal else []
    for finding in findings:
        finding.message += f" (sealed by {_cited(entry)})"
    return findings


def apply_notes(report: Results, run: LaunchContext) -> list[FieldReport]:
    """Apply the notes, and return the new fields that they confirm. The caller adds those once the status is
    settled.
    """
    standing = [entry for entry in report.notes if entry.state == "standing"]
    fields = {field.name: field for field in report.fields}
    for entry in standing:
        statement = entry.note.statement
        if isinstance(statement, Measured) and entry.note.artifact_id == report.artifact_id:
            try:
                for measured in _judged(entry, statement, run):
                    _merge(fields, measured)
            except Unreadable as error:
                message = f"note {entry.id[:12]} cannot be read: {error}"
                report.findings.append(Finding("note-damaged", "error", message, path=f"{entry.id}.json"))
    for entry in standing:
        if isinstance(entry.note.statement, Correction):
            correct(fields, entry, entry.note.statement, report.artifact_id)
    added = list(fields.values())[len(report.fields) :]
    report.fields += [field for field in added if field.verdict not in _AGREEING]
    return [field for field in added if field.verdict in _AGREEING]


def _cited(entry: NoteReport) -> str:
    return f"note {entry.id[:12]} by {entry.note.author}, {entry.note.time}"


def _judged(entry: NoteReport, statement: Measured, run: LaunchContext) -> list[FieldReport]:
    asked = statement.manifest.fields
    names = {field.name for field in asked}
    context = LaunchContext(
        [*asked, *(field for field in run.fields if field.name not in names)],
        run.files,
        LaunchRecord([_process(entry, statement)]),
        elsewhere=run.elsewhere,
        facts={key: run.facts[key] for key in ("notes", "stores")},
    )
    return [report for field in asked if (report := judge.judge_field(field, context))]


def _process(entry: NoteReport, statement: Measured) -> Process:
    """Return the note's observations, as the evidence file of one process would hold them."""
    lines: list[rows.Row] = [rows.Header(VERSION, rows.Stamp(entry.id, 0, 0.0))]
    for number, (name, values) in enumerate(statement.observations.items()):
        lines.append(rows.Site(number, name, "probe", f"note {entry.id[:12]}"))
        lines += [rows.Observation(number, value) for value in values]
    return Process(io.BytesIO(msgspec.json.Encoder().encode_lines(lines)))


def _merge(fields: dict[str, FieldReport], measured: FieldReport) -> None:
    field = fields.setdefault(measured.name, measured)
    if field is measured:
        return
    field.pairs += measured.pairs
    if measured.verdict not in _AGREEING:
        field.verdict = judge.worst([field.verdict, measured.verdict])
        field.never_reached = False
        field.origin = min(field.origin, measured.origin, key=get_args(Origin).index)


def correct(
    fields: dict[str, FieldReport], entry: NoteReport, correction: Correction, artifact_id: str | None
) -> None:
    """Contradict the fields that a correction names, and add those that the run never had."""
    earlier = artifact_id not in (None, entry.note.artifact_id)
    source = _cited(entry) + (f", on this content as artifact {entry.note.artifact_id[:12]}" * earlier)
    for name in correction.fields:
        field = fields.setdefault(name, FieldReport(name, "contradicted", "declared", None, "not recorded"))
        field.verdict, field.never_reached = "contradicted", False
        observed = f"a correction ({phrase(correction, [name])})"
        field.pairs.append(PairReport("correction", "contradicted", observed, source))
