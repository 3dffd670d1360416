"""Encodes some fixed texts with a saved tokenizer, to tell other rules from another spelling of the same."""

from contextlib import suppress

import msgspec

from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.tokenization import digest_of
from asrun_verify.storage.parsed_files import Files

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


def encode_trial_texts(files: Files) -> list[str]:
    """Digest each text's ids. The list is empty if `tokenizers` is not installed, or refuses the file."""
    with suppress(Exception):  # The library raises plain exceptions.
        from tokenizers import Tokenizer

        saved = files.document(f"{Directory(files).home}tokenizer.json")
        rules = {key: saved.get(key) for key in ("normalizer", "pre_tokenizer")}
        rules["model"] = {key: value for key, value in saved["model"].items() if key != "dropout"}
        tokenizer = Tokenizer.from_str(msgspec.json.encode(rules).decode())
        return [digest_of(tokenizer.encode(text).ids) for text in _TEXTS]
    return []
