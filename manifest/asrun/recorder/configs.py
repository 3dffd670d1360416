"""A whole config, in any of the forms that people keep one, as fields."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from asrun.recorder.content import content_of
from asrun_schema.manifest import Field, Origin, Paired, Pairing, Source, Unpaired, Waived
from asrun_schema.values import pack
from asrun_verify.checks.base import Check
from asrun_verify.errors import CannotJudge
from asrun_verify.fields.from_config import fields_of, load_config
from asrun_verify.settings.naming.aliases import is_one_value
from asrun_verify.values.plain_data import is_a_table, members_of, plain_data
from asrun_verify.values.secret_names import is_about_a_secret

LARGEST_NAMED_FILE = 4 << 30
_DEEPEST = 20


def pairing_from(items: Any) -> Pairing:
    """Make a pairing of what the user gave. Raises `TypeError` unless that is checks, or one waiver."""
    if len(items) == 1 and isinstance(items[0], Waived):
        return items[0]
    if all(isinstance(item, Check) for item in items):
        return Paired([check.ref() for check in items]) if items else Unpaired()
    raise TypeError("a field takes checks, such as checks.equal(where='worker'), or one asrun.waive(reason)")


def carried(info: Any) -> list[Any]:
    """List the checks and waivers in a pydantic field's `Annotated[...]`."""
    return [item for item in info.metadata if isinstance(item, (Check, Waived))]


def config_fields(config: Any, origin: Origin, source: Source, probed: bool = False) -> list[Field]:
    """Make a field of each key of a config.

    Raises `CannotJudge` for a file that cannot be read, or an object that is not a config.
    """
    pairings: dict[str, Pairing] = {}
    if isinstance(config, (str, os.PathLike)):
        values, source = load_config(config)
    elif members_of(config) is None:
        raise CannotJudge(
            f"a config is a mapping, namespace, dataclass, model, struct or file, not {type(config).__name__}"
        )
    else:
        values = {}
        _flatten(config, "", values, pairings)
    fields = []
    for field in fields_of(values, origin, source, probed):
        changes: dict[str, Any] = {}
        if field.name in pairings:
            changes |= {"pairing": pairings[field.name], "origin": "declared"}
            changes["value"] = pack(
                plain_data(values[field.name], field.name, isinstance(changes["pairing"], Paired))
            )
        if source.expression:
            changes["source"] = msgspec.structs.replace(
                source, expression=f"{source.expression}.{field.name}"
            )
        fields.append(with_content(msgspec.structs.replace(field, **changes), values[field.name]))
    return fields


def _flatten(config: Any, prefix: str, values: dict[str, Any], pairings: dict[str, Pairing]) -> None:
    described = getattr(type(config), "model_fields", {})
    for key, value in (members_of(config) or {}).items():
        name = f"{prefix}{key}"
        if key in described and (items := carried(described[key])):
            values[name], pairings[name] = value, pairing_from(items)
        elif (
            (inner := members_of(value))
            and not (is_one_value(name) or is_a_table(inner))
            and name.count(".") < _DEEPEST
        ):
            _flatten(value, name + ".", values, pairings)
        elif name and not str(key).startswith("_"):
            values[name] = value


def with_content(field: Field, value: Any) -> Field:
    """Let a key that names a file stand for its content. A password's digest would give the password away."""
    if (
        isinstance(value, (str, os.PathLike))
        and not isinstance(field.pairing, Waived)
        and not is_about_a_secret(field.name)
    ):
        with suppress(OSError, ValueError):
            path = Path(value)
            if path.is_file() and path.stat().st_size <= LARGEST_NAMED_FILE:
                return msgspec.structs.replace(field, value=pack(content_of(path)))
    return field
