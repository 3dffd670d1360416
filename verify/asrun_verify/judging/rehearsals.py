"""Applies the tests of `manifest rehearse` to the verdicts: those in the record, and those in notes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal

from asrun_schema.manifest import Field, Source, Unpaired
from asrun_schema.probe_evidence.rehearsal import Rehearsed
from asrun_verify.checks import find
from asrun_verify.context.meaning import meant_by
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import Unobserved
from asrun_verify.judging import judge
from asrun_verify.topics.experiments.trials import in_notes, in_record
from asrun_verify.topics.rehearsal.claims import turns_on
from asrun_verify.topics.rehearsal.measures import RehearsalCheck
from asrun_verify.verdicts import FieldReport, Finding, PairReport, RehearsedTest, Results

Cited = tuple[Rehearsed, str]


def apply_rehearsals(report: Results, launch: LaunchContext) -> list[Finding]:
    """Add a launch's rehearsal to its report, and return the warnings. A later note outranks the record."""
    recorded = [(each, "a rehearsal before the launch") for each in in_record(launch, Rehearsed)]
    noted = [(each, f"a rehearsal in {note}") for each, note in in_notes(report, Rehearsed)]
    # A note is not sealed, so it takes no error away.
    return judge_rehearsal(report, launch, recorded) + judge_rehearsal(report, launch, noted)


def judge_rehearsal(report: Results, launch: LaunchContext, cited: Iterable[Cited]) -> list[Finding]:
    """Judge each test, add it to the field that it concerns, and return the warnings."""
    launch.facts[Rehearsed] = results = {result.test: (result, source) for result, source in cited}
    warnings: list[Finding] = []
    for result, _ in results.values():
        for check in _check_of(result):
            asked = concerned_field(check, result, launch.fields)
            if pair := judge.judge_pair(check, asked, launch):
                warnings += _add(report, asked, check, result, pair)
    failed: dict[str | None, list[str]] = {}
    for result in (result for result, _ in results.values() if result.failed):
        failed.setdefault(result.skipped, []).append(result.test)
    messages = (f"{', '.join(tests)} could not be rehearsed: {cause}" for cause, tests in failed.items())
    return warnings + [Finding("not-rehearsed", "warning", message) for message in messages]


def _check_of(result: Rehearsed) -> Iterator[RehearsalCheck]:
    """Yield the test's check, unless only a later release knows it."""
    with suppress(Unobserved):
        if isinstance(check := find(result.test)(), RehearsalCheck):
            yield check


def concerned_field(check: RehearsalCheck, result: Rehearsed, fields: list[Field]) -> Field:
    """Choose the key that the test changed, or a setting of the user's that it concerns, or else a
    default."""
    typed = [field for field in fields if field.origin != "default" and turns_on(meant_by(field))]
    candidates = [
        *(field for field in fields if field.name == result.key),
        *(field for setting in check.settings for field in typed if field.setting == setting),
        *(field for field in fields if field.setting == check.otherwise and field.origin == "default"),
    ]
    default = Field(
        check.otherwise, None, "default", Source("checked by default"), Unpaired(), check.otherwise
    )
    return next(iter(candidates), default)


def _add(
    report: Results, asked: Field, check: RehearsalCheck, result: Rehearsed, pair: PairReport
) -> Iterator[Finding]:
    """Put one judged test in the report. A pass confirms nothing that its field's own pairs do not."""
    is_warning = pair.verdict == "contradicted" and not (check.is_error and not result.may_be_meant)
    report.rehearsed[:] = [
        each for each in report.rehearsed if each.check != check.id or each.outcome == "broken"
    ]
    report.rehearsed.append(RehearsedTest(check.id, asked.name, _outcome(pair, is_warning), pair.observed))
    # Only the saved files can speak for the weights.
    if pair.verdict != "contradicted" and (pair.verdict != "confirmed" or asked.setting == "weights"):
        return
    field = next((each for each in report.fields if each.name == asked.name), None)
    if field is None:
        field = FieldReport(
            asked.name, "unpaired", asked.origin, asked.value, asked.source.where, asked.setting
        )
        report.fields.append(field)
    pair.guard = not (check.is_equivalence and asked.origin != "default") and report.mode != "rehearsal"
    field.pairs.append(pair)
    if is_warning:
        message = f"{field.name}: {pair.observed}"
        yield Finding(check.id, "warning", message, "contradicted", field.name, next_step=check.next_step)
        pair.verdict = "unobserved"
    if pair.verdict == "contradicted":
        field.verdict, field.never_reached = "contradicted", False
    elif report.mode == "rehearsal":
        field.verdict = judge.worst(each.verdict for each in field.pairs)
    elif is_warning and not pair.guard and field.verdict == "confirmed":
        field.verdict = "unobserved"


def _outcome(
    pair: PairReport, is_warning: bool
) -> Literal["broken", "doubtful", "held", "inert", "not tested"]:
    if pair.verdict == "contradicted":
        return "doubtful" if is_warning else "broken"
    if pair.verdict == "confirmed":
        return "held"
    return "inert" if pair.verdict == "inert" else "not tested"
