"""Reads numbers, however a file spells them."""

import re
from typing import Any

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_LONGEST_RUN = 10**12


def number(value: Any) -> int | float | None:
    """Return the number that a value is or spells (PyYAML reads `5e-5` as a string), if any."""
    if isinstance(value, str) and len(value) < 400 and _NUMBER.fullmatch(text := value.strip()):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return value if isinstance(value, (int, float)) and not isinstance(value, bool) else None


def count(value: Any) -> int | None:
    """Return a whole number of steps, however it is spelled."""
    amount = number(value)
    return int(amount) if amount is not None and 0 <= amount <= _LONGEST_RUN and amount % 1 == 0 else None


def finite(value: Any) -> float | None:
    amount = value if type(value) is float else number(value)
    return amount if amount is not None and abs(amount) < 1e300 else None
