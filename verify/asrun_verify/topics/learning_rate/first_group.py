"""Tells whether a log's learning rate is that of a first group which was meant to run below the others."""

from asrun_schema.values import unpack
from asrun_verify.context.sources import Sources
from asrun_verify.settings.naming.related import RATE_OF_A_PART
from asrun_verify.topics.learning_rate.series import same_rate
from asrun_verify.values.numbers import finite

_DEPTHS = range(2, 131)
_DECAY_GRID = 200
"""People write a layer-wise decay as a multiple of 0.005, such as 0.9 or 0.975."""


def why_lower(sources: Sources, logged: float, configured: float) -> str | None:
    """Say what makes this lower peak out of the configured one, or return None if nothing is seen to.

    A plain fraction, such as a half or a tenth, needs a key that asks for it: an optimizer that was built
    with the wrong number leaves the same log.
    """
    if not 0 < logged < configured:
        return None
    share = logged / configured
    for field in sources.context.fields:
        is_about_a_part = not field.setting and RATE_OF_A_PART.search(field.name.lower())
        value = finite(unpack(field.value)) if is_about_a_part and field.origin != "default" else None
        if value and (same_rate(value, logged) or _is_a_power(share, value)):
            return f"what {field.name} asks for"
    for depth in _DEPTHS:
        decay = round(share ** (1 / depth) * _DECAY_GRID) / _DECAY_GRID
        if 0.5 < decay < 1 and same_rate(decay**depth, share):
            return f"the configured value times {decay} to the power of {depth}, as in layer-wise decay"
    return None


def _is_a_power(share: float, factor: float) -> bool:
    """Tell whether multiplying or dividing by the factor, once or for each layer, gives this share."""
    decay = min(abs(factor), 1 / abs(factor))
    return decay < 1 and any(same_rate(decay**depth, share) for depth in (1, *_DEPTHS))
