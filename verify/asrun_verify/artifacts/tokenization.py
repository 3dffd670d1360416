"""Digests the rules by which a tokenizer cuts a text into tokens, so that equivalent spellings are equal."""

from typing import Any

from asrun_schema.probe_evidence.tokens import digest_of
from asrun_verify.artifacts.gguf_files import GgufModel

MERGES, ORDER, NAME_IN_GGUF = "merges", "order of merges", "pre-tokenizer's name"
_OPTIONS = ("byte_fallback", "ignore_merges", "fuse_unk", "continuing_subword_prefix", "end_of_word_suffix")
_IN_GGUF_FOR_A_SPACE = chr(ord(" ") + 256)


def rules_of(tokenizer: Any) -> dict[str, str]:
    """Digest each part of a tokenizer.json, by the name that a report gives it."""
    if not isinstance(tokenizer, dict) or not isinstance(model := tokenizer.get("model"), dict):
        return {}
    merges, vocabulary = model.get("merges"), model.get("vocab")
    options = {key: model[key] for key in _OPTIONS if model.get(key)}
    return {
        "normaliser": digest_of(_stages(tokenizer.get("normalizer"))),
        "pre-tokenizer": digest_of(_stages(tokenizer.get("pre_tokenizer"))),
        "model options": digest_of([options, _scores(vocabulary)]),
        **_of_merges(merges if isinstance(merges, list) else []),
    }


def rules_in_gguf(model: GgufModel) -> dict[str, str]:
    """Digest what a GGUF file has of those rules. llama.cpp works out SentencePiece's merges from scores."""
    if model.values.get("tokenizer.ggml.model") != "gpt2":
        return {}
    name = str(model.values.get("tokenizer.ggml.pre", "default"))
    return {NAME_IN_GGUF: name, **_of_merges(model.array("tokenizer.ggml.merges"))}


def _of_merges(merges: list[Any]) -> dict[str, str]:
    """Digest merges that are written as texts or as pairs."""
    texts = [
        " ".join(str(part).replace(" ", _IN_GGUF_FOR_A_SPACE) for part in each)
        if isinstance(each, list)
        else str(each)
        for each in merges
    ]
    return {MERGES: digest_of(sorted(set(texts))), ORDER: digest_of(list(dict.fromkeys(texts)))}


def _scores(vocabulary: Any) -> list[str]:
    """List a unigram model's scores, without the last digits, which change when it is saved again."""
    rows = vocabulary if isinstance(vocabulary, list) else []
    return [f"{row[-1]:.6g}" for row in rows if isinstance(row, list) and row and type(row[-1]) is float]


def _stages(part: Any) -> list[Any]:
    """List the stages of a normaliser or a pre-tokenizer, without what only concerns offsets."""
    if not isinstance(part, dict):
        return []
    if part.get("type") == "Sequence":
        inner = part.get("normalizers") or part.get("pretokenizers")
        return [stage for each in inner for stage in _stages(each)] if isinstance(inner, list) else []
    defaults = {"use_regex": True} if part.get("type") == "ByteLevel" else {}
    return [defaults | {key: value for key, value in part.items() if key != "trim_offsets"}]
