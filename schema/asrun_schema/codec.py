"""Turns bytes into documents and back. Decoding refuses whatever two readers could take differently."""

import json
import math
from typing import Any, TypeVar

import msgspec

from asrun_schema.manifest import VERSION, Manifest, Seal
from asrun_schema.nesting import DEEPEST, MOST_VALUES, has_too_many, is_too_deep
from asrun_schema.note import Adoption, Measured, Note
from asrun_schema.values import unpack

Document = TypeVar("Document", Manifest, Note)
_NOT_NAMES = frozenset({"", ".", ".."})
_MOST_ERRORS = 10
_LARGEST_LISTED = 1 << 20
"""Of a larger document only the first error is named: listing them all takes seconds a megabyte."""


class Malformed(Exception):
    """The bytes are not a valid document. The message names the cause and the place."""


class TooNew(Exception):
    """The document is from a later format version."""


def encode(document: Document) -> bytes:
    """Encode a document.

    Raises `Malformed` for a document that would not read back: constructors check no types.
    """
    data = msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"
    _decode(data, type(document))
    return data


def decode_manifest(data: bytes) -> Manifest:
    return _decode(data, Manifest)


def decode_note(data: bytes) -> Note:
    return _decode(data, Note)


def is_inside(path: str) -> bool:
    """Tell whether a path is relative POSIX in normal form, and so cannot name anything outside."""
    return "\0" not in path and _NOT_NAMES.isdisjoint(path.split("/"))


def _decode(data: bytes, kind: type[Document]) -> Document:
    name = kind.__name__.lower()
    raw = _parse(data)
    if not isinstance(raw, dict) or raw.get("format") != f"asrun-{name}":
        raise Malformed(f'not an asrun {name}: `$.format` must be "asrun-{name}"')
    if type(raw.get("version")) is int and raw["version"] > VERSION:
        raise TooNew(
            f"format version {raw['version']} is newer than this asrun reads ({VERSION}); upgrade asrun"
        )
    try:
        document = msgspec.convert(raw, kind)
    except msgspec.ValidationError as error:
        from asrun_schema.published import errors

        listed = errors(name, raw)[:_MOST_ERRORS] if len(data) <= _LARGEST_LISTED else []
        raise Malformed("; ".join(listed) or str(error)) from None
    if isinstance(document, Manifest):
        _check_manifest(document)
    elif isinstance(document.statement, (Adoption, Measured)):
        _check_manifest(document.statement.manifest)
    return document


def _parse(data: bytes) -> Any:
    if has_too_many(data):
        raise Malformed(f"the JSON has more than {MOST_VALUES:,} values")
    if is_too_deep(data):
        raise Malformed(f"the JSON is nested too deeply: the limit is {DEEPEST} levels")
    try:
        text = data.decode("utf-8")
        raw = json.loads(
            text, object_pairs_hook=_unique, parse_constant=_refuse_constant, parse_float=_finite
        )
        if "\\ud" in text or "\\uD" in text:
            json.dumps(raw, ensure_ascii=False).encode()
        return raw
    except UnicodeEncodeError:
        raise Malformed("a string holds half of a surrogate pair") from None
    except json.JSONDecodeError as error:
        cut = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        cause = "truncated JSON" if cut else "invalid JSON"
        raise Malformed(f"{cause} at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise Malformed(f"not UTF-8 at byte {error.start}") from None
    except RecursionError:
        raise Malformed("the JSON is nested too deeply") from None
    except ValueError as error:
        raise Malformed(f"invalid JSON: {error}") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise Malformed(f"duplicate key {_repeated([key for key, _ in pairs])!r}")
    return members


def _repeated(items: list[Any]) -> Any:
    if len(set(items)) == len(items):
        return None
    seen = set()
    for item in items:
        if item in seen:
            return item
        seen.add(item)
    return None


def _finite(text: str) -> float:
    if math.isinf(value := float(text)):
        raise Malformed(f"the number {text[:40]} is too large for a float")
    return value


def _refuse_constant(text: str) -> None:
    raise Malformed(f'bare {text} is not JSON; write {{"$float": "{float(text)}"}}')


def _check_manifest(manifest: Manifest) -> None:
    earlier: set[str | None] = {None}
    for index, launch in enumerate(manifest.launches):
        if launch.id in earlier:
            raise Malformed(f"launch {launch.id} is listed twice, at `$.launches[{index}]`")
        if launch.continues not in earlier:
            raise Malformed(f"`$.launches[{index}].continues` names no earlier launch")
        if not all(map(is_inside, launch.evidence)):
            raise Malformed(f"`$.launches[{index}].evidence` has a path that leaves the directory")
        earlier.add(launch.id)
    if twice := _repeated([path for launch in manifest.launches for path in launch.evidence]):
        raise Malformed(f"the evidence file {twice!r} is listed twice, in `$.launches`")
    for index, field in enumerate(manifest.fields):
        if field.launch not in earlier:
            raise Malformed(f"`$.fields[{index}].launch` names no launch")
        try:
            unpack(field.value)
        except (ValueError, RecursionError) as error:
            raise Malformed(f"{error}, at `$.fields[{index}].value`") from None
    if twice := _repeated([(field.name, field.launch) for field in manifest.fields]):
        raise Malformed(f"field {twice[0]!r} is listed twice for one launch, in `$.fields`")
    if manifest.seal:
        _check_seal(manifest.seal)


def _check_seal(seal: Seal) -> None:
    if twice := _repeated([file.path for file in seal.files]):
        raise Malformed(f"{twice!r} is listed twice, in `$.seal.files`")
    for index, file in enumerate(seal.files):
        if not is_inside(file.path):
            raise Malformed(f"the path {file.path!r} leaves the directory, at `$.seal.files[{index}]`")
        if file.chunks:
            ends = [chunk.end for chunk in file.chunks]
            if ends != sorted(set(ends)) or ends[-1] != file.size:
                raise Malformed(f"the chunks do not cover the file, at `$.seal.files[{index}].chunks`")
