"""Tests that compiling leaves the gradient alone.

It applies where the model is compiled. The first trial compiles nothing, and this one does as the script
says.
"""

from asrun.rehearse.equivalences.variants import Unchanged, Variant
from asrun.rehearse.results import DoesNotApply

ID = "same_compiled"


def plan(unchanged: Unchanged) -> Variant:
    if (field := unchanged.field("torch_compile")) is None:
        raise DoesNotApply("the model is not compiled")
    return Variant(unchanged.varied("compiled"), "the model compiled", field.name)
