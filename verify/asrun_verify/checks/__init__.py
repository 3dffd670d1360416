"""Finds the checks by id and version. A module is imported only when one of its checks is needed."""

from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import msgspec

from asrun_schema.manifest import CheckRef
from asrun_schema.values import unpack
from asrun_verify.checks.base import Check
from asrun_verify.errors import Unobserved

ENTRY_POINTS = "asrun.checks"
_TOPICS = """generic learning_rate optimizer length evaluation data tokens loss compute lora weights exports
    resuming experiments rehearsal replay preflight measurements"""


def _import(name: str) -> ModuleType:
    return import_module(f"asrun_verify.topics.{name}")


MODULES = {
    f"{topic}.{module}": ids for topic in _TOPICS.split() for module, ids in _import(topic).IDS.items()
}
"""The ids that each module defines. Every version of a check stays in that module."""
_MODULE_OF = {check_id: module for module, ids in MODULES.items() for check_id in ids.split()}


@cache
def _built_in_versions(check_id: str) -> dict[int, type[Check[Any]]]:
    members = vars(_import(_MODULE_OF[check_id])).values()
    return _by_version(members, check_id)


def _by_version(members: Iterable[Any], check_id: str) -> dict[int, type[Check[Any]]]:
    kinds = (kind for kind in members if isinstance(kind, type) and issubclass(kind, Check))
    return {kind.version: kind for kind in kinds if getattr(kind, "id", None) == check_id}


def title_of(topic: str) -> str:
    """Return the first words of the topic's docstring."""
    return (_import(topic).__doc__ or topic).partition(".")[0].partition(":")[0]


def built_in() -> Iterator[type[Check[Any]]]:
    for check_id in _MODULE_OF:
        yield from versions(check_id).values()


def versions(check_id: str) -> dict[int, type[Check[Any]]]:
    """Return every version of a check.

    Raises `Unobserved` for an id that neither asrun nor an installed package provides.
    """
    if check_id in _MODULE_OF:
        return _built_in_versions(check_id)
    if found := _by_version(_installed(check_id), check_id):
        return found
    raise Unobserved(f"the check {check_id!r} is not installed; install the package that provides it")


def find(check_id: str) -> type[Check[Any]]:
    """Return the newest version of a check, which new records are paired with."""
    known = versions(check_id)
    return known[max(known)]


def is_built_in(check: Check[Any]) -> bool:
    return type(check).__module__.startswith("asrun_verify.")


def _installed(check_id: str) -> list[Any]:
    """Load the checks that other packages register under this id.

    An entry point gives a check, or a list with each of its versions.
    """
    from importlib.metadata import entry_points

    found: list[Any] = []
    for entry in entry_points(group=ENTRY_POINTS, name=check_id):
        try:
            loaded = entry.load()
        except Exception as error:
            raise Unobserved(f"the check {check_id!r} failed to load: {error!r}") from None
        found += loaded if isinstance(loaded, (list, tuple)) else [loaded]
    return found


def resolve(ref: CheckRef) -> Check[Any]:
    """Return the very version that the record names, so that it is judged by the rule that
    it was made under.
    """
    known = versions(ref.id)
    if (kind := known.get(ref.version)) is None:
        have = ", ".join(map(str, sorted(known)))
        raise Unobserved(
            f"version {ref.version} of the check {ref.id!r} is not one that this asrun knows (known: {have})"
        )
    if not ref.params and not kind.__struct_fields__:
        return kind()  # Converting would first evaluate all of the class's annotations.
    try:
        check: Check[Any] = msgspec.convert(unpack(ref.params), kind)
    except (msgspec.ValidationError, ValueError) as error:
        raise Unobserved(f"bad parameters for the check {ref.id!r}: {error}") from None
    return check
