"""Lays out the report on one screen: problems first, then what was confirmed and what was not."""

import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from asrun_schema.values import unpack
from asrun_verify.judging.replays import replay_in
from asrun_verify.render import escape_controls
from asrun_verify.render.rows import (
    ACTS,
    HOW_TO_ACKNOWLEDGE,
    NOT_REACHED,
    RAN,
    TEST_OUTCOMES,
    acknowledged,
    counted_headline,
    field_row,
    measurements,
    needing_attention,
    not_repeated,
    other_errors,
    outcome_of,
    rehearsed_counts,
    replay_title,
    step_rows,
    typed_by_outcome,
)
from asrun_verify.values.wording import counted, duration, listed, shown
from asrun_verify.verdicts import GAPS, FieldReport, Finding, Results

Line = tuple[str, str, str]
"""A label, the label's style as rich names it, and the text after it."""

STYLES = {"error": "bold red", "warning": "yellow", "note": "cyan", "pass": "bold green", "fail": "bold red"}
_OUTCOME_STYLES = {
    "confirmed": "green",
    ACTS: "cyan",
    RAN: "cyan",
    "held": "green",
    "broken": "red",
    "not tested": "dim",
    "contradicted": "red",
    NOT_REACHED: "dim",
    "waived": "dim",
}
_BARS = " ▁▂▃▄▅▆▇█"
LABEL_WIDTH = 14
BLANK: Line = ("", "", "")
_MOST_TO_PASTE = 4


class Verbatim(str):
    """Marks text to be copied, which is never wrapped."""


def lines(report: Results, everything: bool = False) -> Iterator[Line]:
    errors = [finding for finding in report.findings if finding.severity == "error"]
    yield from (line for finding in errors for line in finding_lines(finding))
    yield from _to_acknowledge(report.to_acknowledge)
    for finding in report.findings:
        if finding.code == "unpaired" and finding.fields and report.mode != "preflight":
            message = f"{counted(len(finding.fields), 'setting')} with no pair, named below"
            yield from finding_lines(msgspec.structs.replace(finding, message=message))
        elif finding.severity != "error" and finding.code != "not-confirmed":  # The summary says it.
            yield from finding_lines(finding)
    for entry in report.notes:
        if entry.state != "standing" and not (entry.state == "superseded" and replay_in(entry)):
            yield "note", "cyan", f"{entry.id[:12]} by {entry.note.author} was {entry.state}"
    if everything and report.mode != "rehearsal":
        said = {finding.field for finding in errors if report.mode == "preflight"}
        yield from _every_field([field for field in report.fields if field.name not in said])
    yield from (("measured", "bold", text) for text in measurements(report))
    yield from _update_kept(report.fields)
    yield from _step_times(report.fields)
    if report.signed_by:
        yield "signed", "green", f"every file, by key {report.signed_by[:16]}"
    yield from _rehearsal(report, everything)
    yield from _replays(report)
    yield from _chain(report, everything)
    yield from _summary(report, everything)


def of_one_command(reports: Sequence[Results]) -> Iterator[Line]:
    """Give the reports of all the folders that one command sealed, and say only once what they share.

    The last one is given whole. Every folder ends with a verdict of its own.
    """
    *others, main = reports
    said = {(finding.code, finding.message) for finding in main.findings}
    yield from lines(msgspec.structs.replace(main, other_folders=[]))
    for report in reversed(others):
        own = [finding for finding in report.findings if (finding.code, finding.message) not in said]
        yield from [BLANK] if own else []
        yield from (line for finding in own for line in finding_lines(finding))
        gaps = (text for text in report.not_checked.values() if text not in main.not_checked.values())
        yield from (("not checked", "yellow", text) for text in gaps)
        yield _verdict(report)


