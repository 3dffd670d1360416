"""Reads the configured value for a check, and leaves the check out where nothing is configured."""

from typing import Any, TypeVar

from asrun_schema.probe_evidence.optimizer import Rates
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check
from asrun_verify.context import probes
from asrun_verify.context.probes import maybe
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.compare import same
from asrun_verify.values.numbers import finite

Evidence = TypeVar("Evidence")


def unless_replaced(check: Check[Evidence], sources: Sources, evidence: Evidence) -> Evidence:
    """The evidence, unless it disagrees with a value that nobody configured."""
    if sources.field.origin == "default":
        outcome = check.judge(sources.request, evidence)
        if not outcome.agrees:
            raise Unobserved(f"left at its default, and replaced by the script's own: {outcome.observed}")
    return evidence


def unless_stepped_at(check: Check[Evidence], sources: Sources, evidence: Evidence) -> Evidence:
    """A log has only the first group's learning rate, and a checkpoint only the last one. Where the probes
    saw every group's learning rate at every step, those do not outrank them.
    """
    if Rates.name in sources.subject.record.seen:
        outcome = check.judge(sources.request, evidence)
        spans = [span for rates in maybe(sources, Rates) for span in rates.groups]
        if not outcome.agrees and any(same(sources.request, high, 1e-5) for _, _, high in spans):
            raise Unobserved(
                f"the files show {outcome.observed}, and a parameter group was seen to step with the "
                "configured value"
            )
    return unless_replaced(check, sources, evidence)


def is_typed(sources: Sources, setting: str) -> bool:
    asked = sources.subject.by_setting.get(setting)
    return asked is not None and asked.origin != "default" and asked.value is not None


def amount_of(request: Any) -> float:
    """Return the configured number. Raises `NotApplicable` for null, `auto` and an unresolved `${...}`."""
    amount = finite(request)
    if amount is None:
        raise NotApplicable("the configured value is not a number")
    return amount


def unless_library_default(check: Check[Evidence], sources: Sources, evidence: Evidence) -> Evidence:
    """Trainer's defaults were configured, unless the script replaced them, and those are recorded as None."""
    return (
        evidence
        if probes.plan(sources).can(Ability.APPLIES_DEFAULTS)
        else unless_replaced(check, sources, evidence)
    )


def is_switched_on(sources: Sources) -> bool:
    """Tell whether a switch is on.

    A switch that was left off claims nothing: the script may turn the thing on by other means.
    """
    if sources.request in (None, "auto") or (not sources.request and sources.field.origin == "default"):
        raise NotApplicable("nothing is configured")
    return bool(sources.request)


def unless_continued(sources: Sources) -> None:
    """Skip a launch that is under way or was continued: the next one may reach what this one did not."""
    if sources.subject.files is None:
        raise NotApplicable("the launch is under way, or a later one finished its training")
