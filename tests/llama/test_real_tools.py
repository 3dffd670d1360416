"""llama.cpp's own converter and quantiser, from the environment `LLAMA_ENV`, which `.ci/full` builds."""

import os
import random
import shutil
from pathlib import Path

import pytest

import asrun
from asrun_verify.artifacts.gguf_files import models_in
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree
from runs import call, errors, manifest, unconfirmed, verdicts

pytestmark = [
    pytest.mark.skipif("LLAMA_ENV" not in os.environ, reason="needs llama.cpp's tools: run `.ci/full llama`"),
    pytest.mark.usefixtures("here"),
]
TOOLS = Path(os.environ.get("LLAMA_ENV", ""), "bin")
FAMILIES = (
    *("llama", "mixtral", "qwen2", "qwen3_moe", "gemma2", "gemma3_text"),
    *("phi3", "olmo2", "gpt2", "bloom", "mamba", "deepseek_v3"),
)
MIXES = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_XS", "IQ4_NL"),
    *("Q3_K_L", "Q3_K_M", "IQ3_M", "Q2_K", "TQ2_0", "BF16"),
)
KEPT = ["weights", "model_config", "vocabulary", "eos_token", "chat_template"]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("llama")
    call(
        root, TOOLS / "python", Path(__file__).with_name("make_models.py"), root, env={"HF_HUB_OFFLINE": "1"}
    )
    return root


def recorded(*words, into="out"):
    Path(into).mkdir(exist_ok=True)
    assert manifest("run", "--dir", into, "--", *words).exit_code == 0
    return asrun.verify(into, all=True)


def as_converted(source, *files):
    """Record a command that names the source, and delivers what the converter made of it."""
    Path("convert.sh").write_text(f"cp {' '.join(map(str, files))} out")
    return recorded("sh", "convert.sh", "--model", source)


def quantised(source, mix, *options, into="out"):
    return recorded(TOOLS / "llama-quantize", *options, source, f"{into}/q.gguf", mix, into=into)


def said(report, name="weights"):
    return next(pair.observed for field in report.fields if field.name == name for pair in field.pairs)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_confirmed_until_it_is_damaged(models, family):
    report = as_converted(models / family, models / f"{family}.gguf")
    assert (errors(report), unconfirmed(report, KEPT)) == ([], {}), said(report)
    assert said(report).endswith(f"within rounding of {family}")
    report = quantised(f"out/{family}.gguf", "Q4_K_M", into="q")
    assert (errors(report), unconfirmed(report, [*KEPT, "argument 3"])) == ([], {}), said(report)

    choose, whole = random.Random(family), Path("q/q.gguf").read_bytes()
    (found,) = models_in(Files(LocalTree("q")))
    for _, tensor in choose.sample(list(found.tensors.values()), 3):
        start = tensor.start + choose.randrange(4) * tensor.type.block_bytes
        Path("bad.gguf").write_bytes(whole[:start] + choose.randbytes(40) + whole[start + 40 :])
        shutil.rmtree("out")
        assert verdicts(as_converted(models / f"{family}.gguf", "bad.gguf"))["weights"] == "contradicted"


@pytest.mark.parametrize("mix", MIXES)
def test_each_mix(models, mix):
    report = quantised(models / "mixtral.gguf", mix)
    assert (errors(report), unconfirmed(report, ["weights", "argument 3"])) == ([], {}), said(report)


def test_types_of_single_tensors(models):
    options = ["--token-embedding-type", "q8_0", "--output-tensor-type", "f16", "--tensor-type", "ffn=q6_k"]
    report = quantised(models / "qwen2.gguf", "Q3_K_M", *options)
    names = ["weights", "token_embedding_type", "output_tensor_type", "ffn"]
    assert (errors(report), unconfirmed(report, names)) == ([], {})


@pytest.mark.parametrize("mix", ["Q4_K_M", "IQ3_XXS"])
def test_an_importance_matrix(models, mix):
    Path("text.txt").write_text(
        " ".join("".join(random.Random(n).choices("abcdefgh", k=4)) for n in range(300))
    )
    call(
        ".",
        TOOLS / "llama-imatrix",
        "-m",
        models / "llama.gguf",
        "-f",
        "text.txt",
        "-o",
        "imatrix.gguf",
        "-c",
        64,
    )
    report = quantised(models / "llama.gguf", mix, "--imatrix", "imatrix.gguf")
    assert (errors(report), unconfirmed(report, ["weights"])) == ([], {}), said(report)


def test_a_split_file_and_one_that_lacks_a_part(models):
    split = [TOOLS / "llama-gguf-split", "--split-max-tensors", "8", models / "llama.gguf", "parts/m"]
    report = recorded(*split, into="parts")
    assert (errors(report), unconfirmed(report, KEPT)) == ([], {})
    first, _, *others = sorted(Path("parts").glob("*.gguf"))
    assert unconfirmed(quantised(first, "Q8_0", into="q"), KEPT) == {}
    assert "a file without" in said(as_converted(models / "llama.gguf", first, *others))


def test_pruned_layers_and_overridden_values(models):
    assert (
        verdicts(quantised(models / "llama.gguf", "Q8_0", "--prune-layers", "1"))["weights"] == "contradicted"
    )
    report = quantised(
        models / "llama.gguf", "Q8_0", "--override-kv", "llama.rope.freq_base=float:100", into="q"
    )
    assert errors(report) == [("config_kept", "model_config")]


def test_a_language_model_with_and_without_its_projector(models):
    report = as_converted(models / "vision", models / "vision.gguf")
    assert (errors(report), verdicts(report)["weights"]) == ([], "unobserved")
    report = as_converted(models / "vision", models / "vision.gguf", models / "mmproj-vision.gguf")
    assert (errors(report), unconfirmed(report, KEPT)) == ([], {}), said(report)


def test_an_adapter(models):
    assert verdicts(as_converted(models / "adapter", models / "adapter.gguf"))["weights"] == "confirmed"
    shutil.rmtree("out")
    assert "beyond rounding" in said(as_converted(models / "adapter", models / "rslora.gguf"))
    shutil.rmtree("out")
    assert "scales by 2, and that trained with 4" in said(
        as_converted(models / "rslora", models / "rslora.gguf")
    )
