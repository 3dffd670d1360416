"""A config's keys as fields, paired by convention."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.manifest import Field, Origin, Source
from asrun_schema.nesting import DEEPEST
from asrun_schema.values import pack
from asrun_verify.errors import CannotJudge, Unreadable
from asrun_verify.fields.interpolation import interpolated
from asrun_verify.fields.pairing import pairing_or_waiver
from asrun_verify.readers.documents import read_python, reader_for
from asrun_verify.readers.text import decode
from asrun_verify.settings.defaults import is_dump, is_left_alone
from asrun_verify.settings.naming.aliases import is_about_training, is_one_value, settings_of
from asrun_verify.values.plain_data import is_a_table, plain_data
from asrun_verify.values.secrets import REDACTED


def flatten(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested keys under dotted names. A list is one value."""
    for key, value in config.items():
        name = f"{prefix}{key}"
        is_a_section = isinstance(value, Mapping) and value and not (is_one_value(name) or is_a_table(value))
        if is_a_section and name.count(".") < DEEPEST:
            yield from flatten(value, name + ".")
        elif name:
            yield name, value


def fields_of(values: dict[str, Any], origin: Origin, source: Source, probed: bool = False) -> list[Field]:
    """Make a field of each flat key. `probed` says that the probes ran, so their checks are paired too."""
    settings = settings_of(values)
    return [
        Field(
            name,
            pack(plain_data(value, name)),
            origin,
            source,
            pairing_or_waiver(name, value, settings[name], probed),
            settings[name],
        )
        for name, value in values.items()
    ]


def origins_of(values: dict[str, Any]) -> dict[str, Origin]:
    """Give each key its origin. In a dump of every argument, those at their default are not user-set."""
    dump = is_dump(values)
    return {
        name: "default" if dump and is_left_alone(name, value) else "captured"
        for name, value in values.items()
    }


class ConfigFile(NamedTuple):
    """A config file as it was read."""

    values: dict[str, Any]
    """Its flat keys, which are not yet interpolated."""
    source: Source
    has_code: bool = False

    @classmethod
    def read(cls, path: str | os.PathLike[str], data: bytes | None = None, name: str = "") -> "ConfigFile":
        """Read a YAML, JSON, TOML or Python file, or `data` as its content. Raises `CannotJudge`."""
        file = Path(path)
        try:
            if data is None and file.exists() and not file.is_file():
                raise Unreadable("not a regular file")
            data = file.read_bytes() if data is None else data
            values, has_code = values_of(name or file.name, data)
        except OSError as error:
            raise CannotJudge(f"config {file}: {error.strerror}") from None
        except Unreadable as error:
            raise CannotJudge(f"config {file}: {error}") from None
        return cls(values, Source(name or file.name, digest_of(values, data)), has_code)


def digest_of(values: dict[str, Any], data: bytes) -> str:
    """Hash a config's bytes, or else its published values if it has one that is hidden.

    The record shows all its other values, so the digest of the bytes would let anyone try out passwords.
    """
    published = repr({name: plain_data(value, name) for name, value in values.items()})
    return hashlib.sha256(published.encode(errors="replace") if REDACTED in published else data).hexdigest()


def values_of(name: str, data: bytes) -> tuple[dict[str, Any], bool]:
    """Parse a config into its flat keys, and tell whether it holds code. Raises `Unreadable`."""
    python = read_python(data) if name.endswith(".py") else None
    document = python.document if python else reader_for(name)(data)
    if not isinstance(document, dict) or not document:
        raise Unreadable("it holds no mapping of keys to values")
    values = dict(flatten(document))
    if name.lower().endswith((".yaml", ".yml")):
        values = without_replaced(values, data)
    return values, bool(python and python.has_code)


def without_replaced(values: dict[str, Any], data: bytes) -> dict[str, Any]:
    """Drop each key of a YAML anchor that the training's section replaces."""
    from asrun_verify.readers.yaml_loader import replaced_keys

    gone = tuple(
        ".".join([*each.template, each.key, ""])
        for each in replaced_keys(decode(data))
        if is_about_training(".".join([*each.by, each.key])) and "train" not in "".join(each.template)
    )
    return {name: value for name, value in values.items() if not f"{name}.".startswith(gone)}


def load_config(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Source]:
    """Read the flat, interpolated keys of a config file. Raises `CannotJudge`."""
    file = ConfigFile.read(path)
    return interpolated(file.values), file.source


def read_config(path: str | os.PathLike[str]) -> list[Field]:
    values, source = load_config(path)
    origins = origins_of(values)
    return [replace(field, origin=origins[field.name]) for field in fields_of(values, "captured", source)]
