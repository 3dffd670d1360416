"""Reads the configured value for a check, and leaves the check out where nothing is configured."""

from typing import Any

from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable
from asrun_verify.values.numbers import finite


def is_typed(sources: Sources, setting: str) -> bool:
    asked = sources.context.by_setting.get(setting)
    return asked is not None and asked.origin != "default" and asked.value is not None


def amount_of(request: Any) -> float:
    """Return the configured number. Raises `NotApplicable` for null, `auto` and an unresolved `${...}`."""
    amount = finite(request)
    if amount is None:
        raise NotApplicable("the configured value is not a number")
    return amount


def is_switched_on(sources: Sources) -> bool:
    """Tell whether a switch is on.

    A switch that was left off claims nothing: the script may turn the thing on by other means.
    """
    if sources.request in (None, "auto") or (not sources.request and sources.field.origin == "default"):
        raise NotApplicable("nothing is configured")
    return bool(sources.request)


def unless_continued(sources: Sources) -> None:
    """Skip a launch that is under way or was continued: the next one may reach what this one did not."""
    if sources.context.files is None:
        raise NotApplicable("the launch is under way, or a later one finished its training")
