"""Says what a reader would take for granted of a run that passes, where the evidence did not reach it."""

from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import Unobserved
from asrun_verify.judging.findings import why_not_confirmed
from asrun_verify.readers.logs import Log
from asrun_verify.topics.length.progress import logged_progress, step_limit
from asrun_verify.values.numbers import finite
from asrun_verify.values.wording import listed
from asrun_verify.verdicts import GAPS, FieldReport, StepReport

_LAST_EPOCH_ROUNDING = 0.05
"""The share of its epochs that a run can lose to steps that are rounded down."""


def not_checked(fields: list[FieldReport], last: LaunchContext, chain: list[StepReport]) -> dict[str, str]:
    weights = next((field for field in fields if field.setting == "weights"), None)
    found = {"weights": weights and _of_weights(weights), "log": _of_log(last) if last.fields else None}
    found["history"] = _of_history(chain)
    return {topic: text for topic, text in found.items() if text}


def _of_weights(weights: FieldReport) -> str | None:
    if weights.verdict not in GAPS:
        return None
    reason = why_not_confirmed(weights)
    if not any(pair.check == "saved_is_live" and pair.source for pair in weights.pairs):
        scan = next((pair for pair in weights.pairs if pair.check == "finite_weights"), None)
        if scan is None or scan.verdict == "unobserved":
            extent = "only some" if scan and scan.source else "no"
            return f"{extent} weights were checked: {scan.observed if scan else reason}"
    return f"the weights were not shown to be trained; {reason}"


def _of_history(steps: list[StepReport]) -> str | None:
    """Say where the chain begins with a model that has no record, and that no recorded step accounts for.

    A merge's base is accounted for by the adapter's training, and a copy by the record that it was traced to.
    """
    of_models = {step.id for step in steps if step.kind not in ("data", "other", "unrecorded")}
    names = [
        name
        for step in steps
        if step.kind in ("merge", "gguf", "export") and of_models.isdisjoint(step.parents)
        for name in step.unrecorded
    ]
    if not names:
        return None
    return (
        f"the chain is not whole: there is no record of how {listed(names)} was made, so an error in a "
        "training or a merge before it would not show here"
    )


def _of_log(last: LaunchContext) -> str | None:
    """Say where the log stops short of the run's end, if it does.

    Recorded steps reach as far as the run did, whatever its log does.
    """
    if any(process.steps for process in last.record.processes):
        return None
    sources = Sources(last, last.fields[0])
    try:
        reach = _short_of_plan(logged_progress(sources), sources)
    except Unobserved:
        return None
    return reach and f"the log stops at {reach}, and does not show how the run ended"


def _short_of_plan(log: Log, sources: Sources) -> str | None:
    if log.ended:
        return None
    if steps := log.planned or step_limit(sources):
        return f"step {log.step:,} of {steps:,.0f}" if log.step < steps else None
    epochs = finite(sources.setting("num_train_epochs")) or 0
    if log.epoch is not None and log.epoch < epochs * (1 - _LAST_EPOCH_ROUNDING):
        return f"epoch {log.epoch:.4g} of {epochs:g}"
    return None
