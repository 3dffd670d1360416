"""Lays a report out in each format. A renderer sees only the report."""

import json
import re
from typing import Any

import msgspec

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_controls(text: str) -> str:
    """Spell out control characters, terminal escapes among them, so that text from a run stays text."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def as_json(document: Any, indent: int | None = None) -> str:
    """Write a document as JSON in ASCII, so that no character of a run's own reaches a terminal as it is."""
    separators = None if indent else (",", ":")
    return json.dumps(msgspec.to_builtins(document), indent=indent, separators=separators)
