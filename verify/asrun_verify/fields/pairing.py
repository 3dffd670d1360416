"""The checks that a field is paired with: those of its setting's row, or those that its name suggests."""

import re
from collections.abc import Iterable
from typing import Any

from asrun_schema.manifest import Field, Paired, Pairing, Unpaired, Waived
from asrun_schema.values import Content, unpack
from asrun_verify.checks import find
from asrun_verify.checks.base import Check
from asrun_verify.settings.paths import is_folder
from asrun_verify.settings.row import Use, use
from asrun_verify.settings.table import row_of
from asrun_verify.settings.tuning_keys import tuning_check
from asrun_verify.settings.waivers import waiver_of
from asrun_verify.topics.generic.combined import AnyOf, Means
from asrun_verify.values.numbers import number

_PART = (
    r"(head|classifier|backbone|encoder|decoder|embed(ding)?s?|lora|adapter|projector|vision|text|bert"
    r"|critic|actor|generator|discriminator|d|g|muon|adamw?|sparse|dense)"
)
_RATE_OF_A_PART = re.compile(rf"{_PART}_(lr|learning_rate)|(lr|learning_rate)_{_PART}")
_OPTIMIZER_OPTIONS = ("history_size", "max_iter", "ns_steps", "rho")


def _checks(uses: Iterable[str | Use]) -> list[Check[Any]]:
    return [find(each)() if isinstance(each, str) else find(each.check)(**each.params) for each in uses]


def saved_checks(setting: str | None) -> list[Check[Any]]:
    return _checks(row_of(setting).saved)


def pairing_of(setting: str | None, probed: bool = False, name: str = "") -> Pairing:
    """The checks that can confirm a setting are alternatives; required checks and guards are added."""
    checks = _checks(row_of(setting).live if probed else ()) + saved_checks(setting)
    refs = [check.ref() for check in checks if not check.is_guard()]
    if not refs:
        reason = waiver_of(setting or name)
        return Waived(reason) if reason else Unpaired()
    guards = [check.ref() for check in checks if check.is_guard()]
    required = [check.ref() for check in _checks(row_of(setting).required if probed else ())]
    return Paired([AnyOf(refs).ref() if len(refs) > 1 else refs[0], *required, *guards])


def pairing_by(uses: Iterable[str | Use]) -> Pairing:
    return Paired([check.ref() for check in _checks(uses)])


def with_meaning(pairing: Pairing, value: Any) -> Pairing:
    """The pairing's checks then judge `value`, and not the word that was typed."""
    return Paired([Means(value, pairing.checks).ref()]) if isinstance(pairing, Paired) else pairing


def pairing_of_key(field: Field) -> Pairing:
    """For a key that is no known setting."""
    value = unpack(field.value)
    found = _by_form(field.name.rpartition(".")[2].lower(), value) or tuning_check(field.name, value)
    return pairing_by([found]) if found else Unpaired()


def _by_form(key: str, value: Any) -> Use | None:
    """It may name a file or a folder, a dropout, one part's learning rate, or an optimizer's option."""
    if (isinstance(value, Content) and value.name) or (isinstance(value, str) and is_folder(key)):
        return use("file_read")
    if isinstance(value, float) and re.fullmatch(r"\w*(dropout(_prob|_rate)?|pdrop)", key):
        return use("dropout_active")
    if number(value) and _RATE_OF_A_PART.fullmatch(key):
        return use("step_rate")
    if key in ("base_lr", "blr") and number(value):
        return use("step_rate", may_be_scaled=True)
    if key in _OPTIMIZER_OPTIONS and isinstance(value, (int, float)):
        return use("step_option", key=key)
    return None
