"""The report on one screen: problems first, then what was confirmed and what was not."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from asrun_schema.values import unpack
from asrun_verify.render import escape_controls
from asrun_verify.render.rows import field_row, measurements
from asrun_verify.values.wording import counted, duration, listed, shown
from asrun_verify.verdicts import GAPS, FieldReport, Finding, Results

Line = tuple[str, str, str]
"""A label, the label's style as rich names it, and the text after it."""

STYLES = {"error": "bold red", "warning": "yellow", "note": "cyan", "pass": "bold green", "fail": "bold red"}
_BARS = " ▁▂▃▄▅▆▇█"
LABEL_WIDTH = 14
BLANK: Line = ("", "", "")


def lines(report: Results, everything: bool = False) -> Iterator[Line]:
    for finding in report.findings:
        if finding.code != "not-confirmed":  # The last lines say it.
            yield from finding_lines(finding)
    for entry in report.notes:
        if entry.state != "standing":
            yield "note", "cyan", f"{entry.id[:12]} by {entry.note.author} was {entry.state}"
    if everything:
        yield from _every_field(report.fields)
    yield from (("measured", "bold", text) for text in measurements(report))
    yield from _step_times(report.fields)
    if report.signed_by:
        yield "signed", "green", f"every file, by key {report.signed_by[:16]}"
    yield from _summary(report)


def laid_out(given: Iterable[Line], width: int = 110) -> Iterator[Line]:
    """The lines escaped and wrapped, each label padded to its column."""
    for label, style, text in given:
        parts = textwrap.wrap(
            escape_controls(text),
            max(40, width - LABEL_WIDTH - 1),
            break_long_words=False,
            break_on_hyphens=False,
        )
        for index, part in enumerate(parts or [""]):
            yield ("" if index else label).ljust(LABEL_WIDTH) + " " if part else label, style, for_logs(part)


def for_logs(line: str) -> str:
    """GitHub Actions takes some lines of a log for commands."""
    return re.sub(r"^(?=\s*::)|(?<=##)(?=\[)", r"\\", line)


def plain(report: Results, everything: bool = False) -> str:
    return "\n".join(label + text for label, _, text in laid_out(lines(report, everything)))


def finding_lines(finding: Finding) -> Iterator[Line]:
    style = STYLES[finding.severity]
    if finding.asked is None or finding.severity != "error":
        yield finding.severity, style, f"{finding.message} [{finding.code}]"
    else:
        yield finding.verdict or finding.severity, style, f"{finding.field} [{finding.code}]"
        details = {"configured": finding.asked, "observed": finding.observed, "source": finding.source}
        yield from ((f"  {label}", "dim", text) for label, text in details.items() if text)
    for index, line in enumerate((finding.next_step or "").splitlines()):
        yield "" if index else "  next", "dim", line
    if finding.severity == "error":
        yield BLANK


def _every_field(fields: list[FieldReport]) -> Iterator[Line]:
    for field in fields:
        row = field_row(field)
        value = "" if field.asked is None else f" = {shown(unpack(field.asked), 40)}"
        yield row.verdict, "dim", f"{row.name}{value}" + (f": {row.observed}" if row.observed else "")
    yield BLANK


def _step_times(fields: list[FieldReport]) -> Iterator[Line]:
    found = {
        p.launch: p.figures["step_times"]
        for field in fields
        for p in field.pairs
        if "step_times" in p.figures
    }
    for times in found.values():
        yield "step times", "bold", _histogram(times)


def _histogram(times: dict[str, Any]) -> str:
    counts = times["histogram"]["counts"]
    bars = "".join(_BARS[-(-count * 8 // max(counts))] for count in counts)
    figures = f"n {times['n']:,}, p50 {duration(times['p50'])}, p99 {duration(times['p99'])}"
    return f"min {duration(times['min'])} |{bars}| max {duration(times['max'])}; {figures}"


def _summary(report: Results) -> Iterator[Line]:
    fields = sorted(report.fields, key=lambda field: field.origin == "default")
    if confirmed := [field.name for field in fields if field.verdict == "confirmed"]:
        yield "confirmed", "green", f"{len(confirmed)}: {listed(confirmed, 10)}"
    asked = [field for field in fields if field.origin != "default"]
    groups = {verdict: [f.name for f in asked if f.verdict == verdict] for verdict in (*GAPS, "waived")}
    if parts := [f"{verdict}: {listed(names, 6)}" for verdict, names in groups.items() if names]:
        yield "not confirmed", "yellow", "; ".join(parts)
    errors = sum(finding.severity == "error" for finding in report.findings)
    launches = f", {counted(len(report.launches), 'launch')}" if len(report.launches) > 1 else ""
    about = f" ({report.mode}{launches})" if report.fields else ""
    artifact = f", artifact {report.artifact_id[:12]}" if report.artifact_id else ""
    tally = f": {counted(errors, 'error')}" if report.status == "fail" else ""
    yield report.status.upper(), STYLES[report.status], f"{report.path}{about}{artifact}{tally}"
