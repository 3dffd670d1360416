"""The checks that a field is paired with: those of its setting's row, or those that its name suggests."""

from collections.abc import Iterable
from typing import Any

from asrun_schema.manifest import Field, Paired, Pairing, Unpaired, Waived
from asrun_schema.values import unpack
from asrun_verify.checks import find
from asrun_verify.checks.base import Check
from asrun_verify.settings.naming.forms import suggested_check
from asrun_verify.settings.naming.waivers import waiver_of
from asrun_verify.settings.row import CheckUse
from asrun_verify.settings.table import row_of
from asrun_verify.topics.generic.combined import AnyOf, Means


def _checks(uses: Iterable[str | CheckUse]) -> list[Check[Any]]:
    return [find(each)() if isinstance(each, str) else find(each.check)(**each.params) for each in uses]


def saved_checks(setting: str | None) -> list[Check[Any]]:
    return _checks(row_of(setting).saved)


def pairing_of(setting: str | None, probed: bool = False) -> Pairing:
    """Pair a setting with the checks of its row. `probed` says that the probes ran, so that theirs count too.

    The checks that can confirm it are alternatives. Required checks and guards are added to them.
    """
    checks = _checks(row_of(setting).live if probed else ()) + saved_checks(setting)
    refs = [check.ref() for check in checks if not check.is_guard()]
    if not refs:
        return Unpaired()
    guards = [check.ref() for check in checks if check.is_guard()]
    required = [check.ref() for check in _checks(row_of(setting).required if probed else ())]
    return Paired([AnyOf(refs).ref() if len(refs) > 1 else refs[0], *required, *guards])


def pairing_or_waiver(
    name: str, value: Any, setting: str | None, probed: bool = False, is_library_argument: bool = False
) -> Pairing:
    """Pair a key by its setting. One with no check that can confirm it gets its built-in waiver, if any."""
    pairing = pairing_of(setting, probed)
    if isinstance(pairing, Unpaired) and (reason := waiver_of(setting or name, value, is_library_argument)):
        return Waived(reason)
    return pairing


def pairing_by(uses: Iterable[str | CheckUse]) -> Pairing:
    return Paired([check.ref() for check in _checks(uses)])


def with_meaning(pairing: Pairing, value: Any) -> Pairing:
    """Make a pairing's checks judge `value` in place of what the user wrote."""
    return Paired([Means(value, pairing.checks).ref()]) if isinstance(pairing, Paired) else pairing


def pairing_of_key(field: Field) -> Pairing:
    """Pair a key that is no known setting with the check that its name and value suggest."""
    found = suggested_check(field.name, unpack(field.value))
    return pairing_by([found]) if found else Unpaired()