def laid_out(given: Iterable[Line], width: int = 110) -> Iterator[Line]:
    """Return the lines escaped and wrapped, each label padded to its column."""
    for label, style, text in given:
        parts = textwrap.wrap(
            escape_controls(text),
            sys.maxsize if isinstance(text, Verbatim) else max(40, width - LABEL_WIDTH - 1),
            break_long_words=False,
            break_on_hyphens=False,
        )
        for index, part in enumerate(parts or [""]):
            yield ("" if index else label).ljust(LABEL_WIDTH) + " " if part else label, style, for_logs(part)


def for_logs(line: str) -> str:
    """Escape a line that GitHub Actions would take for a command."""
    return re.sub(r"^(?=\s*::)|(?<=##)(?=\[)", r"\\", line)


def plain(report: Results, everything: bool = False) -> str:
    return "\n".join(label + text for label, _, text in laid_out(lines(report, everything)))


def finding_lines(finding: Finding) -> Iterator[Line]:
    style = STYLES[finding.severity]
    if finding.acknowledged:
        yield (
            "acknowledged",
            style,
            f"{finding.message.replace('(acknowledged: ', '(reason: ')} [{finding.code}]",
        )
    elif finding.asked is None or finding.severity != "error":
        yield finding.severity, style, f"{finding.message} [{finding.code}]"
    else:
        yield finding.verdict or finding.severity, style, f"{finding.field} [{finding.code}]"
        details = {"configured": finding.asked, "observed": finding.observed, "source": finding.source}
        yield from ((f"  {label}", "dim", text) for label, text in details.items() if text)
    for index, line in enumerate((finding.next_step or "").splitlines()):
        yield ("", "dim", Verbatim(line)) if index else ("  next", "dim", line)
    if finding.severity == "error":
        yield BLANK


def _to_acknowledge(entries: list[list[str]]) -> Iterator[Line]:
    if not entries:
        return
    yield "to accept", "dim", HOW_TO_ACKNOWLEDGE
    yield from (("", "", Verbatim(line)) for entry in entries[:_MOST_TO_PASTE] for line in entry)
    if rest := entries[_MOST_TO_PASTE:]:
        yield "", "", f"# Likewise for {counted(len(rest), 'other error')}, by the code in brackets."
    yield BLANK


def _every_field(fields: list[FieldReport]) -> Iterator[Line]:
    for field in fields:
        row = field_row(field)
        value = "" if field.asked is None else f" = {shown(unpack(field.asked), 40)}"
        yield outcome_of(field), "dim", f"{row.name}{value}" + (f": {row.observed}" if row.observed else "")
    yield BLANK


def _update_kept(fields: list[FieldReport]) -> Iterator[Line]:
    """Say how much of the update a merge, a cast or a quantisation kept, in the file that kept least."""
    pairs = (pair for field in fields for pair in field.pairs if pair.verdict == "confirmed")
    if shares := [pair.figures["update_kept"] for pair in pairs if "update_kept" in pair.figures]:
        yield "update kept", "bold", f"{min(shares):.0%} of the training's update survived rounding"


def _step_times(fields: list[FieldReport]) -> Iterator[Line]:
    found = {
        p.launch: p.figures["step_times"]
        for field in fields
        for p in field.pairs
        if "step_times" in p.figures
    }
    for launch, times in found.items():
        yield "step times", "bold", _histogram(times) + f"; launch {launch}" * (len(found) > 1)


