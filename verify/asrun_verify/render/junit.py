"""Writes reports as JUnit XML: a suite for each run, and a case for each field and each other error."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

import msgspec

from asrun_verify.render import escape_controls
from asrun_verify.render.rows import acknowledged, details, field_rows, measurements, summary
from asrun_verify.verdicts import Finding, Results


def document(reports: list[Results]) -> str:
    root = Element("testsuites", name="manifest verify")
    root.extend([_suite(report) for report in reports])
    for element in (root, *root):
        counts = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
        element.attrib.update({name: str(len(list(element.iter(tag)))) for name, tag in counts.items()})
    indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + tostring(root, encoding="unicode")


def _suite(report: Results) -> Element:
    suite = Element("testsuite", name=escape_controls(report.path))
    properties = SubElement(suite, "properties")
    for name in ("status", "mode", "artifact_id", "manifest_digest", "signed_by"):
        if value := getattr(report, name):
            SubElement(properties, "property", name=name, value=value)
    for name, count in msgspec.to_builtins(report.coverage).items():
        SubElement(properties, "property", name=f"coverage.{name}", value=str(count))
    reasons = {finding.field: f" (acknowledged: {finding.acknowledged})" for finding in acknowledged(report)}
    errors = [f for f in report.findings if f.severity == "error" or f.code == "nothing-checkable"]
    rows = field_rows(report.fields)
    for row in rows:
        case = _case(suite, row.name)
        if own := [finding for finding in errors if finding.field == row.name]:
            _problem(case, "failure", own)
        elif row.verdict != "confirmed":
            message = f"{row.verdict}: {row.observed}{reasons.get(row.name, '')}"
            SubElement(case, "skipped", message=escape_controls(message))
        else:
            SubElement(case, "system-out").text = escape_controls(row.observed)
    names = {row.name for row in rows}
    for finding in errors:
        if finding.field not in names:
            case = _case(suite, f"{finding.code}: {finding.field or finding.path}")
            _problem(case, "error" if report.status == "error" else "failure", [finding])
    said = summary(report) + [f"{f.severity}: {f.message}" for f in report.findings if f.severity != "error"]
    if said := said + [f"measured: {text}" for text in measurements(report)]:
        SubElement(suite, "system-out").text = "\n".join(map(escape_controls, said))
    return suite


def _case(suite: Element, name: str) -> Element:
    return SubElement(suite, "testcase", classname=suite.attrib["name"], name=escape_controls(name))


def _problem(case: Element, tag: str, findings: list[Finding]) -> None:
    problem = SubElement(
        case, tag, type=escape_controls(findings[0].code), message=escape_controls(findings[0].message)
    )
    problem.text = "\n".join(escape_controls(line) for finding in findings for line in details(finding))
