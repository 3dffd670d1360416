"""Tells which settings claim to leave the mathematics alone."""

from asrun_schema.values import unpack
from asrun_verify.topics.rehearsal import IDS
from asrun_verify.verdicts import FieldReport

EQUIVALENCES = frozenset([*IDS["equivalences"].split(), "documents_apart"])
"""The checks that test such a claim."""
_FOR_SPEED_OR_MEMORY = (
    *("gradient_checkpointing", "gradient_accumulation_steps", "attn_implementation", "use_liger_kernel"),
    *("torch_compile", "packing", "neat_packing", "padding_free"),
)


def turns_on(value: object) -> bool:
    """Tell whether a value asks for something, which an accumulation of 1 and eager attention do not."""
    return value is True or (bool(value) and value not in (1, "eager"))


def claims_an_equivalence(field: FieldReport) -> bool:
    is_typed = field.origin != "default" and field.setting in _FOR_SPEED_OR_MEMORY
    return is_typed and turns_on(unpack(field.asked))
