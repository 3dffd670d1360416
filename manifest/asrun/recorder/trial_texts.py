"""Encodes some fixed texts with a tokenizer, to tell other rules from another spelling of the same."""

from contextlib import suppress
from typing import Any

from asrun_schema.probe_evidence.tokens import digest_of

_TEXTS = (
    "The quick brown fox jumps over the lazy dog, and then it rests under another tree.",
    "Q: What is one plus two? A: It's three; I'd say so, and THEY'LL agree (won't they?)",
    "In 2024, 1234567 people paid $3.50 each, or 12% more than on 01/02/1999.",
    "def total(rows):\n    return sum(row['unit_price'] * row.countOf for row in rows)\n\n\tpass\r\n",
    "Internationalization, misunderstandings and electroencephalography are uncharacteristically long.",
    "Café naïve Ångström Straße, cafe\u0301, \ufb01ne \uff21\uff22 x\u00b2",
    "Привет, мир! 你好世界。こんにちは 안녕하세요 مرحبا नमस्ते 🙂",
)
"""None begins with a space or holds a special token. There, releases of transformers differ on one model."""


def trials_of(tokenizer: Any) -> list[str]:
    """Digest each text's ids under a `tokenizers.Tokenizer`, which is left as it is.

    Its stages are called one by one, because `encode` would pad, cut and add special tokens. The list is
    empty if it cuts texts at random, or refuses one.
    """
    with suppress(Exception):  # The library raises plain exceptions.
        if not (getattr(tokenizer.model, "dropout", None) or getattr(tokenizer.model, "alpha", None)):
            return [digest_of(_ids(tokenizer, text)) for text in _TEXTS]
    return []


def _ids(tokenizer: Any, text: str) -> list[int]:
    normaliser, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    text = text if normaliser is None else normaliser.normalize_str(text)
    pieces = [text] if splitter is None else [piece for piece, _ in splitter.pre_tokenize_str(text)]
    return [token.id for piece in pieces for token in tokenizer.model.tokenize(piece)]
