"""Gives the parts of a report as plain rows of text, which every format lays out in its own way."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from asrun_schema.note import Adoption, Correction, Retraction
from asrun_schema.values import unpack
from asrun_verify.judging.findings import why_not_confirmed
from asrun_verify.judging.replays import replay_in
from asrun_verify.notes.describe import phrase
from asrun_verify.topics.experiments.key_acts import KeyActs
from asrun_verify.topics.experiments.trials import in_note
from asrun_verify.values.wording import counted, listed, shown
from asrun_verify.verdicts import (
    GAPS,
    WORST_FIRST,
    FieldReport,
    Finding,
    NoteReport,
    ReplayReport,
    Results,
    Status,
    StepReport,
    Verdict,
)

NOT_REACHED = "not reached"
ACTS = "acts"
"""Stands for confirmed where only an experiment showed it, which does not show that the key acts rightly."""
HOW_TO_ACKNOWLEDGE = "If an error is meant, add it with a reason to the policy (pyproject.toml, or --policy):"
_KINDS = {
    "data": "prepared data",
    "gguf": "conversion to GGUF",
    "other": "a step with no training",
    "unrecorded": "not recorded",
}


class FieldRow(NamedTuple):
    name: str
    verdict: Verdict
    asked: str
    observed: str


def field_row(field: FieldReport) -> FieldRow:
    telling = [pair for pair in field.pairs if pair.verdict == field.verdict]
    seen = list(dict.fromkeys(p.observed for p in telling if not p.guard or p.verdict == "contradicted"))
    observed = why_not_confirmed(field) if field.verdict in GAPS else "; ".join(seen[-2:]) or field.waiver
    asked = "" if field.asked is None else shown(unpack(field.asked))
    return FieldRow(field.name, field.verdict, asked, observed or "")


def field_rows(report: Results) -> list[FieldRow]:
    """List the fields worst first, but with the defaults that merely lack evidence at the end."""

    def order(field: FieldReport) -> tuple[bool, int]:
        return field.origin == "default" and field.verdict in GAPS, WORST_FIRST.index(field.verdict)

    return [field_row(field) for field in sorted(report.fields, key=order)]


def outcome_of(field: FieldReport) -> str:
    """Return a field's verdict, or `ACTS` if nothing but an experiment confirms it."""
    confirming = {pair.check for pair in field.pairs if pair.verdict == "confirmed" and not pair.guard}
    return ACTS if field.verdict == "confirmed" and confirming == {KeyActs.id} else field.verdict


def typed_by_outcome(report: Results) -> dict[str, list[str]]:
    """List the name of every user-set setting under its verdict, `ACTS` or `NOT_REACHED`.

    The confirmed come first.
    """
    outcomes = ("confirmed", ACTS, "contradicted", *GAPS, NOT_REACHED, "waived")
    names: dict[str, list[str]] = {outcome: [] for outcome in outcomes}
    for field in report.fields:
        if field.origin != "default":
            names[NOT_REACHED if field.never_reached else outcome_of(field)].append(field.name)
    return {outcome: found for outcome, found in names.items() if found}


def headline(report: Results) -> str:
    """Write the headline, such as `31 of your 36 settings confirmed`."""
    if report.mode == "replay":
        verdicts = [field.verdict for field in report.fields if field.verdict != "waived"]
        share = f"{verdicts.count('confirmed')} of {counted(len(verdicts), 'field')}"
        return f"{share} confirmed for {report.replays[0].subject}"
    typed, confirmed = report.coverage.typed, report.coverage.confirmed
    acting = len(typed_by_outcome(report).get(ACTS, []))
    return (
        f"{confirmed - acting:,} of your {counted(typed, 'setting')} confirmed"
        + f", and {acting:,} seen to act" * bool(acting)
        if typed
        else "no setting of yours was found"
    )


def summary(report: Results) -> list[str]:
    """Say how much was checked, in the sentences that every format shows."""
    if not report.fields:
        return []
    rest = [
        f"{len(names):,} {kind}"
        for kind, names in typed_by_outcome(report).items()
        if kind not in ("confirmed", ACTS)
    ]
    return [
        headline(report) + (f" ({', '.join(rest)})" if rest else ""),
        *report.not_checked.values(),
        *earlier_replays(report),
    ]


def replay_title(replay: ReplayReport, report: Results) -> str:
    times = (f", at {entry.note.time}" for entry in report.notes if entry.id == replay.note)
    return replay.subject + next(times, "")


def earlier_replays(report: Results) -> list[str]:
    """Say in a sentence what each replay in the notes found."""
    return [
        f"replayed {replay_title(replay, report)}: " + listed(f"{f.name} {f.verdict}" for f in replay.fields)
        for replay in report.replays
        if replay.note
    ]


