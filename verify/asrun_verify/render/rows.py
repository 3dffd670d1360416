"""Gives the parts of a report as plain rows of text, which every format lays out in its own way."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import filterfalse
from typing import NamedTuple

from asrun_schema.note import Adoption, Correction, Retraction
from asrun_schema.probe_evidence.experiments import Experiment
from asrun_schema.probe_evidence.rehearsal import Rehearsed
from asrun_schema.values import Content, unpack
from asrun_verify.judging.findings import why_not_confirmed
from asrun_verify.judging.replays import replay_in
from asrun_verify.notes.describe import phrase
from asrun_verify.topics.experiments.key_acts import KeyActs
from asrun_verify.topics.experiments.trials import in_note
from asrun_verify.topics.rehearsal.claims import EQUIVALENCES, claims_an_equivalence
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
RAN = "ran"
"""Stands for confirmed where a setting for speed or memory was seen to run, and no rehearsal compared its
result."""
_OUTCOMES = ("contradicted", *GAPS, "confirmed", RAN, ACTS, NOT_REACHED, "waived")
_COUNTED_AS = {ACTS: "seen to act", RAN: "seen to run"}
TEST_OUTCOMES = ("broken", "doubtful", "held", "inert", "not tested")
NOT_JUDGED = "not judged"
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
    outcome: str
    """The verdict as people read it: see `outcome_of`."""


def name_of(field: FieldReport) -> str:
    """Name a field for a list of names. A word of the command that has no flag is known by its value."""
    if not re.fullmatch(r"argument \d+", field.name):
        return field.name
    value = unpack(field.asked)
    return f"{shown(value.name if isinstance(value, Content) and value.name else value, 40)} ({field.name})"


def field_row(field: FieldReport) -> FieldRow:
    telling = [pair for pair in field.pairs if pair.verdict == field.verdict]
    seen = list(dict.fromkeys(p.observed for p in telling if not p.guard or p.verdict == "contradicted"))
    observed = why_not_confirmed(field) if field.verdict in GAPS else "; ".join(seen[-2:]) or field.waiver
    asked = "" if field.asked is None else shown(unpack(field.asked))
    return FieldRow(field.name, field.verdict, asked, observed or "", outcome_of(field))


def field_rows(fields: list[FieldReport]) -> list[FieldRow]:
    """List the contradicted fields, the user's other settings and then the defaults, each worst first.

    The defaults that merely lack evidence come last.
    """

    def order(field: FieldReport) -> tuple[int, int]:
        is_aside = field.origin == "default" and field.verdict != "contradicted"
        return is_aside + (is_aside and field.verdict in GAPS), _OUTCOMES.index(outcome_of(field))

    return [field_row(field) for field in sorted(fields, key=order)]


def main_and_other_rows(fields: list[FieldReport]) -> tuple[list[FieldRow], list[FieldRow]]:
    """Split off the rows of the libraries' defaults, and of what was not confirmed and nobody configured."""

    def is_main(field: FieldReport) -> bool:
        is_of_every_run = field.verdict == "confirmed" and field.asked is None
        return field.origin != "default" or field.verdict == "contradicted" or is_of_every_run

    return field_rows([*filter(is_main, fields)]), field_rows([*filterfalse(is_main, fields)])


def outcome_of(field: FieldReport) -> str:
    """Return a field's verdict, or `NOT_REACHED`, or `RAN` or `ACTS` where a confirmation shows only that."""
    if field.never_reached:
        return NOT_REACHED
    confirming = {pair.check for pair in field.pairs if pair.verdict == "confirmed" and not pair.guard}
    if field.verdict == "confirmed" and claims_an_equivalence(field) and confirming.isdisjoint(EQUIVALENCES):
        return RAN
    return ACTS if field.verdict == "confirmed" and confirming == {KeyActs.id} else field.verdict


def typed_by_outcome(fields: list[FieldReport]) -> dict[str, list[str]]:
    """List the name of every user-set setting under its outcome, worst first."""
    names: dict[str, list[str]] = {outcome: [] for outcome in _OUTCOMES}
    for field in fields:
        if field.origin != "default":
            names[outcome_of(field)].append(name_of(field))
    return {outcome: found for outcome, found in names.items() if found}


def outcome_counts(fields: list[FieldReport]) -> str:
    """Count the user-set settings, as in `1 contradicted, 9 confirmed, 2 waived`."""
    counts = typed_by_outcome(fields).items()
    return ", ".join(f"{len(names):,} {_COUNTED_AS.get(each, each)}" for each, names in counts)


def needing_attention(report: Results) -> list[FieldReport]:
    """List the user-set settings that are contradicted or lack evidence, unless a policy accepts that."""
    own = [each for each in report.findings if each.step is None]
    still_open = {each.field for each in own if each.severity == "error"}
    accepted = {each.field for each in own if each.acknowledged} - still_open
    typed = (field for field in report.fields if field.origin != "default" and field.name not in accepted)
    return [field for field in typed if outcome_of(field) in ("contradicted", *GAPS)]


def _attention(wanting: int, typed: int) -> str:
    if typed == 1:
        return f"your 1 setting needs {'' if wanting else 'no '}attention"
    how_many, verb = f"{wanting:,}" if wanting else "none", "need" if wanting > 1 else "needs"
    return f"{how_many} of your {typed:,} settings {verb} attention"