def _histogram(times: dict[str, Any]) -> str:
    counts = times["histogram"]["counts"]
    bars = "".join(_BARS[-(-count * 8 // max(counts))] for count in counts)
    figures = f"n {times['n']:,}, p50 {duration(times['p50'])}, p99 {duration(times['p99'])}"
    return f"min {duration(times['min'])} |{bars}| max {duration(times['max'])}; {figures}"


def _coverage(report: Results, everything: bool) -> Iterator[Line]:
    """Lay out how much was checked. Every user-set setting is named, however many there are."""
    unexplained = any(finding.code == "not-confirmed" for finding in report.findings) and not everything
    if not needing_attention(report):  # Otherwise a run that fails would end on words of reassurance.
        yield from (("to fix", STYLES["error"], text) for text in other_errors(report))
    yield "settings", "bold", counted_headline(report) + "; --all says why" * unexplained
    for outcome, names in typed_by_outcome(report.fields).items():
        label = f"  {outcome}" if len(outcome) <= LABEL_WIDTH - 2 else outcome
        yield label, _OUTCOME_STYLES.get(outcome, "yellow"), ", ".join(names)
        if outcome == RAN and not report.rehearsed:
            yield "", "", "(`manifest rehearse` tests whether that changes the result)"
    # What every run asks without saying has no value, and comes before the libraries' defaults.
    defaults = sorted((f for f in report.fields if f.origin == "default"), key=lambda f: f.asked is not None)
    if confirmed := [field.name for field in defaults if field.verdict == "confirmed"]:
        yield "also confirmed", "green", listed(confirmed, 8)
    yield from (("not checked", "yellow", text) for text in report.not_checked.values())


def _rehearsal(report: Results, everything: bool) -> Iterator[Line]:
    """Lay out the tests of a rehearsal. Those that did not hold have a finding already."""
    if not report.rehearsed:
        return
    has_more = not everything and any(test.outcome == "not tested" for test in report.rehearsed)
    yield "rehearsed", "bold", rehearsed_counts(report) + "; --all says why" * has_more
    for test in sorted(report.rehearsed, key=lambda test: TEST_OUTCOMES.index(test.outcome)):
        is_said = test.outcome in ("broken", "doubtful")
        if everything or (report.mode == "rehearsal" and test.outcome != "not tested"):
            text = test.check if is_said else f"{test.check}: {test.observed}"
            yield f"  {test.outcome}", _OUTCOME_STYLES.get(test.outcome, "yellow"), text


def _replays(report: Results) -> Iterator[Line]:
    """Lay out each replay. What was not confirmed has a finding, unless the replay is an earlier one."""
    for replay in report.replays:
        yield "replayed", "bold", replay_title(replay, report)
        for row in map(field_row, replay.fields):
            is_said = row.verdict == "contradicted" or (row.verdict in GAPS and replay.note is None)
            style = _OUTCOME_STYLES.get(row.verdict, "yellow")
            yield (
                f"  {row.verdict}"[-LABEL_WIDTH:],
                style,
                row.name if is_said else f"{row.name}: {row.observed}",
            )


def _chain(report: Results, everything: bool) -> Iterator[Line]:
    if len(report.chain) > 1:
        yield "chain", "bold", f"{counted(len(report.chain), 'step')}, oldest first"
        for (status, name, about), step in zip(step_rows(report), report.chain, strict=True):
            yield f"  {status}", STYLES.get(status, "yellow"), f"{name}: {about}"
            if everything and step.place != "own":
                for outcome, names in typed_by_outcome(step.fields).items():
                    yield "", "", f"{outcome}: {', '.join(names)}"
                yield from [("", "", f"not repeated: {', '.join(step.not_recomputed)}")] * bool(
                    step.not_recomputed
                )
        if said := not_repeated(report):
            yield "not repeated", "dim", said


def _summary(report: Results, everything: bool) -> Iterator[Line]:
    if report.fields and report.mode not in ("preflight", "rehearsal", "replay"):  # Those have named each.
        yield from _coverage(report, everything)
    if report.other_folders:
        yield "also saved in", "bold", f"{listed(report.other_folders, 8)}; each has a verdict of its own"
    yield _verdict(report)


def _verdict(report: Results) -> Line:
    errors = sum(finding.severity == "error" for finding in report.findings)
    launches = f", {counted(len(report.launches), 'launch')}" if len(report.launches) > 1 else ""
    about = f" ({report.mode}{launches})" if report.fields else ""
    artifact = f", artifact {report.artifact_id[:12]}" if report.artifact_id else ""
    counts = [counted(errors, "error")] if report.status == "fail" else []
    counts += [f"{len(found):,} acknowledged"] if (found := acknowledged(report)) else []
    tally = f": {', '.join(counts)}" if counts else ""
    return report.status.upper(), STYLES[report.status], f"{report.path}{about}{artifact}{tally}"