def brief(report: Results) -> str:
    """Return the summary without its reasons, for a list of runs."""
    gaps = (re.split("[:,;] ", text)[0] for text in report.not_checked.values())
    accepted = [f"{len(found):,} acknowledged"] if (found := acknowledged(report)) else []
    return "; ".join([headline(report), *gaps, *accepted]) if report.fields else ""


def acknowledged(report: Results) -> list[Finding]:
    return [finding for finding in report.findings if finding.acknowledged]


def measurements(report: Results) -> list[str]:
    """List the measured figures. Each is shown with its corpus, whatever its verdict."""
    pairs = [(field, pair) for field in report.fields for pair in field.pairs]
    found = (f"{f.name} ({f.verdict}): {p.observed}" for f, p in pairs if "measurement" in p.figures)
    return list(dict.fromkeys(found))


class StepRow(NamedTuple):
    status: str
    name: str
    about: str
    gap: str


def step_rows(report: Results) -> list[StepRow]:
    return list(map(_step_row, report.chain))


def _step_row(step: StepReport) -> StepRow:
    places = {"own": ", this directory", "later": ", added later", "beside": ", before this directory's run"}
    about = _KINDS.get(step.kind, step.kind) + places.get(step.place, "")
    about += f"; {step.coverage.confirmed:,} of {counted(step.coverage.typed, 'setting')} confirmed" * bool(
        step.coverage.typed
    )
    about += f"; read {listed(step.inputs)}" * bool(step.inputs)
    gap = f"not recomputed without its files: {', '.join(step.not_recomputed)}" * bool(step.not_recomputed)
    is_checked = not step.unjudged and (step.not_recomputed or set(step.confirmed) - {"code.commit"})
    status = "fail" if step.errors else "pass" if is_checked else "unchecked"
    return StepRow(status, step.name, about, gap)


def details(finding: Finding) -> Iterator[str]:
    yield finding.message
    if finding.source:
        yield f"Source: {finding.source}"
    if finding.next_step:
        yield from f"Next: {finding.next_step}".splitlines()


def says(entry: NoteReport) -> str:
    """Return what a note says, on one line."""
    statement = entry.note.statement
    if isinstance(statement, Correction):
        text = f"corrects {', '.join(statement.fields)}; {phrase(statement, statement.fields)}"
    elif isinstance(statement, Retraction):
        text = f"retracts {statement.note[:12]}: {statement.reason}"
    elif isinstance(statement, Adoption):
        seal = statement.manifest.seal
        text = f"reconstructed manifest, sealing {counted(len(seal.files) if seal else 0, 'file')}"
    elif replay := replay_in(entry):
        text = f"a replay of {replay.subject}"
    elif tried := in_note(entry):
        text = f"experiments on {listed(dict.fromkeys(each.key for each in tried), 12)}"
    else:
        text = f"measures {listed(field.name for field in statement.manifest.fields)}"
    replaced = listed(note_id[:12] for note_id in entry.note.supersedes)
    return text + (f" (supersedes {replaced})" if replaced else "")


def byline(entry: NoteReport) -> str:
    signed = {None: "", True: ", signed", False: ", not signed"}[entry.signed]
    return f"{entry.note.author}, {entry.note.time}{signed}"


class Tally:
    """Counts many runs by status, and by field and verdict."""

    def __init__(self, reports: tuple[Results, ...] | list[Results] = ()) -> None:
        self.statuses: Counter[Status] = Counter()
        self.fields: dict[str, Counter[Verdict]] = {}
        self.typed = self.confirmed = 0
        for report in reports:
            self.add(report)

    def add(self, report: Results) -> None:
        self.statuses[report.status] += 1
        self.typed += report.coverage.typed
        self.confirmed += report.coverage.confirmed
        for field in report.fields:
            self.fields.setdefault(field.name, Counter())[field.verdict] += 1

    @property
    def status(self) -> Status:
        return "fail" if self.statuses["fail"] else "error" if self.statuses["error"] else "pass"

    def table(self) -> list[list[str]]:
        """Return a header, and then a row for each field, the most contradicted first."""
        verdicts = [verdict for verdict in WORST_FIRST if any(c[verdict] for c in self.fields.values())]
        names = sorted(self.fields, key=lambda name: (-self.fields[name]["contradicted"], name))
        rows = [[name, *(str(self.fields[name][verdict] or "-") for verdict in verdicts)] for name in names]
        return [["field", *verdicts], *rows] if rows else []

    def summary(self) -> str:
        counts = self.statuses
        runs = counted(counts.total(), "run")
        return f"{runs}: {counts['pass']:,} pass, {counts['fail']:,} fail, {counts['error']:,} not judged"

    def coverage(self) -> str:
        return f"{self.confirmed:,} of your {counted(self.typed, 'setting')} confirmed, over all runs"
