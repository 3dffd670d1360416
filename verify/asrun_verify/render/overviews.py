"""Lays out a list of notes, and the results of many runs, as lines for the terminal."""

from collections.abc import Iterator

from asrun_verify.notes.lookup import History
from asrun_verify.render import escape_controls
from asrun_verify.render.rows import Tally, brief, byline, says
from asrun_verify.render.text import BLANK, STYLES, Line, Verbatim, finding_lines, for_logs
from asrun_verify.values.wording import counted, listed
from asrun_verify.verdicts import Results


def history_lines(artifact_id: str, history: History) -> Iterator[Line]:
    for entry in [*history.others, *history.notes]:
        bound = entry.note.artifact_id
        earlier = "other content in this place" if entry in history.others else "an earlier state"
        about = "" if bound == artifact_id else f", on {earlier} ({bound[:12]})"
        yield entry.id[:12], "bold", f"{entry.state}; {byline(entry)}{about}"
        yield from [("", "", says(entry)), BLANK]
    for finding in history.findings:
        yield from finding_lines(finding)
    yield "artifact", "bold", f"{artifact_id}: {counted(len(history.notes), 'note')}"


def run_line(report: Results) -> Line:
    errors = [finding for finding in report.findings if finding.severity == "error"]
    causes = listed(dict.fromkeys(finding.field or finding.code for finding in errors))
    if report.status == "error":
        causes = report.findings[0].message.removeprefix(f"{report.path}: ")
    causes = causes or ("large files unread (--quick)" if report.skipped else "")
    text = report.path + (f": {causes}" if causes else "") + (f" ({brief(report)})" if report.fields else "")
    return report.status.upper(), STYLES[report.status], Verbatim(text)


def fleet_table(tally: Tally) -> str:
    rows = [[escape_controls(cell) for cell in row] for row in tally.table()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        for_logs("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])) for row in rows
    ]
    return "\n".join(["", *lines, "", tally.coverage(), tally.summary()])
