"""Limits a document's depth and breadth, whatever this Python's stack and memory would allow."""

DEEPEST = 100
MOST_VALUES = 50_000_000
_SQUARE = bytes.maketrans(b"{}", b"[]")
_OTHERS = bytes(set(range(256)) - set(b'[]{}"'))


def has_too_many(data: bytes, separators: bytes = b",[{") -> bool:
    """Tell whether a document may hold more values than the limit.

    Each separator may begin a value, and a value takes many times its bytes in memory.
    """
    return len(data) > MOST_VALUES and sum(map(data.count, separators)) > MOST_VALUES


def is_too_deep(json: bytes) -> bool:
    """Tell whether JSON is nested beyond the limit. It takes the innermost brackets away, level by level,
    without parsing anything.
    """
    if b"\\" in json:
        json = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = json.translate(_SQUARE, _OTHERS)
    if len(marks) <= DEEPEST:
        return False
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    if b"[" * (DEEPEST + 1) in brackets:
        return True
    for _ in range(DEEPEST):
        if b"[]" not in brackets:
            return brackets.count(b"[") > DEEPEST
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)
