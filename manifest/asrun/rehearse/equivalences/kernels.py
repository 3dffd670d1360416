"""Tests that fused kernels leave the gradient alone.

It applies where a key or its value is named after a kernel. It turns all such keys off.
"""

from asrun.rehearse.equivalences.variants import Unchanged, Variant
from asrun.rehearse.results import CannotTest, DoesNotApply
from asrun_verify.settings.naming.kernels import without_its_kernel
from asrun_verify.values.wording import listed

ID = "same_kernels"


def plan(unchanged: Unchanged) -> Variant:
    offs = ((key, without_its_kernel(key.name, key.value, key.choices)) for key in unchanged.start.keys)
    if values := [(key, value) for key, value in offs if value is not None]:
        change = listed(f"{key.name} {value or 'off'}" for key, value in values)
        return Variant(unchanged.varied("first step", values), change, values[0][0].name)
    if field := unchanged.field("use_liger_kernel"):
        raise CannotTest(f"{field.name} is set in the code, where asrun cannot change it")
    raise DoesNotApply("no flag or config key switches a fused kernel on")
