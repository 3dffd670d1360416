"""A quantised file is confirmed as the fine-tune only where its base would not have been."""

import gguf
import numpy as np
import pytest

from asrun_verify.readers.tensors.elements import rounded
from gguf_files.families import FAMILIES, converted, judged, model, trained, write

pytestmark = pytest.mark.usefixtures("here")


def verdict(family, held, source, base, kind):
    write("a.gguf", family, converted(family, held), kind)
    return judged("a.gguf", source, base)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("kind", "size", "of_the_fine_tune", "of_the_base"),
    [
        ("F16", 1e-5, "confirmed", "contradicted"),
        ("Q8_0", 3e-5, "confirmed", "contradicted"),
        ("Q4_0", 5e-4, "confirmed", "contradicted"),
        ("Q4_0", 1e-5, "unobserved", "unobserved"),
    ],
)
def test_the_fine_tune_and_its_base(family, kind, size, of_the_fine_tune, of_the_base):
    base = model(family)
    tuned = trained(base, size)
    assert verdict(family, tuned, tuned, base, kind).verdict == of_the_fine_tune
    assert verdict(family, base, tuned, base, kind).verdict == of_the_base


@pytest.mark.parametrize("size", np.geomspace(1e-6, 1e-3, 10))
def test_at_no_size_of_update_is_the_base_confirmed_or_the_fine_tune_contradicted(size):
    base = {name: rounded(each, "BF16") for name, each in model("llama", seed=int(size * 1e7)).items()}
    in_float32 = trained(base, size)
    # A merge in bfloat16 keeps a small update only in the values near zero, which quantising loses.
    in_bfloat16 = {name: rounded(each, "BF16") for name, each in in_float32.items()}
    decayed = {name: each * np.float32(1 - 10 * size) for name, each in in_float32.items()}
    for tuned in (in_float32, in_bfloat16, decayed):
        assert verdict("llama", tuned, tuned, base, "Q4_0").verdict != "contradicted"
        assert verdict("llama", base, tuned, base, "Q4_0").verdict != "confirmed"


def test_one_matrix_of_the_base_among_those_of_the_fine_tune():
    base, name = model("llama"), "model.layers.1.mlp.up_proj.weight"
    tuned = trained(base, 1.2e-3)
    pair = verdict("llama", tuned | {name: base[name]}, tuned, base, "Q4_0")
    assert pair.verdict == "contradicted"
    assert "the base's values in blk.1.ffn_up.weight" in pair.observed


def test_an_update_that_is_rounded_away_is_a_warning():
    base = {name: rounded(each, "BF16") for name, each in model("llama").items()}
    tuned = trained(base, 1e-5)
    lost, kept = (verdict("llama", tuned, tuned, base, kind) for kind in ("BF16", "F32"))
    assert (lost.verdict, "kept only" in lost.warning) == ("unobserved", True)
    assert (kept.verdict, kept.warning, "kept 100% of the update" in kept.observed) == (
        "confirmed",
        None,
        True,
    )


def test_a_base_that_lay_on_the_grid_of_the_type_already():
    kind = gguf.GGMLQuantizationType.Q4_0
    base = {
        n: gguf.dequantize(gguf.quantize(t, kind), kind) if t.ndim > 1 else t
        for n, t in model("llama").items()
    }
    tuned = trained(base, 1e-4)
    pair = verdict("llama", tuned, tuned, base, "Q4_0")
    assert (pair.verdict, "kept only" in pair.warning) == ("unobserved", True)
