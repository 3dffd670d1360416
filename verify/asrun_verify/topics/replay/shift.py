"""Measures how a subject's shift from the base follows the trained model's shift."""

import math
from statistics import fmean, quantiles
from typing import NamedTuple

_NEARLY_CERTAIN = -1e-3
"""Above this log-probability, the odds depend on the last digits that a server prints."""
_NINTH_DECILE = 1.645
"""Nine in ten normally distributed errors are smaller than so many standard deviations."""


class Point(NamedTuple):
    """One output, under the base, the trained model and the subject."""

    group: int
    """The outputs of one prediction share their errors."""
    base: float
    trained: float
    found: float


class Shift(NamedTuple):
    """A straight line through the subject's shift against the trained one."""

    size: float
    """How far the training moved the outputs, as a standard deviation."""
    share: float
    """The line's slope, which is 1 for the trained model and 0 for its base."""
    error: float
    """The slope's standard error."""
    scatter: float
    """How far the subject lies from the line, as a standard deviation."""


def log_odds(log_probability: float) -> float:
    """Turn a log-probability into log-odds, which rounding moves about as far for any token."""
    value = min(log_probability, _NEARLY_CERTAIN)
    return value - math.log(-math.expm1(value))


def typical(differences: list[float]) -> float:
    """Return a deviation that ignores the worst tenth, as where rounding sent a token to another expert."""
    return quantiles(map(abs, differences), n=10)[-1] / _NINTH_DECILE


def fit(points: list[Point]) -> Shift:
    """Fit the line. It has an offset, because rounding and training both lower most likely tokens."""
    xs, ys = _centred([p.trained - p.base for p in points]), _centred([p.found - p.base for p in points])
    if not (squares := sum(x * x for x in xs)):
        return Shift(0.0, 0.0, math.inf, math.hypot(*ys) / math.sqrt(len(ys)))
    share = sum(x * y for x, y in zip(xs, ys, strict=True)) / squares
    residuals = [y - share * x for x, y in zip(xs, ys, strict=True)]
    pulls: dict[int, float] = {}
    for point, x, residual in zip(points, xs, residuals, strict=True):
        pulls[point.group] = pulls.get(point.group, 0.0) + x * residual
    root = math.sqrt(len(points))
    return Shift(
        math.sqrt(squares) / root, share, math.hypot(*pulls.values()) / squares, math.hypot(*residuals) / root
    )


def _centred(values: list[float]) -> list[float]:
    mean = fmean(values)
    return [value - mean for value in values]
