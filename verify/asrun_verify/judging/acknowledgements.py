"""Lowers the findings that a policy accepts, and writes the lines that would accept the others."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Protocol

from asrun_verify.judging.gathering import gathered_code
from asrun_verify.values.wording import listed
from asrun_verify.verdicts import Finding, Results

NEVER_FOR_EVERY_RUN = frozenset(
    {"unsealed", "manifest-altered", "unexpected-manifest", "bad-signature", "correction", "note-damaged"}
    | {"cannot-judge", "nothing-checkable"}
)
"""They say that the record cannot be trusted, or was corrected by hand, which no team can mean in advance."""


class Entry(Protocol):
    code: str
    reason: str
    artifact_id: str | None
    field: str | None
    path: str | None


def acknowledge(entries: Sequence[Entry], report: Results) -> list[Finding]:
    """Lower the severity of each finding that an entry accepts, and keep its verdict. Return a finding for
    each entry that matched nothing.
    """
    artifacts: dict[str | None, str | None] = {step.id: step.artifact_id for step in report.chain}
    own = {None, report.artifact_id}
    entries = [entry for entry in entries if entry.artifact_id in {*own, *artifacts.values()}]
    settings = {field.name: field.setting for field in report.fields}
    used = []
    for finding in report.findings:
        applying = [entry for entry in entries if entry.artifact_id in {*own, artifacts.get(finding.step)}]
        if covering := _covering(applying, finding, settings):
            used += covering
            finding.severity, finding.acknowledged, finding.next_step = "note", covering[0].reason, None
            finding.message += f" (acknowledged: {finding.acknowledged})"
    return [_unused(entry, report) for entry in entries if entry not in used]


def _covering(entries: list[Entry], finding: Finding, settings: dict[str, str | None]) -> list[Entry]:
    """List the entries that accept a finding.

    A finding about several fields is covered when each of them is.
    """
    entries = [entry for entry in entries if entry.code in (finding.code, gathered_code(finding))]
    by_field = [
        [entry for entry in entries if _matches(entry.field, name, settings.get(name))]
        for name in finding.fields or filter(None, [finding.field])
    ]
    if by_field and all(by_field):
        return [entry for found in by_field for entry in found]
    if finding.field and not gathered_code(finding):
        return []
    about_no_field = (entry for entry in entries if entry.field is None)
    return [
        entry for entry in about_no_field if entry.path == finding.path or _matches(entry.path, finding.path)
    ]


def _matches(pattern: str | None, *names: str | None) -> bool:
    return pattern is not None and any(
        name and (name == pattern or fnmatchcase(name, pattern)) for name in names
    )


def _unused(entry: Entry, report: Results) -> Finding:
    """Report an entry that matched nothing. It is a note, since a policy serves many runs, and a warning when
    it looks like a typo.
    """
    about = entry.field or entry.path or "this artifact"
    message = f"the policy acknowledges {entry.code} on {about}, and the run has no such finding"
    near = [
        f"{finding.code} on {finding.field or finding.path}"
        for finding in report.findings
        if finding.severity == "error"
        and (finding.code == entry.code or about in (finding.field, finding.path))
    ]
    if near:
        return Finding("acknowledgement-unused", "warning", f"{message}; it has {listed(near)}")
    return Finding("acknowledgement-unused", "note", message)


def lines_to_paste(findings: list[Finding], as_toml: bool) -> list[list[str]]:
    """Write the lines of a policy that would accept each error.

    The reason is left empty, so that the policy is refused until someone gives one.
    """
    errors = [each for each in findings if each.severity == "error" and each.code not in NEVER_FOR_EVERY_RUN]
    entries = [{"code": each.code, "field": each.field, "reason": ""} for each in errors if each.field]
    if not as_toml:
        return [["acknowledge:"] * (i == 0) + [f"  - {_quoted(entry)}"] for i, entry in enumerate(entries)]
    return [
        ["[[tool.asrun.acknowledge]]", *(f"{key} = {_quoted(value)}" for key, value in entry.items())]
        for entry in entries
    ]


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
