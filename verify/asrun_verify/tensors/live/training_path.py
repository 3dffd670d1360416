"""Tells an earlier state or an average of the trained weights from weights that were changed otherwise."""

import math
from collections.abc import Iterable
from itertools import pairwise

from asrun_schema.probe_evidence.weights import WeightTrail

_ROUNDING = 2.0**-8


def is_on_path(trails: Iterable[list[WeightTrail]], name: str, values: list[float]) -> bool:
    """Tell whether a matrix's values lie in the ranges that they covered during the launches.

    Any state of the training does, and so does any average of such states. A trail skips steps, so the values
    may lie outside by half of their longest move between two of its points. The ranges of a long training
    from scratch take in zero, so values of less than half their smallest size do not count either.
    """
    paths = [
        [own for point in trail if len(own := point.values.get(name, [])) == len(values)] for trail in trails
    ]
    points, size = [point for path in paths for point in path], math.hypot(*values)
    if not points or size < min(math.hypot(*point) for point in points) / 2:
        return False
    nearest = [min(max(value, min(had)), max(had)) for value, *had in zip(values, *points, strict=True)]
    longest = max((math.dist(*pair) for path in paths for pair in pairwise(path)), default=0.0)
    return math.dist(values, nearest) <= longest / 2 + _ROUNDING * size
