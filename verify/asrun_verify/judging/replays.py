"""Judges replays: the one that `manifest replay` has just made, and those in an artifact's notes."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from asrun_schema.manifest import Field, Source, Waived
from asrun_schema.note import Measured
from asrun_schema.probe_evidence.replay import Replay
from asrun_schema.values import unpack
from asrun_verify.checks import find
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import Unobserved
from asrun_verify.judging import findings, judge
from asrun_verify.record.evidence import typed
from asrun_verify.verdicts import GAPS, FieldReport, Finding, NoteReport, ReplayReport, Results

CHECKS = {"prompt_tokens": "replayed_prompt", "stop_token": "replayed_stop", "outputs": "replayed_outputs"}
_AS_TRAINED = Source("as in the training")
_NO_ANSWER = "the model writes no answer"


def replay_in(entry: NoteReport) -> Replay | None:
    statement = entry.note.statement
    for value in statement.observations.get(Replay.name, []) if isinstance(statement, Measured) else ():
        with suppress(Unobserved, ValueError):
            return typed(unpack(value), Replay)
    return None


def judged(replay: Replay) -> list[FieldReport]:
    context = LaunchContext([], None, facts={Replay: replay})
    reports = []
    for name, check in CHECKS.items():
        pair = judge.judge_pair(
            find(check)(), Field(name, None, "default", _AS_TRAINED, Waived(_NO_ANSWER)), context
        )
        verdict, pairs, waiver = (pair.verdict, [pair], None) if pair else ("waived", [], _NO_ANSWER)
        reports.append(FieldReport(name, verdict, "default", None, _AS_TRAINED.where, None, pairs, waiver))
    return reports


def conclude_replay(report: Results, replay: Replay, strict: bool) -> None:
    """Fill in the report of `manifest replay`."""
    report.fields = judged(replay)
    report.replays = [ReplayReport(replay.subject, replay.file, report.fields)]
    report.findings = [*findings.of_fields(report.fields, strict), *_gaps(report.fields, strict)]
    if replay.outputs and replay.outputs_from != "training":
        message = (
            f"the reference was made from the saved model, as the training took none: {replay.why_not_live}"
        )
        report.findings.append(Finding("reference-from-files", "note", message))
    findings.conclude(report)


def _gaps(fields: list[FieldReport], strict: bool) -> Iterator[Finding]:
    for field in (field for field in fields if field.verdict in GAPS):
        message = f"{field.name} is {field.verdict}: {findings.why_not_confirmed(field)}"
        yield Finding("not-replayed", "error" if strict else "warning", message, field.verdict, field.name)


def add_replays(report: Results) -> None:
    """Add the replays in the artifact's notes to its report.

    A file that behaved wrongly when it was loaded fails the artifact. A server that did is only a warning,
    since the fault may be the server's.
    """
    for entry in report.notes:
        is_current = entry.state == "standing" and entry.note.artifact_id == report.artifact_id
        if is_current and (replay := replay_in(entry)):
            fields = judged(replay)
            report.replays.append(ReplayReport(replay.subject, replay.file, fields, entry.id))
            for finding in findings.of_fields(fields, strict=False):
                message = f"{replay.subject} was replayed, and {finding.message}"
                severity = "warning" if replay.file is None else finding.severity
                report.findings.append(replace(finding, message=message, severity=severity))
