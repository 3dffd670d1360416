"""Takes the last look at what is about to be recorded: names, reasons and parameters are users' texts too."""

import re
from typing import Any

import msgspec

from asrun_verify.values.scrubbing import publishable

_SUSPECT = re.compile(rb"[/=@\\\\]|--|\w:|hf_|sk-|gh[pousr]_")


def scrubbed(encoded: bytes) -> bytes:
    """Return the same JSON, with every text in it fit to publish."""
    if not _SUSPECT.search(encoded):
        return encoded
    document = msgspec.json.decode(encoded)
    clean = _clean(document)
    return encoded if clean == document else msgspec.json.encode(clean)


def _clean(value: Any) -> Any:
    if isinstance(value, list):
        return [_clean(item) for item in value]
    if isinstance(value, dict):
        return {_clean(key): _clean(item) for key, item in value.items()}
    return publishable(value) if isinstance(value, str) and _SUSPECT.search(value.encode()) else value
