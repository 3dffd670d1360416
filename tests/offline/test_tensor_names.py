"""Names rank counterparts, and tell a consistent renaming from tensors that changed places."""

from itertools import combinations

import pytest

from asrun_verify.tensors.names import Names

SQUARE = (8, 8)
RENAMINGS = {
    "none": ("model.layers.{}.self_attn.{}_proj.weight", "model.layers.{}.self_attn.{}_proj.weight"),
    "PEFT": ("base_model.model.model.layers.{}.{}_proj.base_layer.weight", "model.layers.{}.{}_proj.weight"),
    "Gemma 3": (
        "model.language_model.layers.{}.{}_proj.weight",
        "language_model.model.layers.{}.{}_proj.weight",
    ),
    "Qwen2.5-VL": ("model.language_model.layers.{}.{}_proj.weight", "model.layers.{}.{}_proj.weight"),
    "Mixtral": ("model.layers.{}.mlp.{}.weight", "model.layers.{}.block_sparse_moe.{}.weight"),
    "GGUF": ("model.layers.{}.self_attn.{}_proj.weight", "blk.{}.attn_{}.weight"),
}


def renamed(source: str, target: str) -> dict[str, str]:
    return {source.format(layer, part): target.format(layer, part) for layer in range(3) for part in "qkv"}


@pytest.mark.parametrize("renaming", RENAMINGS)
def test_the_counterpart_comes_first_and_every_other_follows(renaming):
    pairs = renamed(*RENAMINGS[renaming])
    names = Names({**dict.fromkeys(pairs.values(), SQUARE), "norm.weight": (8,)})
    for source, target in pairs.items():
        ranked = list(names.ranked(source, SQUARE))
        assert ranked[0] == target == names.likeliest(source, SQUARE)
        assert sorted(ranked) == sorted(pairs.values())


@pytest.mark.parametrize("renaming", RENAMINGS)
def test_a_renaming_is_in_place_and_any_swap_is_not(renaming):
    pairs = renamed(*RENAMINGS[renaming])
    names = Names(dict.fromkeys(pairs, SQUARE))
    assert names.misplaced(pairs.items()) == []
    for one, other in combinations(pairs, 2):
        swapped = pairs | {one: pairs[other], other: pairs[one]}
        assert {pair.source for pair in names.misplaced(swapped.items())} == {one, other}


def test_a_swap_is_found_among_names_with_no_word_in_common():
    pairs = {f"layers.{n}.{a}": f"h.{n}.{b}" for n in range(3) for a, b in (("in", "x"), ("out", "y"))}
    names = Names(dict.fromkeys(pairs, SQUARE))
    assert names.misplaced(pairs.items()) == []
    for one, other in combinations(pairs, 2):
        assert names.misplaced((pairs | {one: pairs[other], other: pairs[one]}).items())


def test_one_layer_under_the_name_of_another_is_misplaced():
    names = Names({"model.layers.0.w": SQUARE, "model.layers.1.w": SQUARE})
    assert names.misplaced([("model.layers.1.w", "layers.0.w")]) == [("model.layers.1.w", "layers.0.w")]


def test_a_module_saved_alone_and_tensors_of_equal_content_are_in_place():
    names = Names({"0.weight": SQUARE, "2.weight": SQUARE, "weight": SQUARE})
    assert names.misplaced([("2.weight", "weight")]) == []
    assert names.misplaced([(a, b) for a in ("0.weight", "2.weight") for b in ("0.weight", "2.weight")]) == []
