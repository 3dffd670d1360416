"""Turns any Python value into plain data that is fit to publish: no credential, home path or example."""

import dataclasses
import enum
import hashlib
import os
import re
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from asrun_schema.values import Content
from asrun_verify.values.harmless import (
    harmless_part,
    is_a_sentence,
    is_a_template,
    names_examples,
    without_announced,
)
from asrun_verify.values.scrubbing import publishable
from asrun_verify.values.secret_names import is_secret
from asrun_verify.values.secrets import REDACTED

LONGEST_TEXT = 200
MOST_ITEMS = 1000
_DEEPEST = 20
_FIRST_ITEMS, _FEWEST_PHRASES = 20, 3


class _Place(NamedTuple):
    """Says where in a value one of its parts lies."""

    name: str
    is_compared: bool
    depth: int = 0
    in_a_list: bool = False
    in_rows: bool = False
    """Whether it is one of several phrases in a list, or in a mapping in a list, as a row's columns are."""


def plain_data(value: Any, name: str = "", is_compared: bool = False) -> Any:
    """Convert the value of the setting `name`. An object that holds no data becomes its type's name.

    A long or many-line text becomes its digest, and what is not known to be harmless is hidden. `is_compared`
    is for a value that the user has handed to a check: such a text becomes its digest too, so that it can
    still be compared.
    """
    return _plain(value, _Place(name, is_compared))


def is_hidden(value: Any) -> bool:
    """Tell whether some or all of a recorded text, or of a list of texts, was hidden."""
    return any(
        isinstance(each, str) and REDACTED in each for each in (value if isinstance(value, list) else [value])
    )


def _plain(value: Any, place: _Place) -> Any:
    kind, name = type(value), place.name
    if value is None or kind in (bool, float, Content):
        return value
    if name and isinstance(value, (str, int)) and value != "" and is_secret(name, _as_text(value)):
        return REDACTED
    if isinstance(value, enum.Enum):
        return _plain(value.value, place)
    if isinstance(value, (int, float)):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, os.PathLike):
        return publishable(os.fsdecode(value))
    if isinstance(value, str):
        return _text(str(value), place)
    if place.depth > _DEEPEST:
        return f"<{kind.__name__}>"
    inner = place._replace(depth=place.depth + 1)
    if (members := members_of(value)) is not None:
        return _mapping(members, inner)
    if isinstance(value, (list, tuple, set, frozenset, range)):
        return _items(value, inner)
    return _object(value, inner)


def _as_text(value: str | int) -> str:
    """Return a text as it is and a number as "", since a number is hidden only under a name that leaves no
    doubt.
    """
    return value if isinstance(value, str) else ""


def _text(text: str, place: _Place) -> Any:
    """Return a text as it may be published: as it is, partly hidden, or as its digest.

    An example gets no digest: one that follows a known form could be guessed from it.
    """
    may_be_data = place.in_a_list or names_examples(place.name)
    if may_be_data and is_a_sentence(text, 2 if place.in_rows else 3):
        return Content.of_text(text) if place.is_compared else REDACTED
    if len(text) > LONGEST_TEXT or "\n" in text:
        return Content.of_text(text)
    known = publishable(text)
    kept = harmless_part(known, place.name)
    return Content.of_text(text) if kept != known and (place.is_compared or is_a_template(text)) else kept


def is_a_table(members: Mapping[Any, Any]) -> bool:
    """Tell whether a mapping is data: its keys are sentences, or it has sentences under numbered keys."""
    keys = list(islice(members, _FIRST_ITEMS))
    is_numbered = len(keys) > 1 and len({re.sub(r"\d+", "", str(key)) for key in keys}) == 1
    texts = [*keys, *(members[key] for key in keys if is_numbered)]
    return any(isinstance(text, str) and is_a_sentence(text) for text in texts)


def _mapping(members: Mapping[Any, Any], place: _Place) -> Any:
    """Convert a mapping, or hide it if it is data. In `{"name": "API_KEY", "value": ...}`, one entry names
    the other.
    """
    if not place.is_compared and (is_a_table(members) or (place.in_a_list and names_examples(place.name))):
        return REDACTED
    label = members.get("name") or members.get("key") if "value" in members else None
    names = {"value": label, "key": ""} if isinstance(label, str) else {}
    inner = place._replace(in_rows=place.in_a_list)
    return {
        publishable(str(key)): _plain(
            item, inner._replace(name=names.get(key, f"{place.name}.{key}".removeprefix(".")))
        )
        for key, item in members.items()
    }


def members_of(value: Any) -> Mapping[Any, Any] | None:
    """Return the keys and values of a mapping, namespace, dataclass, pydantic model, msgspec struct or
    OmegaConf.
    """
    kind = type(value)
    if kind.__module__.startswith("omegaconf") and isinstance(value, Mapping):
        return {key: _omegaconf_item(value, key) for key in value}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, msgspec.Struct) and kind is not Content:
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # transformers' quantisation configs declare next to no field, and set their options in `__init__`.
        if hasattr(kind, "to_dict") and hasattr(kind, "post_init"):
            return dict(vars(value))
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if hasattr(kind, "model_fields"):
        return dict(value)
    if any(base.__name__ in ("Namespace", "SimpleNamespace") for base in kind.__mro__):
        return dict(vars(value))
    return None


def _omegaconf_item(config: Any, key: Any) -> Any:
    try:
        return config[key]
    except Exception:  # A missing value, or an interpolation that does not resolve, stays as it was typed.
        return str(config._get_node(key)._value())


def _items(values: Any, place: _Place) -> Any:
    values, is_a_set = list(values), isinstance(values, (set, frozenset))
    phrases = sum(isinstance(item, str) and is_a_sentence(item, 2) for item in values[:_FIRST_ITEMS])
    inner = place._replace(in_a_list=True, in_rows=place.in_rows or phrases >= _FEWEST_PHRASES)
    items = [_plain(item, inner) for item in without_announced(values)]
    if is_a_set:
        items.sort(key=repr)
    return items if len(items) <= MOST_ITEMS else Content.of_text(repr(items))


def _object(value: Any, place: _Place) -> Any:
    kind = type(value)
    if isinstance(value, (bytes, bytearray)):
        return Content(hashlib.sha256(value).hexdigest(), len(value))
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    if kind.__name__ == "ListConfig":
        return _items(value, place)
    if not isinstance(value, type) and hasattr(value, "tolist"):
        return _plain(value.tolist(), place)
    if kind.__module__ in ("datetime", "decimal", "fractions", "uuid"):
        return str(value)
    return f"<{getattr(value, '__name__', kind.__name__)}>"


def dig(value: Any, *keys: str | int) -> Any:
    """Return what lies at a path of keys and indexes, or None."""
    try:
        for key in keys:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value
