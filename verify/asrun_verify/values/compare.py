"""Decides when two values are the same value."""

import math
from typing import Any

from asrun_schema.values import Content
from asrun_verify.values.numbers import number


def same(left: Any, right: Any, rel: float = 0.0) -> bool:
    """Tell whether two values are equal as data: a text equals its digest, `5e-5` is a number, NaN equals
    NaN, and true is not 1.
    """
    if isinstance(left, Content) or isinstance(right, Content):
        first, second = as_content(left), as_content(right)
        return first is not None and second is not None and first.matches(second)
    if isinstance(left, (list, tuple)) and isinstance(right, (list, tuple)):
        return len(left) == len(right) and all(same(a, b, rel) for a, b in zip(left, right, strict=True))
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same(left[key], right[key], rel) for key in left)
    if isinstance(left, str) and isinstance(right, str):
        return left == right
    x, y = number(left), number(right)
    if x is None or y is None:
        return x is y and bool(left == right)
    inexact = rel > 0 and (isinstance(x, float) or isinstance(y, float))
    return x == y or (x != x and y != y) or (inexact and math.isclose(x, y, rel_tol=rel))


def as_content(value: Any) -> Content | None:
    if isinstance(value, str):
        return Content.of_text(value)
    return value if isinstance(value, Content) else None


def another(value: Any) -> Any:
    """Return a value of the same kind that is plainly not this one, for a counterfactual."""
    if isinstance(value, bool):
        return not value
    if (amount := number(value)) is not None and not isinstance(value, str):
        return amount * 2 if amount and abs(amount) < 1e300 else 1
    if isinstance(value, str):
        return another(number(value)) if number(value) is not None else value + "-other"
    if isinstance(value, Content):
        return Content.of_text(value.sha256 + "-other")
    return [*value, "other"] if isinstance(value, list) else "other"
