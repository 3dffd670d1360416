"""Reads text as people's editors and tools store it."""

import math
import re

from asrun_verify.errors import Unreadable

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252"]
_POINTER = re.compile(rb"(?:\xef\xbb\xbf)?version https://(git-lfs|hawser)\.github\.com/spec/v1\s")


def refuse_pointer(head: bytes) -> None:
    if _POINTER.match(head):
        raise Unreadable("it is only a Git LFS pointer; run `git lfs pull`")


def decode(data: bytes) -> str:
    """Return the text without its byte-order mark, and with LF line ends."""
    from charset_normalizer import from_bytes

    refuse_pointer(data)
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    if not readings:
        raise Unreadable("it is not text in UTF-8, UTF-16, UTF-32 or Windows-1252")
    # Not `best()`, which goes by likeness to prose, and takes some valid UTF-8 for Windows-1252.
    text = min(readings, key=lambda one: ("\0" in str(one), one.encoding != "utf_8"))
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def encodable(text: str) -> str:
    """Replace any half of a surrogate pair, which an escape can spell and no report could be written with."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def weight_of(value: object) -> int:
    """Return how many values this one counts as against a limit, since a reference can repeat a long text."""
    return 1 + len(value) // 64 if isinstance(value, (str, bytes, bytearray)) else 1
