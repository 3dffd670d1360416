"""Tests that the attention backend leaves the gradient alone.

It applies where a key names a backend, or a model of transformers has one. It changes that to eager
attention.
"""

from asrun.rehearse.equivalences.variants import Unchanged, Variant
from asrun.rehearse.results import DoesNotApply
from asrun_verify.context.meaning import meant_by
from asrun_verify.settings.naming.kernels import is_a_fast_attention, plain_attention_among

ID = "same_attention"


def plan(unchanged: Unchanged) -> Variant:
    field, key = unchanged.field("attn_implementation"), unchanged.key("attn_implementation")
    is_typed = field is not None and field.origin != "default"
    change = "eager attention instead" + (f" of {meant_by(field)}" if field else "")
    if unchanged.first.has_backends:
        doubt = None if is_typed else "the library chose that backend"
        if unchanged.design.has_own_masks:
            doubt = (
                "the script marks what may be attended to, perhaps in a way that only its own backend reads"
            )
        return Variant(unchanged.varied("eager attention"), change, may_be_meant=doubt)
    if key is None or not is_a_fast_attention(key.value):
        raise DoesNotApply("no flag or config key names an attention backend other than the plain one")
    plain = plain_attention_among(key.choices)
    return Variant(
        unchanged.varied("first step", [(key, plain)]), f"{plain} instead of {key.value}", key.name
    )
