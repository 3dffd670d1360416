"""Words how much of a fine-tune's update a coarser type has kept, for merges, casts and quantisations."""

import math
from typing import NamedTuple

MOSTLY_LOST = 0.25
"""The projection on the update below which less than half of its size is left."""
_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class Survival(NamedTuple):
    """What to tell the user of the update that survived."""

    observed: str
    warning: str | None


def size_kept(share: float) -> float:
    """Turn a projection on the update into the share of the update's norm that is left.

    Rounding keeps some elements' changes and drops the others, so the projection is a share of the squared
    norm. It is the root that follows the change in a model's outputs.
    """
    return math.sqrt(min(max(share, 0.0), 1.0))


def kept_update(
    share: float, dtype: str, advice: str = "save in float32, or serve the adapter unmerged"
) -> Survival:
    """Word how much of the update a type kept. `share` is the projection, `Difference.survived`."""
    kind, percent = _TYPES.get(dtype, dtype), f"{size_kept(share):.0%}"
    warning = (
        f"rounding to {kind} kept only {percent} of the training's update, so the model is nearer its base"
    )
    return Survival(
        f"{kind} kept {percent} of the update", f"{warning}; {advice}" if share < MOSTLY_LOST else None
    )
