"""Any Python value as plain data that is fit to publish: no credential, home path or long text."""

import dataclasses
import enum
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from asrun_schema.values import Content
from asrun_verify.values.scrubbing import publishable, without_announced
from asrun_verify.values.secret_names import is_secret
from asrun_verify.values.secrets import REDACTED

LONGEST_TEXT = 200
MOST_ITEMS = 1000
_DEEPEST = 20


def plain_data(value: Any, name: str = "", depth: int = 0) -> Any:
    """A long or many-line text becomes its digest. An object that holds no data becomes its type's name."""
    kind = type(value)
    if value is None or kind in (bool, float, Content):
        return value
    if name and isinstance(value, (str, int)) and value != "" and is_secret(name, _as_text(value)):
        return REDACTED
    if isinstance(value, enum.Enum):
        return plain_data(value.value, name, depth)
    if isinstance(value, (int, float)):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, os.PathLike):
        return publishable(os.fsdecode(value))
    if isinstance(value, str):
        return (
            Content.of_text(value) if len(value) > LONGEST_TEXT or "\n" in value else publishable(str(value))
        )
    if depth > _DEEPEST:
        return f"<{kind.__name__}>"
    if (members := members_of(value)) is not None:
        return _mapping(members, name, depth)
    if isinstance(value, (list, tuple, set, frozenset, range)):
        return _items(value, name, depth)
    return _object(value, name, depth)


def _as_text(value: str | int) -> str:
    """A number is hidden only under a name that leaves no doubt."""
    return value if isinstance(value, str) else ""


def _mapping(members: Mapping[Any, Any], name: str, depth: int) -> dict[str, Any]:
    """In `{"name": "API_KEY", "value": ...}`, one entry names the other."""
    label = members.get("name") or members.get("key") if "value" in members else None
    names = {"value": label, "key": ""} if isinstance(label, str) else {}
    return {
        publishable(str(key)): plain_data(item, names.get(key, f"{name}.{key}".removeprefix(".")), depth + 1)
        for key, item in members.items()
    }


def members_of(value: Any) -> Mapping[Any, Any] | None:
    """The keys and values of a mapping, namespace, dataclass, pydantic model, msgspec struct or OmegaConf."""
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


def _items(values: Any, name: str, depth: int) -> Any:
    items = [plain_data(item, name, depth + 1) for item in without_announced(list(values))]
    if isinstance(values, (set, frozenset)):
        items.sort(key=repr)
    return items if len(items) <= MOST_ITEMS else Content.of_text(repr(items))


def _object(value: Any, name: str, depth: int) -> Any:
    kind = type(value)
    if isinstance(value, (bytes, bytearray)):
        import hashlib

        return Content(hashlib.sha256(value).hexdigest(), len(value))
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    if kind.__name__ == "ListConfig":
        return _items(value, name, depth)
    if not isinstance(value, type) and hasattr(value, "tolist"):
        return plain_data(value.tolist(), name, depth + 1)
    if kind.__module__ in ("datetime", "decimal", "fractions", "uuid"):
        return str(value)
    return f"<{getattr(value, '__name__', kind.__name__)}>"


def dig(value: Any, *keys: str | int) -> Any:
    """What lies at a path of keys and indexes, or None."""
    try:
        for key in keys:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value
