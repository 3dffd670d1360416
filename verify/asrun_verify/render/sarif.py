"""Writes reports as SARIF 2.1.0, which code-scanning dashboards read."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from asrun_schema.manifest import MANIFEST_PATH
from asrun_verify.checks import find
from asrun_verify.errors import Unobserved
from asrun_verify.judging.finding_codes import CODES
from asrun_verify.render import as_json, escape_controls
from asrun_verify.render.rows import details, measurements, summary
from asrun_verify.storage.tree import is_url
from asrun_verify.verdicts import Finding, Results

_MEASUREMENT = "measurement"
_ABOUT_A_SEALED_FILE = ("file-", "evidence-", "manifest-")


def document(reports: list[Results]) -> str:
    results = [_result(finding, report) for report in reports for finding in _findings(report)]
    rules = [_rule(code) for code in sorted({result["ruleId"] for result in results})]
    keys = ("path", "status", "mode", "artifact_id", "signed_by", "coverage", "not_checked")
    invocation = {
        "executionSuccessful": all(report.status != "error" for report in reports),
        "toolExecutionNotifications": [
            {"level": "note", "message": {"text": _literal(f"{report.path}: {text}")}}
            for report in reports
            for text in summary(report)
        ],
    }
    run = {
        "tool": {"driver": {"name": "asrun", "rules": rules}},
        "invocations": [invocation],
        "results": results,
        "properties": {"reports": [{key: getattr(report, key) for key in keys} for report in reports]},
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return as_json({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=1)


def _findings(report: Results) -> Iterator[Finding]:
    yield from report.findings
    yield from (Finding(_MEASUREMENT, "note", text, path=text) for text in measurements(report))


def _rule(code: str) -> dict[str, Any]:
    try:
        meaning, next_step = CODES.get(code) or (find(code).rules_out, find(code).next_step)
    except Unobserved:
        return {"id": code}
    return {"id": code, "shortDescription": {"text": meaning}, "help": {"text": next_step}}


def _result(finding: Finding, report: Results) -> dict[str, Any]:
    location: dict[str, Any] = {
        "physicalLocation": {"artifactLocation": {"uri": _uri(finding, report)}, "region": {"startLine": 1}}
    }
    if finding.field:
        location["logicalLocations"] = [{"name": escape_controls(finding.field), "kind": "member"}]
    about = finding.message if finding.code == "acknowledgement-unused" else finding.path
    identity = repr((report.path, finding.code, finding.field, about))
    result = {
        "ruleId": finding.code,
        "level": finding.severity,
        "message": {"text": "\n".join(map(_literal, details(finding)))},
        "locations": [location],
        "partialFingerprints": {"asrun/v1": hashlib.sha256(identity.encode()).hexdigest()},
        "properties": {"verdict": finding.verdict, "fields": finding.fields, "paths": finding.paths},
    }
    if finding.acknowledged:
        result["suppressions"] = [
            {"kind": "external", "justification": escape_controls(finding.acknowledged)}
        ]
    return result


def _literal(text: str) -> str:
    """Escape a text for a SARIF message, in which brackets make links and braces make placeholders."""
    return re.sub(r"[\[\]\\]", r"\\\g<0>", escape_controls(text)).replace("{", "{{").replace("}", "}}")


def _uri(finding: Finding, report: Results) -> str:
    inner = finding.path if finding.code.startswith(_ABOUT_A_SEALED_FILE) else None
    inner = inner or (MANIFEST_PATH if report.mode == "recorded" else "")
    if is_url(report.path):
        return quote(f"{report.path.rstrip('/')}/{inner}".rstrip("/"), safe="/:@", errors="replace")
    path = Path(report.path, inner)
    return path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
