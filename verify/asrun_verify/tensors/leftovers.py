"""Accounts for the tensors that only one of two models has: a tied copy, a computed table, or a loss."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from asrun_schema.probe_evidence.merges import Mismatch
from asrun_verify.errors import Unobserved
from asrun_verify.readers.tensors.elements import Values
from asrun_verify.tensors.adapted import Expected
from asrun_verify.tensors.adapter_parts import part_of
from asrun_verify.tensors.difference import is_equal
from asrun_verify.tensors.matching import Matching, Piece
from asrun_verify.tensors.names import indices_of, pattern_of
from asrun_verify.tensors.source import TensorSource

_LARGEST_TABLE = 1 << 24


class Configs(NamedTuple):
    """The config.json of a saved model and of its source. One that is absent is empty."""

    found: Mapping[str, Any]
    source: Mapping[str, Any]


def text_option(config: Mapping[str, Any], key: str) -> Any:
    """Return an option of a model, which a multimodal one keeps with its language model's."""
    inner = config.get("text_config")
    return config.get(key, inner.get(key) if isinstance(inner, dict) else None)


def is_tied(config: Mapping[str, Any]) -> bool:
    """Tell whether a loader may take the head from the embedding. transformers 4 leaves out a true value."""
    return text_option(config, "tie_word_embeddings") is not False


def unaccounted(matching: Matching, expected: Expected, configs: Configs) -> Iterator[tuple[str, Mismatch]]:
    """Yield each tensor that one model has and the other lacks, unless that changes nothing."""
    kept = [found.tensor for found, _ in matching.pairs]
    sources = [each for _, piece in matching.pairs for each in (piece.tensor, piece.before) if each]
    extra = {}
    for name, piece in matching.extra.items():
        if part_of(name):
            yield name, "unmerged"
        elif not (_is_computed(piece.tensor) or _is_tied_copy(name, piece.tensor, sources)):
            extra[name] = piece.tensor.size
            yield name, "extra"
    absent = {
        name: piece
        for name, piece in matching.absent.items()
        if not (
            _is_computed(piece.tensor) or (is_tied(configs.found) and _is_tied_copy(name, piece.tensor, kept))
        )
    }
    yield from _absences(absent, matching, expected, configs, may_be_renamed=bool(extra))


def _absences(
    absent: dict[str, Piece], matching: Matching, expected: Expected, configs: Configs, may_be_renamed: bool
) -> Iterator[tuple[str, Mismatch]]:
    """Tell the tensors that the saved model needs from those of a part that its class may not have."""
    kept = [piece.whole for _, piece in matching.pairs]
    patterns, kept_parts = set(map(pattern_of, kept)), set(map(_part, kept))
    sizes, backbone = Counter(map(_part, absent)), Counter(map(_part, kept)).most_common(1)
    classes = [config.get("architectures") for config in configs]
    is_other_class = all(classes) and classes[0] != classes[1]
    has_new_head = any(expected.before[name] is None for name in expected.before)
    layers = text_option(configs.source, "num_hidden_layers")
    for name, piece in absent.items():
        is_beyond = type(layers) is int and indices_of(name)[:1] >= (layers,)
        if piece.whole in expected.before and not may_be_renamed:
            yield name, "missing"
        elif is_other_class and has_new_head and backbone and _part(name) != backbone[0][0]:
            continue  # The adapter's own head takes its place.
        elif pattern_of(name) in patterns:
            yield name, "left out" if is_beyond else "missing"
        else:
            is_a_whole_part = _part(name) not in kept_parts and sizes[_part(name)] > 2
            yield (
                name,
                "left out" if is_other_class or may_be_renamed or is_beyond or is_a_whole_part else "missing",
            )


def _part(name: str) -> str:
    return name.partition(".")[0]


def _is_tied_copy(name: str, tensor: TensorSource, others: Iterable[TensorSource]) -> bool:
    """Tell whether a matrix outside the layers equals another such, as a tied head does its embedding."""
    if indices_of(name) or not tensor.shape:
        return False
    with suppress(Unobserved):
        alike = (each for each in others if each.shape == tensor.shape and not indices_of(each.name))
        is_shareable = len(tensor.shape) > 1 or name.endswith("decoder.bias")
        return is_shareable and any(is_equal(tensor, each) or is_equal(each, tensor) for each in alike)
    return False


def _is_computed(tensor: TensorSource) -> bool:
    """Tell whether a tensor is a table that a model computes for itself, and that older files also hold.

    These are the positions, a causal mask with its fill value, and the frequencies of rotary embeddings.
    """
    is_square = len(tensor.shape) == 4 and tensor.size == tensor.width**2
    if not 0 < tensor.size <= _LARGEST_TABLE or not (
        is_square or tensor.size == max(tensor.shape, default=1)
    ):
        return False
    try:
        values = tensor.values(0, tensor.size)
    except Unobserved:
        return False
    if is_square:
        return not np.triu(values.reshape(-1, tensor.width), 1).any() and bool(np.isin(values, (0, 1)).all())
    if not tensor.shape:
        return bool(values[0] <= -9984)  # −10,000 in bfloat16.
    return len(values) > 1 and (
        np.array_equal(values, np.arange(len(values))) or _falls_geometrically(values)
    )


def _falls_geometrically(values: Values) -> bool:
    if values[0] != 1 or not 0 < values[-1] < 0.1:
        return False
    return np.allclose(values, values[-1] ** np.linspace(0, 1, len(values)), rtol=0.02, atol=1e-6)
