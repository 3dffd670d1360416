"""A GGUF file of any family is confirmed as it was converted, and never once any part of it is damaged."""

import random

import gguf
import numpy as np
import pytest

from asrun_verify.artifacts.gguf_files import models_in
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree
from gguf_files import families
from gguf_files.families import FAMILIES, converted, judged, model, write

TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q4_0")
pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", TYPES)
def test_a_sound_file(family, kind):
    write("a.gguf", family, converted(family, model(family)), kind)
    pair = judged("a.gguf", model(family))
    assert pair.verdict == "confirmed", pair.observed


def damage_a_range(tensors, choose):
    values = tensors[choose.choice(list(tensors))].reshape(-1)
    start = choose.randrange(values.size - 8)
    part = values[start : start + choose.choice([8, 32, 100, values.size])]
    part[:] = choose.choice([0 * part, -part, part + 0.05, part * np.nan])


def swap_two_rows(tensors, choose):
    matrix = choose.choice([each for each in tensors.values() if each.ndim > 1])
    rows = matrix.reshape(-1, matrix.shape[-1])
    both = choose.sample(range(len(rows)), 2)
    rows[both] = rows[both[::-1]]


def two_of_a_shape(tensors, choose):
    return choose.choice(
        [(a, b) for a in tensors for b in tensors if a != b and tensors[a].shape == tensors[b].shape]
    )


def swap_two_tensors(tensors, choose):
    first, second = two_of_a_shape(tensors, choose)
    tensors[first], tensors[second] = tensors[second], tensors[first]


def repeat_a_tensor(tensors, choose):
    first, second = two_of_a_shape(tensors, choose)
    tensors[first] = tensors[second]


def drop_a_tensor(tensors, choose):
    del tensors[choose.choice(list(tensors))]


def substitute_a_tensor(tensors, choose):
    name = choose.choice(list(tensors))
    tensors[name] = (
        np.random.default_rng(choose.randrange(99, 999)).normal(0, 0.05, tensors[name].shape).astype("f4")
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "fault",
    [damage_a_range, swap_two_rows, swap_two_tensors, repeat_a_tensor, drop_a_tensor, substitute_a_tensor],
)
def test_any_damage_is_contradicted(family, fault):
    source = model(family)
    for seed in range(6):
        choose, tensors = random.Random(f"{family} {fault.__name__} {seed}"), converted(family, source)
        fault(tensors, choose)
        write("a.gguf", family, tensors, TYPES[seed])
        pair = judged("a.gguf", source)
        assert pair.verdict == "contradicted", (seed, pair.observed)


@pytest.mark.parametrize("kind", TYPES)
def test_overwritten_bytes_are_contradicted(kind, here):
    source, choose = model("llama"), random.Random(kind)
    write("a.gguf", "llama", converted("llama", source), kind)
    whole, (found,) = (here / "a.gguf").read_bytes(), models_in(Files(LocalTree("a.gguf")))
    for _, tensor in choose.sample(list(found.tensors.values()), 4):
        start = tensor.start + choose.randrange(
            np.prod(tensor.shape) // tensor.type.block * tensor.type.block_bytes - 16
        )
        (here / "a.gguf").write_bytes(whole[:start] + choose.randbytes(16) + whole[start + 16 :])
        assert judged("a.gguf", source).verdict == "contradicted"


def in_each_layer(role, change):
    def edit(tensors):
        for layer in range(families.LAYERS):
            name = f"blk.{layer}.{role}.weight"
            tensors[name] = np.ascontiguousarray(change(tensors[name], layer, tensors))

    return edit


def unpaired(matrix, *_):
    return matrix.reshape(-1, 8, 2, matrix.shape[-1]).swapaxes(1, 2).reshape(matrix.shape)


def with_rows(count):
    def edit(tensors):
        for name in ("token_embd.weight", "output.weight"):
            tensors[name] = np.concatenate([tensors[name], 0 * tensors[name]])[:count]

    return edit


