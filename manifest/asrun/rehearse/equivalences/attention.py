"""Tests that the attention backend leaves the gradient alone.

It applies where a key names a backend, or a model of transformers has one. It changes that to eager
attention.
"""

from asrun.rehearse.equivalences.variants import Unchanged, Variant
from asrun.rehearse.results import DoesNotApply
from asrun_verify.context.meaning import meant_by
from asrun_verify.settings.naming.kernels import names_a_fast_attention, plain_among

ID = "same_attention"


def plan(unchanged: Unchanged) -> Variant:
    key = next((key for key in unchanged.start.keys if names_a_fast_attention(key.name, key.value)), None)
    field, is_stock = unchanged.field("attn_implementation"), unchanged.first.has_backends
    doubt = None
    if is_stock and unchanged.design.has_own_masks:
        doubt = "the script marks what may be attended to, perhaps in a way that only its own backend reads"
    elif unchanged.design.scores_padding:
        doubt = "the loss reads a position of padding, which backends may fill differently"
    if key and (plain_among(key.choices) or key.field.setting == "attn_implementation" or not is_stock):
        plain = plain_among(key.choices) or "eager"
        order = unchanged.varied("first step", [(key, plain)])
        return Variant(order, f"{key.name} {plain} instead of {key.value}", key.name, may_be_meant=doubt)
    if not is_stock:
        raise DoesNotApply("no flag or config key names an attention backend other than the plain one")
    if field is None or field.origin == "default":
        doubt = doubt or "the library chose that backend"
    change = "eager attention instead" + (f" of {meant_by(field)}" if field else "")
    return Variant(unchanged.varied("eager attention"), change, may_be_meant=doubt)