def headline(report: Results) -> str:
    """Write the headline, such as `2 of your 36 settings need attention`."""
    if report.mode == "replay":
        verdicts = [field.verdict for field in report.fields if field.verdict != "waived"]
        share = f"{verdicts.count('confirmed')} of {counted(len(verdicts), 'field')}"
        return f"{share} confirmed for {report.replays[0].subject}"
    if report.mode == "rehearsal":
        return rehearsed_counts(report)
    if not report.coverage.typed:
        return (
            "this step has no setting of yours" if len(report.chain) > 1 else "no setting of yours was found"
        )
    return _attention(len(needing_attention(report)), report.coverage.typed)


def counted_headline(report: Results) -> str:
    counts = "" if report.mode in ("replay", "rehearsal") else outcome_counts(report.fields)
    return headline(report) + f" ({counts})" * bool(counts)


def other_errors(report: Results) -> list[str]:
    """Count the errors, if the headline leaves out any because they are not about the user's own settings."""
    if report.mode in ("replay", "rehearsal"):
        return []
    typed = {field.name for field in needing_attention(report)}
    errors = [each for each in report.findings if each.severity == "error"]
    said = [
        f"{step.name} ({_KINDS.get(step.kind, step.kind)}) has {_errors_about(found)}"
        for step in report.chain
        if (found := [each for each in errors if each.step == step.id])
    ]
    own = [each for each in errors if each.step is None]
    has_others = any(each.field not in typed for each in own)
    return [f"the step {text}" for text in said] + [_errors_about(own)] * has_others


def _errors_about(errors: list[Finding]) -> str:
    about = dict.fromkeys(each.field or each.code for each in errors)
    return f"{counted(len(errors), 'error')}: {listed(about)}"


def summary(report: Results) -> list[str]:
    """Say what is wrong and how much was checked, in the sentences that every format shows."""
    if not report.fields:
        return []
    return [
        *other_errors(report),
        counted_headline(report),
        *report.not_checked.values(),
        *earlier_trials(report),
    ]


def rehearsed_counts(report: Results) -> str:
    """Count the tests of a rehearsal, as in `19 tests: 1 broken, 8 held, 10 not tested`."""
    counts = Counter[str](test.outcome for test in report.rehearsed)
    found = (f"{counts[each]} {each}" for each in TEST_OUTCOMES if counts[each])
    return f"{counted(len(report.rehearsed), 'test')}: {', '.join(found)}"


def replay_title(replay: ReplayReport, report: Results) -> str:
    times = (f", at {entry.note.time}" for entry in report.notes if entry.id == replay.note)
    return replay.subject + next(times, "")


def earlier_trials(report: Results) -> list[str]:
    """Say in a sentence what the rehearsal found, and each replay in the notes."""
    is_earlier = bool(report.rehearsed) and report.mode != "rehearsal"
    return [f"rehearsed with {rehearsed_counts(report)}"] * is_earlier + [
        f"replayed {replay_title(replay, report)}: " + listed(f"{f.name} {f.verdict}" for f in replay.fields)
        for replay in report.replays
        if replay.note
    ]


def caveats(report: Results) -> list[str]:
    """Say in a few words what was not checked, and how many findings a policy accepts."""
    gaps = (re.split("[:,;] ", text)[0] for text in report.not_checked.values())
    accepted = [f"{len(found):,} acknowledged"] if (found := acknowledged(report)) else []
    return [*gaps, *accepted]


def brief(report: Results) -> str:
    """Return the summary without its reasons, for a list of runs."""
    return "; ".join([counted_headline(report), *caveats(report)]) if report.fields else ""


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


def step_rows(report: Results) -> list[StepRow]:
    return list(map(_step_row, report.chain))


def _step_row(step: StepReport) -> StepRow:
    places = {"own": ", this directory", "later": ", added later", "beside": ", before this directory's run"}
    about = _KINDS.get(step.kind, step.kind) + places.get(step.place, "")
    folders = step.input_folders
    read = [f"{folders[n]}/{n}" if n in folders else n for n in step.inputs if n not in folders.values()]
    about += f"; read {listed(read)}" * bool(read)
    if step.place != "own" and (counts := outcome_counts(step.fields)):
        about += f"; settings: {counts}"
    is_checked = not step.unjudged and (step.not_recomputed or set(step.confirmed) - {"code.commit"})
    if step.errors or is_checked:
        return StepRow("fail" if step.errors else "pass", step.name, about)
    return StepRow(NOT_JUDGED, step.name, f"{about}; {step.unjudged or 'nothing in it could be checked'}")


def not_repeated(report: Results) -> str:
    """Say how many checks of the earlier steps could not be run again. It is empty if all could."""
    if not (steps := [step for step in report.chain if step.not_recomputed]):
        return ""
    checks = counted(sum(len(step.not_recomputed) for step in steps), "check")
    return (
        f"{checks} of the files in {listed(step.name for step in steps)}, which passed when those were read"
    )


def trainings_before(report: Results) -> list[StepReport]:
    """List the other trainings of the chain that have fields, the latest first."""
    others = (step for step in reversed(report.chain) if step.place != "own")
    return [step for step in others if step.kind == "training" and step.fields]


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
    elif in_note(entry, Rehearsed):
        text = "a rehearsal"
    elif tried := in_note(entry, Experiment):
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
        self.typed = self.confirmed = self.wanting = 0
        for report in reports:
            self.add(report)

    def add(self, report: Results) -> None:
        self.statuses[report.status] += 1
        self.typed += report.coverage.typed
        self.confirmed += report.coverage.confirmed
        self.wanting += len(needing_attention(report))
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
        return f"Over all runs, {_attention(self.wanting, self.typed)} ({self.confirmed:,} confirmed)"
