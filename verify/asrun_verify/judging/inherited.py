"""Passes on what could not be shown of an ancestor, so that a later step cannot make a pass of it."""

from collections.abc import Iterator

import msgspec

from asrun_verify.judging.finding_codes import CODES
from asrun_verify.judging.findings import UNCHECKED_ANCESTOR, too_little, why_not_confirmed
from asrun_verify.verdicts import GAPS, FieldReport, Finding, Results, StepReport


def _is_weights(field: FieldReport) -> bool:
    return field.name in ("weights", "run.weights") and field.origin == "default"


def weights_gap(fields: list[FieldReport]) -> str | None:
    """Say why the weights were neither confirmed nor contradicted, or return None if they were."""
    return next(
        (why_not_confirmed(each) for each in fields if _is_weights(each) and each.verdict in GAPS), None
    )


def why_unjudged(results: Results) -> str | None:
    """Say why a record's own files give no verdict, or return None if they give one."""
    if not too_little(results) or any(field.verdict == "contradicted" for field in results.fields):
        return None
    gap = weights_gap(results.fields)
    return f"its weights are unobserved: {gap}" if gap else "nothing in it could be checked"


def inherit_gap(step: StepReport, results: Results, earlier: list[StepReport]) -> None:
    """Leave a step's weights unobserved if those that it was made from were. A true copy shows nothing more.

    A training is judged by what it did to its weights, whatever they were at first.
    """
    source = next((each for each in earlier if each.id in step.parents and each.weights_gap), None)
    if source is None or step.kind == "training":
        return
    why = f"those of {source.name} were not confirmed: {source.weights_gap}"
    for field in results.fields:
        if _is_weights(field) and field.verdict == "confirmed":
            field.verdict, step.weights_gap = "unobserved", source.weights_gap
            field.pairs = [
                msgspec.structs.replace(pair, verdict="unobserved", observed=f"{pair.observed}, but {why}")
                for pair in field.pairs
                if pair.verdict == "confirmed"
            ]


def unchecked_ancestors(steps: list[StepReport]) -> Iterator[Finding]:
    for step in steps:
        if step.unjudged and step.place == "earlier":
            message = f"{step.name} ({step.kind}) could not be judged: {step.unjudged}"
            next_step = CODES[UNCHECKED_ANCESTOR].next_step
            yield Finding(
                UNCHECKED_ANCESTOR,
                "warning",
                message,
                "unobserved",
                "weights",
                next_step=next_step,
                step=step.id,
            )
