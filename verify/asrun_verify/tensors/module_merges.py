"""Works out what merging one module of an adapter makes of a base's weight and bias."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from asrun_verify.errors import Unobserved
from asrun_verify.tensors.adapter_parts import AdapterParts, Parts
from asrun_verify.tensors.source import InMemory, TensorSource
from asrun_verify.tensors.updates import Factors, PlusProduct, Rescaled, WithRows, norms
from asrun_verify.tensors.views import Joined, Stretch

_OF_LORA = {
    "lora_A",
    "lora_B",
    "lora_embedding_A",
    "lora_embedding_B",
    "lora_B.bias",
    "lora_magnitude_vector",
}


def merged_weights(
    adapter: AdapterParts, module: str, parts: Parts, weight: TensorSource
) -> Iterator[TensorSource]:
    """Yield what the weight may become, the likeliest first, and nothing if the shapes do not fit.

    Raises `Unobserved` if the merge of such a module cannot be worked out.
    """
    if len(weight.shape) < 2 or not weight.size:
        return
    if parts.keys() == {"ia3_l"}:
        yield from _with_ia3(adapter, parts["ia3_l"], weight)
    elif parts.keys() == {"trainable_tokens_delta"}:
        yield from _with_tokens(adapter.token_indices(module), parts["trainable_tokens_delta"], weight)
    else:
        yield from _with_lora(adapter, module, parts, weight)


def lora_matrices(parts: Parts) -> tuple[TensorSource, TensorSource]:
    """Return a LoRA module's A and B. Raises `Unobserved` if it has other parts, or these do not fit."""
    down, up = (parts.get(f"lora_{side}") or parts.get(f"lora_embedding_{side}") for side in "AB")
    if unknown := sorted(parts.keys() - _OF_LORA):
        raise Unobserved(f"asrun cannot work out a merge with {unknown[0]}")
    if not (down and up and down.size and up.size and min(len(down.shape), len(up.shape)) > 1):
        raise Unobserved("one of LoRA's two matrices is absent or empty")
    if up.size != up.shape[0] * down.shape[0]:
        raise Unobserved("LoRA's two matrices cannot be multiplied")
    return down, up


def _layouts(adapter: AdapterParts, weight: TensorSource) -> list[bool]:
    """List whether the weight may be stored with its inputs first, as GPT-2's are, the likelier first.

    PEFT corrects `fan_in_fan_out` layer by layer, so the shapes decide wherever they can.
    """
    stated = bool(adapter.config.get("fan_in_fan_out")) and len(weight.shape) == 2
    is_open = len(weight.shape) == 2 and weight.shape[0] != weight.shape[1]
    return [stated, not stated] if is_open else [stated]


def _with_lora(
    adapter: AdapterParts, module: str, parts: Parts, weight: TensorSource
) -> Iterator[TensorSource]:
    down, up = lora_matrices(parts)
    rank, is_embedding = down.shape[0], "lora_embedding_A" in parts
    product, scale = (up.shape[0], math.prod(down.shape[1:])), adapter.scale(module, rank)
    for is_transposed in [True] if is_embedding else _layouts(adapter, weight):
        if product[:: -1 if is_transposed else 1] != (weight.shape[0], math.prod(weight.shape[1:])):
            continue
        is_linear = len(weight.shape) == 2 and not is_embedding
        initial = adapter.initial(rank, scale, is_transposed) if is_linear else None
        factors = partial(adapter.product, down, up, scale, is_transposed)
        merged: TensorSource = PlusProduct(weight, factors, up.dtype, initial)
        if magnitude := parts.get("lora_magnitude_vector"):
            merged = _with_magnitude(merged, magnitude, int(is_transposed))
        yield merged


def _with_magnitude(direction: TensorSource, magnitude: TensorSource, axis: int) -> TensorSource:
    """Give each output's weights the norm that DoRA trained for it."""
    if magnitude.size != direction.shape[axis]:
        raise Unobserved("DoRA's magnitudes do not fit the layer")
    return Rescaled(
        direction, axis, lambda each: magnitude.whole().ravel() / norms(each, axis), magnitude.dtype
    )


def _scales_inputs(scales: TensorSource) -> bool:
    return len(scales.shape) > 1 and scales.shape[0] == 1 and scales.size > 1


def _with_ia3(adapter: AdapterParts, scales: TensorSource, weight: TensorSource) -> Iterator[TensorSource]:
    if len(weight.shape) > 2:
        raise Unobserved("asrun cannot work out the merge of IA3 into a convolution")
    for is_transposed in _layouts(adapter, weight):
        if scales.size == weight.shape[axis := int(_scales_inputs(scales) != is_transposed)]:
            yield Rescaled(weight, axis, lambda _: scales.whole().ravel(), scales.dtype)


def _with_tokens(indices: list[int], rows: TensorSource, weight: TensorSource) -> Iterator[TensorSource]:
    if len(weight.shape) != 2 or rows.shape != (len(indices), weight.width):
        return
    if added := {index for index in indices if index >= weight.height}:
        if added != set(range(weight.height, weight.height + len(added))):
            raise Unobserved("the embedding was resized, and the adapter holds only some of its new rows")
        zeros = InMemory(weight.name, np.zeros((len(added), weight.width)))
        weight = Joined(weight.name, [weight, zeros], (weight.height + len(added), weight.width))
    yield WithRows(weight, indices, rows)


def merged_bias(
    adapter: AdapterParts, module: str, parts: Parts, bias: TensorSource | None
) -> TensorSource | None:
    """Return what the module's bias becomes, or None if the merge leaves it alone."""
    if bias and (scales := parts.get("ia3_l")) and not _scales_inputs(scales) and scales.size == bias.size:
        return Rescaled(bias, 0, lambda _: scales.whole().ravel(), scales.dtype)
    if (own := parts.get("lora_B.bias")) is None:
        return None
    if bias is None or bias.size != own.size:
        raise Unobserved("the adapter has a bias for a layer that has none")
    scale = adapter.scale(module, lora_matrices(parts)[0].shape[0])
    column = Stretch(own, (own.size, 1))
    return PlusProduct(bias, lambda: Factors(column.whole(), np.full((1, 1), scale, np.float32)), own.dtype)
