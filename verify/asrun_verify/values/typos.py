"""Decides whether one name is a typo for another."""

import re

_SHORTEST_WORD = 4
"""A letter's difference in a shorter word makes another word: `top_k` and `top_p`."""


def is_typo(typed_name: str, known: str) -> bool:
    """Tell whether two names differ only in case and separators, or in one letter added, changed or moved."""
    first, second = (re.split(r"[-_]", name.lower()) for name in (typed_name, known))
    if "".join(first) == "".join(second):
        return typed_name != known
    changed = [(a, b) for a, b in zip(first, second, strict=False) if a != b]
    if len(first) != len(second) or len(changed) != 1 or max(map(len, changed[0])) < _SHORTEST_WORD:
        return False
    return _is_one_edit(*changed[0])


def _is_one_edit(a: str, b: str) -> bool:
    """Tell whether one letter was added, changed or moved. A digit does not count: `beta1` is no typo for
    `beta2`.
    """
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    while a and b and a[-1] == b[-1]:
        a, b = a[:-1], b[:-1]
    return (max(len(a), len(b)) == 1 or (len(a) == 2 and a == b[::-1])) and (a + b).isalpha()
