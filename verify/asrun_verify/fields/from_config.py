"""A config's keys as fields, paired by convention."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from asrun_schema.manifest import Field, Origin, Source
from asrun_schema.nesting import DEEPEST
from asrun_schema.values import pack
from asrun_verify.errors import CannotJudge, Unreadable
from asrun_verify.fields.pairing import pairing_of
from asrun_verify.readers.documents import reader_for
from asrun_verify.settings.names import is_one_value, settings_of
from asrun_verify.values.plain_data import plain_data


def flatten(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested keys as dotted names. A list is one value."""
    for key, value in config.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and value and not is_one_value(name) and name.count(".") < DEEPEST:
            yield from flatten(value, name + ".")
        elif name:
            yield name, value


def fields_of(values: dict[str, Any], origin: Origin, source: Source, probed: bool = False) -> list[Field]:
    """`values` is flat. `probed` says that the probes ran, so that their checks can be paired too."""
    settings = settings_of(values)
    return [
        Field(
            name,
            pack(plain_data(value, name)),
            origin,
            source,
            pairing_of(settings[name], probed, name),
            settings[name],
        )
        for name, value in values.items()
    ]


def load_config(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Source]:
    """The flat keys of a YAML, JSON or TOML file. Raises `CannotJudge`."""
    file = Path(path)
    try:
        if file.exists() and not file.is_file():
            raise Unreadable("not a regular file")
        data = file.read_bytes()
        document = reader_for(file.name)(data)
    except OSError as error:
        raise CannotJudge(f"config {file}: {error.strerror}") from None
    except Unreadable as error:
        raise CannotJudge(f"config {file}: {error}") from None
    if not isinstance(document, dict) or not document:
        raise CannotJudge(f"config {file}: it holds no mapping of keys to values")
    return dict(flatten(document)), Source(file.name, hashlib.sha256(data).hexdigest())


def read_config(path: str | os.PathLike[str]) -> list[Field]:
    values, source = load_config(path)
    return fields_of(values, "captured", source)
