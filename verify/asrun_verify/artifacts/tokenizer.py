"""Reads the tokenizer and the chat templates that are saved in a folder, as a loader would find them."""

from typing import Any, NamedTuple

import msgspec

from asrun_verify.errors import Unobserved
from asrun_verify.readers.text import decode
from asrun_verify.storage.parsed_files import Files

_TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "vocab.json"),
    *("vocab.txt", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
]
_MORE_TEMPLATES = "additional_chat_templates/"


class SavedTemplate(NamedTuple):
    text: str
    path: str


def tokenizer_paths(files: Files, folder: str = "") -> list[str]:
    return [folder + name for name in _TOKENIZER_FILES if folder + name in files]


def tokenizer_config(files: Files, folder: str = "") -> dict[str, Any]:
    return _mapping(files, folder + "tokenizer_config.json")


class _AddedToken(msgspec.Struct):
    content: str
    id: int


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken] = []


def token_ids(files: Files, folder: str = "") -> dict[str, int]:
    """Return every token's id in tokenizer.json. Raises `Unobserved`."""
    try:
        saved = msgspec.convert(files.document(folder + "tokenizer.json"), _Tokenizer)
    except msgspec.ValidationError as error:
        raise Unobserved(f"{folder}tokenizer.json has no vocabulary that asrun can read: {error}") from None
    own = saved.model.vocab
    ids = own if isinstance(own, dict) else {piece: index for index, (piece, _) in enumerate(own)}
    return ids | {token.content: token.id for token in saved.added_tokens}


def _mapping(files: Files, path: str) -> dict[str, Any]:
    document = files.document(path) if path in files else None
    return document if isinstance(document, dict) else {}


def saved_templates(files: Files, folder: str = "") -> dict[str, SavedTemplate]:
    """Return the saved chat templates by name. The one that is used unless another is configured is
    "default". Raises `Unobserved`.
    """
    more = folder + _MORE_TEMPLATES
    paths = {p[len(more) :].removesuffix(".jinja"): p for p in files.tree.sizes if p.startswith(more)}
    if folder + "chat_template.jinja" in files:
        paths["default"] = folder + "chat_template.jinja"
    if paths:  # Files take the place of whatever the JSON says.
        return {name: SavedTemplate(files.read(path, decode), path) for name, path in paths.items()}
    for path in (folder + "tokenizer_config.json", folder + "chat_template.json"):
        given = _mapping(files, path).get("chat_template")
        entries = given if isinstance(given, list) else [{"name": "default", "template": given}]
        if templates := {
            str(entry.get("name")): SavedTemplate(entry["template"], path)
            for entry in entries
            if isinstance(entry, dict) and isinstance(entry.get("template"), str)
        }:
            return templates
    return {}
