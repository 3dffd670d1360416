"""Says how far llama.cpp's quantiser moves values, for each of its types.

`benchmarks/quantisation.py` measures this, with the real quantiser, on a real model's weights.
"""

from typing import NamedTuple


class Limits(NamedTuple):
    """The distances, as `Distances` defines them, that a type's rounding explains."""

    usual: float
    """The distance of a whole tensor, as it was measured."""
    block: float
    element: float

    @property
    def whole(self) -> float:
        return min(3 * self.usual, _NO_NEARER_THAN_ZEROS)


_NO_NEARER_THAN_ZEROS = 1.05
"""Even a block that is rounded away altogether is at a distance of 1. Unrelated values are at about 1.4."""
_ANY_ELEMENT = 2.0
_LIMITS = {
    "Q8_0": Limits(0.006, 0.03, 0.007),
    "Q6_K": Limits(0.018, 0.15, 0.04),
    "Q5_K": Limits(0.037, 0.2, 0.1),
    "Q5_1": Limits(0.039, 0.2, 0.04),
    "Q5_0": Limits(0.044, 0.2, 0.07),
    "Q4_K": Limits(0.073, 0.3, 0.17),
    "Q4_1": Limits(0.08, 0.35, 0.075),
    "Q4_0": Limits(0.089, 0.35, 0.135),
    "IQ4_NL": Limits(0.078, 0.35, 0.25),
    "IQ4_XS": Limits(0.078, 0.35, 0.25),
    "MXFP4": Limits(0.117, 0.45, 0.27),
    "Q3_K": Limits(0.154, 0.5, 0.4),
    "IQ3_S": Limits(0.17, 0.7, 1.0),
    "IQ3_XXS": Limits(0.216, 0.8, 1.0),
    "Q2_K": Limits(0.303, 0.85, 0.7),
    "IQ2_S": Limits(0.271, _NO_NEARER_THAN_ZEROS, _ANY_ELEMENT),
    "IQ2_XS": Limits(0.315, _NO_NEARER_THAN_ZEROS, _ANY_ELEMENT),
    "IQ2_XXS": Limits(0.36, _NO_NEARER_THAN_ZEROS, _ANY_ELEMENT),
    "IQ1_M": Limits(0.475, _NO_NEARER_THAN_ZEROS, _ANY_ELEMENT),
    "IQ1_S": Limits(0.509, _NO_NEARER_THAN_ZEROS, _ANY_ELEMENT),
    "Q1_0": Limits(0.614, _NO_NEARER_THAN_ZEROS, 1.05),
    "TQ1_0": Limits(0.818, _NO_NEARER_THAN_ZEROS, 0.51),
    "TQ2_0": Limits(0.818, _NO_NEARER_THAN_ZEROS, 0.51),
}
_IGNORE_IMPORTANCE = ("Q8_0", "MXFP4", "Q1_0", "TQ1_0", "TQ2_0")


def limits_of(kind: str, has_importance_matrix: bool = False) -> Limits | None:
    """Return a quantised type's limits, or None if it has not been measured.

    With an importance matrix the quantiser gives up a value that hardly matters, however large it is.
    """
    limits = _LIMITS.get(kind)
    if limits and has_importance_matrix and kind not in _IGNORE_IMPORTANCE:
        return Limits(max(limits.usual, 0.05), _NO_NEARER_THAN_ZEROS, _ANY_ELEMENT)
    return limits