def fuse_experts(tensors):
    for layer in range(families.LAYERS):
        parts = [tensors.pop(f"blk.{layer}.ffn_{part}_exps.weight") for part in ("gate", "up")]
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(parts, axis=1)


def split(first, second):
    def edit(tensors):
        for layer in range(families.LAYERS):
            halves = np.split(tensors.pop(f"blk.{layer}.ffn_up.weight"), 2)
            tensors.update(
                {
                    f"blk.{layer}.{role}.weight": half
                    for role, half in zip((first, second), halves, strict=True)
                }
            )

    return edit


CONVERTERS = {
    "padding rows left out": ("llama", with_rows(families.TOKENS - 8), "confirmed", "within rounding"),
    "padding rows added": ("llama", with_rows(families.TOKENS + 8), "confirmed", "within rounding"),
    "a token's row left out": ("llama", with_rows(families.TOKENS - 9), "contradicted", "a shape"),
    "a tied head written out": (
        *("gemma3", lambda t: t.update({"output.weight": t["token_embd.weight"]})),
        *("confirmed", "within rounding"),
    ),
    "experts fused": ("qwen3moe", fuse_experts, "confirmed", "within rounding"),
    "a fused matrix split": ("phi3", split("ffn_gate", "ffn_up"), "confirmed", "within rounding"),
    "its halves exchanged": ("phi3", split("ffn_up", "ffn_gate"), "contradicted", "another tensor's"),
    "keys not permuted": ("llama", in_each_layer("attn_k", unpaired), "contradicted", "interleaved"),
    "keys permuted": (
        *("qwen3moe", in_each_layer("attn_k", lambda m, *_: families.paired(m))),
        *("contradicted", "interleaved"),
    ),
    "no one added": ("gemma3", in_each_layer("attn_norm", lambda v, *_: v - 1), "contradicted", "attn_norm"),
    "one layer not transposed": (
        *("gpt2", in_each_layer("ffn_up", lambda m, layer, _: m.T if layer else m)),
        *("contradicted", "converted differently"),
    ),
    "an unknown transformation": (
        *("gpt2", in_each_layer("ffn_up", lambda m, *_: m[::-1])),
        *("unobserved", "does not know"),
    ),
    "a tensor from nowhere": (
        *("llama", lambda t: t.update({"blk.0.more.weight": np.ones((2, 32), "f4")})),
        *("unobserved", "no source was found for blk.0.more.weight"),
    ),
}


@pytest.mark.parametrize("case", CONVERTERS)
def test_what_a_converter_may_do(case):
    family, edit, verdict, words = CONVERTERS[case]
    edit(tensors := converted(family, model(family)))
    write("a.gguf", family, tensors, "F16")
    pair = judged("a.gguf", model(family))
    assert (pair.verdict, words in pair.observed) == (verdict, True), pair.observed


def test_a_tower_that_no_file_holds_is_a_gap():
    source = model("llama") | {"vision_tower.layers.0.self_attn.q_proj.weight": np.ones((8, 8), "f4")}
    write("a.gguf", "llama", converted("llama", source), "F16")
    pair = judged("a.gguf", source)
    assert (pair.verdict, "vision_tower" in pair.observed) == ("unobserved", True)


def test_a_type_that_is_newer_than_the_package_is_a_gap(here):
    write("a.gguf", "llama", converted("llama", model("llama")), "Q8_0")
    header = b"output.weight" + np.array([2, 64, 0, families.TOKENS, 0], "<u4").tobytes()
    data = (here / "a.gguf").read_bytes()
    (here / "a.gguf").write_bytes(
        data.replace(header + bytes([gguf.GGMLQuantizationType.Q8_0]), header + b"\xf0")
    )
    pair = judged("a.gguf", model("llama"))
    assert (pair.verdict, "type 240" in pair.observed) == ("unobserved", True)
