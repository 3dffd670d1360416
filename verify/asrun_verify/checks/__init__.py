"""The checks, and how a manifest's reference to one is resolved.

Each table module lists its checks in `CHECKS`. A table is imported only when one is looked for.
"""

import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

import msgspec

from asrun_schema.manifest import CheckRef
from asrun_schema.values import unpack
from asrun_verify.checks.base import Check
from asrun_verify.errors import Unobserved

ENTRY_POINTS = "asrun.checks"
TABLES = {
    "general": "Checks to pair by hand",
    "artifacts": "Checks on the artifacts",
    "probes": "Checks on what the probes saw",
    "claims": "Checks before the launch, and of measurements",
}


@cache
def table(name: str) -> dict[tuple[str, int], type[Check[Any]]]:
    return {(check.id, check.version): check for check in import_module(f"{__name__}.{name}").CHECKS}


def built_in() -> Iterator[type[Check[Any]]]:
    for name in TABLES:
        yield from table(name).values()


def versions(check_id: str) -> dict[int, type[Check[Any]]]:
    """Raises `Unobserved` for an id that neither asrun nor an installed package provides."""
    for name in sorted(TABLES, key=lambda name: f"{__name__}.{name}" not in sys.modules):
        if found := {version: check for (key, version), check in table(name).items() if key == check_id}:
            return found
    return {check.version: check for check in _installed(check_id)}


def find(check_id: str) -> type[Check[Any]]:
    """The newest version, which new records are paired with."""
    known = versions(check_id)
    return known[max(known)]


def is_built_in(check: Check[Any]) -> bool:
    return type(check).__module__.startswith(f"{__name__}.")


def _installed(check_id: str) -> list[type[Check[Any]]]:
    """An entry point gives a check, or a list with each of its versions."""
    from importlib.metadata import entry_points

    found = []
    for entry in entry_points(group=ENTRY_POINTS, name=check_id):
        try:
            loaded = entry.load()
        except Exception as error:
            raise Unobserved(f"the check {check_id!r} failed to load: {error!r}") from None
        found += loaded if isinstance(loaded, (list, tuple)) else [loaded]
    if not (found := [c for c in found if isinstance(c, type) and issubclass(c, Check) and c.id == check_id]):
        raise Unobserved(f"the check {check_id!r} is unknown here; install the package that provides it")
    return found


def resolve(ref: CheckRef) -> Check[Any]:
    """The very version that the record names, so that it is judged by the rule that it was made under."""
    known = versions(ref.id)
    if (kind := known.get(ref.version)) is None:
        have = ", ".join(map(str, sorted(known)))
        raise Unobserved(f"version {ref.version} of the check {ref.id!r} is unknown here (known: {have})")
    try:
        check: Check[Any] = msgspec.convert(unpack(ref.params), kind)
    except (msgspec.ValidationError, ValueError) as error:
        raise Unobserved(f"bad parameters for the check {ref.id!r}: {error}") from None
    return check
