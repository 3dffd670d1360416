"""Holds the excuses for a disagreement that checks of several topics share."""

from typing import Any

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Judged
from asrun_verify.context import probes
from asrun_verify.errors import Unobserved


def default_was_replaced(judged: Judged[Any]) -> None:
    """Abstain if nobody configured the value: the script may pass its own in place of a default."""
    if judged.sources.field.origin == "default":
        raise Unobserved(f"left at its default, and replaced by the script's own: {judged.outcome.observed}")


def default_is_not_applied(judged: Judged[Any]) -> None:
    """Abstain on a default, unless the framework applies its defaults itself, as Trainer does.

    There, a default that the script replaced is recorded as None.
    """
    if not probes.plan(judged.sources).can(Ability.APPLIES_DEFAULTS):
        default_was_replaced(judged)
