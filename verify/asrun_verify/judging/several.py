"""Makes one report of those of several records, for a place that holds them or lies in one."""

from collections.abc import Sequence
from typing import TypeVar

import msgspec

from asrun_verify.verdicts import Finding, Results

Chosen = TypeVar("Chosen", bound=Results)


def is_unusable(report: Results) -> bool:
    return any(finding.code == "cannot-judge" for finding in report.findings)


def most_telling(reports: list[Chosen]) -> Chosen:
    """Choose the report to show whole: one that fails, or else the worst one that judges a model."""

    def rank(report: Results) -> tuple[bool, ...]:
        has_weights = any(field.name.removeprefix("run.") == "weights" for field in report.fields)
        return report.status != "fail", not is_unusable(report), not has_weights, report.status == "pass"

    return min(reports, key=rank)


def add_others(main: Results, others: Sequence[Results], named: str) -> None:
    """Say which record was used, and give `main` the errors and the notes of the other reports."""
    if main.path != named:
        message = f"{named} has no record of its own, so the one in {main.path} was used"
        main.findings.append(Finding("record-nearby", "note", message, path=main.path))
    for other in others:
        errors = [finding for finding in other.findings if finding.severity == "error"]
        main.findings[:0] = (
            msgspec.structs.replace(f, message=f"{other.path}: {f.message}", source=other.path)
            for f in errors
        )
        main.notes += [note for note in other.notes if note.id not in {each.id for each in main.notes}]
        main.signed_by = main.signed_by or other.signed_by
        if other.mode == "recorded":
            message = f"the record in {other.path} was verified too: {other.status}"
            main.findings.append(Finding("record-nearby", "note", message, path=other.path))
        if errors:
            main.status = "error" if is_unusable(other) and main.status != "fail" else "fail"
