"""Packs values as strict JSON holds them.

Strict JSON has no NaN, and many readers round integers past 2**53. Those, and content known only by its
digest, are written as an object with one key that starts with `$`.
"""

import hashlib
import math
from typing import Any

import msgspec

from asrun_schema.nesting import DEEPEST

LARGEST_EXACT_INTEGER = 2**53 - 1


class Content(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file, folder or text that stands for its bytes."""

    sha256: str
    size: int
    name: str | None = None
    """The file's name, without its folder. Absent for a text."""
    text_sha256: str | None = None
    """The digest of the file as a text reader returns it (no BOM, LF line ends), when that differs."""
    inode: str | None = None
    """An opaque id that is the same for every link to one file."""

    @classmethod
    def of_text(cls, text: str) -> "Content":
        data = text.encode("utf-8", "surrogatepass")
        return cls(hashlib.sha256(data).hexdigest(), len(data))

    def matches(self, other: "Content") -> bool:
        return bool({self.sha256, self.text_sha256} & {other.sha256, other.text_sha256} - {None})


def pack(value: Any) -> Any:
    """Turn plain data (scalars, lists, dicts with string keys, `Content`) into strict JSON."""
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, int):
        return value if abs(value) <= LARGEST_EXACT_INTEGER else {"$int": str(value)}
    if isinstance(value, Content):
        return {"$content": msgspec.to_builtins(value)}
    if isinstance(value, (list, tuple)):
        return [pack(item) for item in value]
    if isinstance(value, dict):
        return {("$" + key if key[:1] == "$" else key): pack(item) for key, item in value.items()}
    return value


def unpack(value: Any, depth: int = 0) -> Any:
    """Undo `pack`. Raises `ValueError` for a malformed or unknown tag, and for too deep a value."""
    if not isinstance(value, (list, dict)):
        return value
    if depth >= DEEPEST:
        raise ValueError(f"a value is nested more than {DEEPEST} deep")
    if isinstance(value, list):
        return [unpack(item, depth + 1) for item in value]
    if any(key[:1] == "$" and key[:2] != "$$" for key in value):
        return _untag(value)
    return {key.removeprefix("$"): unpack(item, depth + 1) for key, item in value.items()}


def _untag(tagged: dict[str, Any]) -> Any:
    match tagged:
        case {"$float": "nan" | "inf" | "-inf" as text} if len(tagged) == 1:
            return float(text)
        case {"$int": str(text)} if len(tagged) == 1:
            return int(text)
        case {"$content": dict(content)} if len(tagged) == 1:
            try:
                return msgspec.convert(content, Content)
            except msgspec.ValidationError as error:
                raise ValueError(f"malformed $content: {error}") from None
    raise ValueError(f"malformed tagged value with keys {sorted(tagged)}")
