"""Tests that fused kernels leave the gradient alone.

It applies where a switch that is on is named after a kernel. It turns all such switches off.
"""

from asrun.rehearse.equivalences.variants import Unchanged, Variant
from asrun.rehearse.results import CannotTest, DoesNotApply
from asrun_verify.settings.naming.kernels import switches_a_kernel
from asrun_verify.values.wording import listed

ID = "same_kernels"


def plan(unchanged: Unchanged) -> Variant:
    keys = [key for key in unchanged.start.keys if key.value is True and switches_a_kernel(key.name)]
    if keys:
        order = unchanged.varied("first step", [(key, False) for key in keys])
        return Variant(order, f"{listed(key.name for key in keys)} off", keys[0].name)
    if field := unchanged.field("use_liger_kernel"):
        raise CannotTest(f"{field.name} is set in the code, where asrun cannot change it")
    raise DoesNotApply("no flag or config key switches a fused kernel on")
