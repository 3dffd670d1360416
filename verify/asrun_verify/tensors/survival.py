"""Words how much of a fine-tune's update a coarser type has kept, for merges, casts and quantisations."""

from typing import NamedTuple

MOSTLY_LOST = 0.5
_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class Survival(NamedTuple):
    """What to tell the user of the update that survived."""

    observed: str
    warning: str | None


def kept_update(
    share: float, dtype: str, advice: str = "save in float32, or serve the adapter unmerged"
) -> Survival:
    """Word the share of the update that a type kept, as `Difference.survived` measures it."""
    kind, percent = _TYPES.get(dtype, dtype), f"{min(max(share, 0.0), 1.0):.0%}"
    warning = (
        f"rounding to {kind} kept only {percent} of the training's update, so the model is nearer its base"
    )
    return Survival(
        f"{kind} kept {percent} of the update", f"{warning}; {advice}" if share < MOSTLY_LOST else None
    )
