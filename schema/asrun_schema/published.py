"""Generates the JSON Schemas. `python -m asrun_schema.published` writes them again from the types."""

import inspect
import json
from pathlib import Path
from typing import Any

import msgspec

from asrun_schema.evidence import AnyRow
from asrun_schema.manifest import VERSION, Manifest
from asrun_schema.note import Note
from asrun_schema.probe_evidence.names import BY_NAME

_PROBE_VALUES = msgspec.defstruct(
    "ProbeValues",
    [
        (name.replace(".", "_"), kind, msgspec.field(name=name, default=msgspec.UNSET))
        for name, kind in BY_NAME.items()
    ],
    namespace={"__doc__": "The value of an observation, under the name of its site."},
)
TYPES: dict[str, Any] = {"manifest": Manifest, "evidence": AnyRow, "note": Note, "probe": _PROBE_VALUES}


def path_of(name: str) -> Path:
    return Path(__file__).parent / "schemas" / f"{name}-{VERSION}.schema.json"


def generate(name: str) -> str:
    schema = msgspec.json.schema(TYPES[name])
    if name == "probe":
        schema = _with_tagged_numbers(schema)
    for definition in schema["$defs"].values():
        if "description" in definition:  # Python 3.13 strips a docstring's indent, and earlier ones do not.
            definition["description"] = inspect.cleandoc(definition["description"])
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "$id": f"urn:asrun:{name}:{VERSION}"}
    return json.dumps(head | schema, indent=1, sort_keys=True) + "\n"


def _with_tagged_numbers(part: Any) -> Any:
    """Let each number in a schema be a tagged object too.

    A value is packed, so a NaN or a 64-bit seed is stored as an object.
    """
    if isinstance(part, list):
        return [_with_tagged_numbers(item) for item in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") in ("number", "integer"):
        tag = "$float" if part["type"] == "number" else "$int"
        return part | {"type": [part["type"], "object"], "required": [tag]}
    return {key: _with_tagged_numbers(item) for key, item in part.items()}


def errors(name: str, document: Any) -> list[str]:
    """List every way in which a parsed document breaks the schema, each with its path."""
    import jsonschema

    validator = jsonschema.Draft202012Validator(json.loads(path_of(name).read_text("utf-8")))
    causes = [cause for error in validator.iter_errors(document) for cause in _causes(error)]
    return [f"{cause.message[-160:]}, at `{cause.json_path}`" for cause in causes]


def _causes(error: Any) -> list[Any]:
    """Look inside a failed union, at the one branch that the document was meant to be."""
    branches: dict[int, list[Any]] = {}
    for inner in error.context:
        branches.setdefault(inner.relative_schema_path[0], []).append(inner)
    meant = [found for found in branches.values() if not any(map(_is_other_branch, found))]
    return [cause for inner in meant[0] for cause in _causes(inner)] if len(meant) == 1 else [error]


def _is_other_branch(error: Any) -> bool:
    path = list(error.relative_path)
    return path == ["kind"] or (not path and error.validator == "type")


if __name__ == "__main__":
    for kind in TYPES:
        path_of(kind).write_text(generate(kind), "utf-8")
