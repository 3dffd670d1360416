"""Turns verdicts into findings, and findings into a status."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from asrun_schema.values import unpack
from asrun_verify.checks import find
from asrun_verify.errors import Unobserved
from asrun_verify.judging.crashes import RAISE_VARIABLE
from asrun_verify.judging.finding_codes import CODES
from asrun_verify.judging.gathering import gathered
from asrun_verify.record.evidence import LaunchRecord
from asrun_verify.record.failures import describe_failures
from asrun_verify.values.wording import listed, shown
from asrun_verify.verdicts import GAPS, Coverage, FieldReport, Finding, PairReport, Results, Severity

Concluded = TypeVar("Concluded", bound=Results)

_SEVERITIES: list[Severity] = ["error", "warning", "note"]
UNCHECKED_ANCESTOR = "ancestor-unchecked"
_OF_THE_SETUP = ("config_kept", "vocabulary_kept", "tokenization_kept", "end_tokens_kept", "template_kept")
_OF_ANY_MODEL = ("loss", "dtype")


def of_fields(fields: list[FieldReport], strict: bool) -> list[Finding]:
    """Make the findings about these fields.

    Each is about one field, so that a policy can acknowledge it. `conclude` gathers them.
    """
    findings: list[Finding] = []
    for field in fields:
        if field.verdict == "contradicted":
            findings += _contradictions(field)
        elif field.verdict in GAPS and field.origin == "declared":
            findings.append(_gap(field, "error"))
        elif field.verdict in GAPS and field.origin == "captured" and not field.never_reached:
            findings.append(_gap(field, "error" if strict else "warning"))
    return [*findings, *_warnings(fields)]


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
    """Make one finding for each check that contradicts a field. Of several launches, the last is reported."""
    for pair in {pair.check: pair for pair in field.pairs if pair.verdict == "contradicted"}.values():
        asked = f"configured {shown(unpack(field.asked))}, observed " if field.asked is not None else ""
        try:
            next_step = pair.next_step or find(pair.check).next_step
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


def _gap(field: FieldReport, severity: Severity) -> Finding:
    message = f"{field.name} is {field.verdict}: {why_not_confirmed(field)}"
    finding = _about(field, deciding_pair(field), field.verdict, message, CODES[field.verdict].next_step)
    finding.severity, finding.observed = severity, why_not_confirmed(field)
    return finding


def _warnings(fields: list[FieldReport]) -> Iterator[Finding]:
    """Make a finding of each warning, unless an error on the same field says just that."""
    for field in fields:
        said = {pair.observed for pair in field.pairs if pair.verdict == "contradicted"}
        checks = {
            pair.warning: pair.check for pair in reversed(field.pairs) if pair.warning not in {None, *said}
        }
        for warning, check in reversed(checks.items()):
            yield Finding(check, "warning", f"{field.name}: {warning}", field.verdict, field.name)


def recorder_failures(records: Iterable[LaunchRecord], strict: bool) -> list[Finding]:
    """Report every failure of the recorder, whether or not a check missed the evidence that it cost."""
    messages = dict.fromkeys(message for record in records for message in describe_failures(record))
    return [Finding("recorder-failed", "error" if strict else "warning", message) for message in messages]


def crashes(fields: list[FieldReport]) -> Iterator[Finding]:
    next_step = (
        f"This is a bug in asrun. Please report it, with the traceback that {RAISE_VARIABLE}=1 prints."
    )
    causes = {pair.observed: field.name for field in fields for pair in field.pairs if pair.crashed}
    for cause, name in causes.items():
        yield Finding("cannot-judge", "error", f"{name}: {cause}", "unobserved", name, next_step=next_step)


def conclude(report: Concluded) -> Concluded:
    """Gather and order the findings, and set the status that follows from them."""
    report.coverage = Coverage.of(report.fields)
    for step in report.chain:
        about = None if step.place == "own" else step.id
        step.errors = sum(each.severity == "error" and each.step == about for each in report.findings)
    trains = all(step.kind == "training" for step in report.chain if step.place == "own")
    report.findings = gathered(report.findings, report.mode != "reconstructed", trains)
    for finding in report.findings:
        if finding.next_step is None and finding.code in CODES and finding.severity == "error":
            finding.next_step = CODES[finding.code].next_step
    report.findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))
    if crashed := list(crashes(report.fields)):
        report.status = "error"
        report.findings[:0] = crashed
    elif any(finding.severity == "error" for finding in report.findings):
        report.status = "fail"
    elif nothing := too_little(report):
        report.status = "error"
        report.findings.insert(0, nothing)
    elif any(each.code == UNCHECKED_ANCESTOR and not each.acknowledged for each in report.findings):
        report.status = "error"
    else:
        report.status = "pass"
    return report


def _is_the_dtype_of_a_step(field: FieldReport) -> bool:
    """Tell whether a field is a step's `--dtype`, which wrong weights would have too.

    Unlike a training's keys, those of a step stand for no setting.
    """
    is_of_a_step = field.origin == "captured" and field.setting is None
    return is_of_a_step and [pair.check for pair in field.pairs] == ["tensor_dtype"]


def too_little(report: Results) -> Finding | None:
    """Return the finding that a pass would mean nothing, or None if something was confirmed."""
    if any(step.place == "own" and step.weights_gap and not step.unjudged for step in report.chain):
        return None  # It did confirm its weights, before they inherited a gap.
    confirmed = [f for f in report.fields if f.verdict == "confirmed" and f.name != "code.commit"]
    # A config or a tokenizer that was kept says nothing of the weights that a step made.
    confirmed = [f for f in confirmed if all(pair.check not in _OF_THE_SETUP for pair in f.pairs)]
    confirmed = [f for f in confirmed if not _is_the_dtype_of_a_step(f)]
    message, next_step = "no setting was confirmed", CODES["nothing-checkable"].next_step
    if report.mode == "reconstructed" and all(field.setting in _OF_ANY_MODEL for field in confirmed):
        if confirmed:
            message = f"the files confirm only {listed(f.name for f in confirmed)}, as any model's would"
        next_step = (
            "The run has no record (provenance/). Restore it, or train under `manifest run`. Without one, "
            "it takes the settings (training_args.bin or --config) and the log, or the base model (--base)."
        )
    elif confirmed:
        return None
    message = f"nothing could be checked: {message}"
    return Finding("nothing-checkable", "warning", message, path=report.path, next_step=next_step)
