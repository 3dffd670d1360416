"""From verdicts to findings, and from findings to a status."""

import json
from collections.abc import Iterator
from typing import TypeVar

from asrun_schema.values import unpack
from asrun_verify.checks import find
from asrun_verify.errors import Unobserved
from asrun_verify.judging.crashes import RAISE_VARIABLE
from asrun_verify.judging.finding_codes import CODES
from asrun_verify.values.wording import counted, listed, shown
from asrun_verify.verdicts import GAPS, FieldReport, Finding, PairReport, Results, Severity

Concluded = TypeVar("Concluded", bound=Results)

_SEVERITIES: list[Severity] = ["error", "warning", "note"]
_MOST_POLICY_LINES = 8


def of_fields(fields: list[FieldReport], strict: bool) -> list[Finding]:
    findings: list[Finding] = []
    gathered = []
    for field in fields:
        if field.verdict == "contradicted":
            findings += _contradictions(field)
        elif field.never_reached and field.origin != "declared":
            continue
        elif field.verdict in GAPS and (
            field.origin == "declared" or (strict and field.origin == "captured")
        ):
            findings.append(_gap(field))
        elif field.verdict in GAPS and field.origin == "captured":
            gathered.append(field)
    return [*findings, *_warnings(fields), *_gathered(gathered)]


def _about(field: FieldReport, pair: PairReport | None, code: str, message: str, next_step: str) -> Finding:
    return Finding(
        code,
        "error",
        message,
        field.verdict,
        field.name,
        asked=f"{shown(unpack(field.asked))} ({field.source})" if field.asked is not None else field.source,
        observed=pair.observed if pair else None,
        source=(pair.source or None) if pair else None,
        next_step=next_step,
    )


def _contradictions(field: FieldReport) -> Iterator[Finding]:
    """One finding a check; of several launches, the last is reported."""
    for pair in {pair.check: pair for pair in field.pairs if pair.verdict == "contradicted"}.values():
        asked = f"configured {shown(unpack(field.asked))}, observed " if field.asked is not None else ""
        try:
            next_step = find(pair.check).next_step
        except Unobserved:
            next_step = CODES[pair.check].next_step
        yield _about(field, pair, pair.check, f"{field.name}: {asked}{pair.observed}", next_step)


def deciding_pair(field: FieldReport) -> PairReport | None:
    counted_pairs = [pair for pair in field.pairs if not pair.guard or pair.verdict == "contradicted"]
    telling = [pair for pair in counted_pairs if pair.verdict == field.verdict]
    return min(telling, key=lambda pair: pair.never_reached != field.never_reached, default=None)


def why_not_confirmed(field: FieldReport) -> str:
    if pair := deciding_pair(field):
        return pair.observed
    if field.verdict != "unpaired":
        return "none of its checks applies to this run"
    guarded = any(pair.check == "step_time" for pair in field.pairs)
    return (
        "step times cannot confirm it without a budget or a baseline" if guarded else "no check and no waiver"
    )


def _gap(field: FieldReport) -> Finding:
    message = f"{field.name} is {field.verdict}: {why_not_confirmed(field)}"
    finding = _about(field, deciding_pair(field), field.verdict, message, CODES[field.verdict].next_step)
    finding.observed = why_not_confirmed(field)
    return finding


def _warnings(fields: list[FieldReport]) -> Iterator[Finding]:
    said = set()
    for field in fields:
        for pair in field.pairs:
            if pair.warning and pair.warning not in said:
                said.add(pair.warning)
                yield Finding(
                    pair.check, "warning", f"{field.name}: {pair.warning}", field.verdict, field.name
                )


def _gathered(fields: list[FieldReport]) -> Iterator[Finding]:
    if names := [field.name for field in fields if field.verdict == "unpaired"]:
        lines = [f'{json.dumps(name)} = "REASON"' for name in names[:_MOST_POLICY_LINES]]
        next_step = "\n".join(["Pair or waive each in a policy file:", "[tool.asrun.waive]", *lines])
        message = f"{counted(len(names), 'field')} with no pair: {listed(names, _MOST_POLICY_LINES)}"
        yield Finding("unpaired", "warning", message, "unpaired", next_step=next_step, fields=names)
    if names := [field.name for field in fields if field.verdict != "unpaired"]:
        verdict = min((f.verdict for f in fields if f.verdict != "unpaired"), key=GAPS.index)
        message = f"{counted(len(names), 'field')} could not be confirmed: {listed(names, 8)}"
        yield Finding("not-confirmed", "warning", message, verdict, fields=names)


def _crashes(fields: list[FieldReport]) -> Iterator[Finding]:
    next_step = (
        f"This is a bug in asrun. Please report it, with the traceback that {RAISE_VARIABLE}=1 prints."
    )
    causes = {pair.observed: field.name for field in fields for pair in field.pairs if pair.crashed}
    for cause, name in causes.items():
        yield Finding("cannot-judge", "error", f"{name}: {cause}", "unobserved", name, next_step=next_step)


def conclude(report: Concluded) -> Concluded:
    """Order the findings, and set the status that follows from them."""
    for finding in report.findings:
        if finding.code == "unpaired" and finding.fields and report.mode == "reconstructed":
            finding.next_step = (
                "The saved files cannot show these. Train under `manifest run` to check more settings."
            )
        if finding.next_step is None and finding.code in CODES and finding.severity == "error":
            finding.next_step = CODES[finding.code].next_step
    report.findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))
    if crashes := list(_crashes(report.fields)):
        report.status = "error"
        report.findings[:0] = crashes
    elif any(finding.severity == "error" for finding in report.findings):
        report.status = "fail"
    elif any(field.verdict == "confirmed" and field.name != "code.commit" for field in report.fields):
        report.status = "pass"
    else:
        report.status = "error"
        message = "nothing could be checked: no field was confirmed, and none contradicted"
        report.findings.insert(0, Finding("nothing-checkable", "warning", message, path=report.path))
        report.findings[0].next_step = CODES["nothing-checkable"].next_step
    return report
