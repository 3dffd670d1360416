"""Makes other content for a file that a key names, and changes one value in a config."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from asrun.ablate.changes.values import varied
from asrun_verify.errors import Unreadable
from asrun_verify.fields.from_config import values_of
from asrun_verify.readers.documents import read_json, read_yaml

_LARGEST = 256 << 20
_MOST_ENDS = 300


def other_contents(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield other contents for a text file, each after the words that describe it. A binary file has none."""
    if path.stat().st_size > _LARGEST or b"\0" in (data := path.read_bytes()):
        return
    with suppress(Unreadable):
        if path.suffix in (".json", ".yaml", ".yml"):
            is_json = path.suffix == ".json"
            for words, other in _of_a_document((read_json if is_json else read_yaml)(data)):
                yield words, (json.dumps(other) if is_json else yaml.safe_dump(other)).encode()
            return
    lines = data.splitlines(keepends=True)
    if path.suffix in (".jinja", ".j2", ".tmpl") or len(lines) < 2:
        yield "a word before", b"so " + data
    else:
        head = lines[: path.suffix in (".csv", ".tsv")]
        yield "the second half of", b"".join([*head, *lines[max(len(head), len(lines) // 2) :]])
        yield "the first half of", b"".join(lines[: len(lines) // 2])


def _of_a_document(document: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(document, list) and len(document) > 1:
        yield "the second half of", document[len(document) // 2 :]
        yield "the first half of", document[: len(document) // 2]
    yield from (("other values in", other) for other in list(varied(document))[:2] if other != document)


def with_value(name: str, data: bytes, key: str, value: Any) -> bytes | None:
    """Return a config with another value for one key, or None if that key's place is not found.

    Only the value's own text changes, so that anchors, tags and code stay as they are. Each stretch that may
    be the value is replaced in turn, until the config reads as it should.
    """
    before = _values(name, data)
    spelt = (ascii(value) if name.endswith(".py") else _as_json(value)).encode()
    leaf = re.escape(key.rpartition(".")[2].encode())
    best: tuple[int, bytes] | None = None
    for found in re.finditer(rb"(?<![\w-])%b[\"']?[ \t]*(?::[^=\n]*=|[:=])(?:[ \t]*&\S+)?" % leaf, data):
        ends = (end.start() for end in re.compile(rb"[,})\r\n#]|\Z").finditer(data, found.end()))
        for end, _ in zip(ends, range(_MOST_ENDS), strict=False):
            edited = b"%b %b %b" % (data[: found.end()], spelt, data[end:])
            with suppress(Unreadable):
                after = _values(name, edited)
                if after.keys() == before.keys() and after[key] == value:
                    others = sum(repr(after[each]) != repr(before[each]) for each in before)
                    if others == 1:  # No other key has changed with it.
                        return edited
                    best = min(best or (others, edited), (others, edited))
                    break
                if key in after and repr(after[key]) == repr(before[key]):
                    break  # It is a comment, or another section's key of that name.
    return best[1] if best else None


@lru_cache(maxsize=64)
def _values(name: str, data: bytes) -> dict[str, Any]:
    return values_of(name, data)[0]


def _as_json(value: Any) -> str:
    """Spell a value as JSON. YAML and TOML read that too, if a float with an exponent has a point."""
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    text = json.dumps(value)
    return text.replace("e", ".0e") if isinstance(value, float) and "." not in text else text
