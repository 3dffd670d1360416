"""Reads what makes a model besides its weights, alike from a transformers folder and from a GGUF file."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from asrun_verify.artifacts.gguf_files import GgufModel, models_in
from asrun_verify.artifacts.model_config import acting_values, values_in_gguf
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.tokenization import rules_in_gguf, rules_of
from asrun_verify.artifacts.tokenizer import saved_templates, token_ids, tokenizer_config, tokenizer_paths
from asrun_verify.errors import Unobserved
from asrun_verify.readers.sentencepiece import read_pieces
from asrun_verify.storage.parsed_files import Files


class ModelSetup(NamedTuple):
    """A model's config, vocabulary, end tokens and chat template. What it does not have is empty or None."""

    name: str
    """The GGUF file, or else empty."""
    config: dict[str, Any]
    tokens: dict[int, str]
    end_token: int | None
    """The tokenizer's."""
    stops: list[int] | None
    """The tokens at which generation stops, or None if no file is there to say so."""
    template: str | None
    has_tokenizer: bool
    adds_start: bool = False
    """Whether whoever runs it puts a BOS token before the rendered template."""
    respells_tokens: bool = False
    """Whether its kind of tokenizer is stored with other spellings, as WordPiece is in GGUF."""
    template_path: str = ""
    """The file of a transformers folder from which a loader takes the template."""
    padding: int = 0
    """How many placeholders a converter has put among the tokens, for rows that have no token."""
    rules: Mapping[str, str] = {}
    """The digests of the tokenizer's merges, normaliser and other rules, by name."""


def setups_in(files: Files) -> list[ModelSetup]:
    """Read each GGUF model's setup, and that of the transformers folder if there is one."""
    found = [setup_of_gguf(model) for model in models_in(files) if model.kind == "model"]
    own = setup_of_folder(files)
    return [*found, own] if own.config or own.has_tokenizer else found


def setup_of_folder(files: Files) -> ModelSetup:
    directory = Directory(files)
    home = directory.home
    config, generation = (directory.mapping(f"{home}{name}config.json") for name in ("", "generation_"))
    tokens, template = _tokens(directory, home), saved_templates(files, home).get("default")
    end = _content(tokenizer_config(files, home).get("eos_token"))
    end = end or _content(directory.mapping(f"{home}special_tokens_map.json").get("eos_token"))
    # A generation config takes the place of the model's, even where it names no end token.
    stated = (generation or config.get("text_config") or {}, {} if generation else config)
    stops = [stop for each in stated if isinstance(each, dict) for stop in ids_in(each.get("eos_token_id"))]
    return ModelSetup(
        "",
        acting_values(config),
        tokens,
        next((number for number, token in tokens.items() if token == end), None),
        stops if generation or config else None,
        template.text if template else None,
        bool(tokenizer_paths(files, home) or template),
        template_path=template.path if template else "",
        rules=rules_of(directory.mapping(f"{home}tokenizer.json")),
    )


def ids_in(value: Any) -> list[int]:
    """Read a config's token id, or its list of them."""
    return [each for each in (value if isinstance(value, (list, tuple)) else [value]) if type(each) is int]


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _tokens(directory: Directory, home: str) -> dict[int, str]:
    files = directory.files
    if f"{home}tokenizer.json" in files:
        with suppress(Unobserved):
            return {number: token for token, number in token_ids(files, home).items()}
    tokens = {n: t for t, n in directory.mapping(f"{home}vocab.json").items() if type(n) is int}
    with suppress(Unobserved):
        tokens = tokens or dict(enumerate(files.read(f"{home}tokenizer.model", read_pieces)))
    if tokens:
        tokens |= {n: t for t, n in directory.mapping(f"{home}added_tokens.json").items() if type(n) is int}
        added = tokenizer_config(files, home).get("added_tokens_decoder")
        for number, token in added.items() if isinstance(added, dict) else ():
            if number.isdecimal():
                tokens[int(number)] = str(_content(token))
    return tokens


def setup_of_gguf(model: GgufModel) -> ModelSetup:
    every = list(map(str, model.array("tokenizer.ggml.tokens")))
    tokens = {number: token for number, token in enumerate(every) if token != f"[PAD{number}]"}
    stops = ids_in([model.values.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")])
    template = model.values.get("tokenizer.chat_template")
    return ModelSetup(
        model.path,
        values_in_gguf(model),
        tokens,
        None,
        stops,
        template if isinstance(template, str) else None,
        has_tokenizer=True,
        adds_start=model.values.get("tokenizer.ggml.add_bos_token") is not False,
        respells_tokens=model.values.get("tokenizer.ggml.model") not in ("llama", "gpt2"),
        padding=len(every) - len(tokens),
        rules=rules_in_gguf(model),
    )


def vocabulary_digest(tokens: dict[int, str], size: int) -> str:
    """Digest the tokens below an id. llama.cpp spells SentencePiece's mark as a space in added ones."""
    spelled = sorted((number, token.replace("▁", " ")) for number, token in tokens.items() if number < size)
    return hashlib.sha256(msgspec.json.encode(spelled)).hexdigest()[:16]
