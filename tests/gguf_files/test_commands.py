"""What the words of a command that writes a GGUF file are paired with."""

import shutil
from pathlib import Path

import gguf
import pytest

import asrun
from asrun.replay.target import Target
from gguf_files.families import converted, model, write
from runs import ROOT, edit_manifest, errors, manifest, pairs, verdicts

pytestmark = pytest.mark.usefixtures("here")


def quantised(kind, *words, more=lambda writer: None, source=lambda writer: None):
    """Record a native program that is given f16.gguf and these words, and writes a file of one type."""
    tensors = converted("llama", model("llama"))
    write("f16.gguf", "llama", tensors, "F16", source)
    write("made/q.gguf", "llama", tensors, kind, more)
    Path("quantize.sh").write_text("mkdir -p out && cp made/q.gguf out/q.gguf")
    manifest("run", "--dir", "out", "--", "sh", "quantize.sh", "f16.gguf", "out/q.gguf", *words)
    return asrun.verify("out", all=True)


@pytest.mark.parametrize(
    ("written", "stated", "asked", "verdict"),
    [
        ("Q8_0", None, "Q8_0", "confirmed"),
        ("Q8_0", None, "Q4_K_M", "contradicted"),
        ("Q5_0", "Q4_K_M", "Q4_K_M", "confirmed"),
        ("Q5_0", "Q4_K_M", "q4_k", "confirmed"),
        ("Q5_0", "Q4_K_S", "Q4_K_M", "contradicted"),
        ("F16", "Q4_K_M", "Q4_K_M", "contradicted"),
    ],
)
def test_the_mix_of_a_model_whose_rows_take_no_k_type(written, stated, asked, verdict):
    def more(writer):
        return stated and writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{stated}"])

    found = verdicts(quantised(written, asked, more=more))
    assert (found["argument 3"], found["weights"]) == (verdict, "confirmed")


@pytest.mark.parametrize(("asked", "verdict"), [("q4_0", "confirmed"), ("q8_0", "contradicted")])
def test_the_types_of_single_tensors(asked, verdict):
    report = quantised("Q4_0", "Q4_0", "--token-embedding-type", asked, "--tensor-type", f"attn_v={asked}")
    assert pairs(report, "token_embedding_type") == pairs(report, "attn_v") == {"gguf_tensor_type": verdict}
    assert verdicts(report)["argument 3"] == "confirmed"


@pytest.mark.parametrize(("written", "verdict"), [("{{ a }}", "confirmed"), ("{{ b }}", "contradicted")])
def test_a_template_that_the_command_names(written, verdict):
    Path("new.jinja").write_text("{{ a }}")
    report = quantised(
        "F16", "--chat-template-file", "new.jinja", more=lambda w: w.add_chat_template(written)
    )
    assert pairs(report, "chat_template_file") == {"gguf_template": verdict}


def test_a_stored_record_says_that_it_was_sampled():
    shutil.copytree(ROOT / "fixtures/format-1-chains/gguf", "old")
    report = asrun.verify("old")
    (weights,) = [field for field in report.fields if field.name == "weights"]
    assert weights.pairs[0].observed.startswith("sampled")
    assert pairs(report, "eos_token") == {"gguf_end_tokens": "confirmed"}

    def with_another_end(document):
        next(field for field in document["fields"] if field["name"] == "eos_token")["value"] = 77

    edit_manifest("old", with_another_end)
    assert ("gguf_end_tokens", "eos_token") in errors(asrun.verify("old"))


def test_replay_takes_the_same_file_for_the_model_as_the_checks():
    tensors = converted("llama", model("llama"))
    for name in ("model-00001-of-00002", "model-00002-of-00002"):
        write(f"out/{name}.gguf", "llama", tensors, "F16")
    write("out/mmproj.gguf", "clip", tensors, "F16")
    write("out/imatrix.gguf", "llama", tensors, "F16", lambda writer: writer.add_type("imatrix"))
    assert Target("out").model().name == "model-00001-of-00002.gguf"


@pytest.mark.parametrize(
    ("merges", "name", "verdict"),
    [
        (["a b", "b c"], "qwen2", "confirmed"),
        (["b c", "a b"], "qwen2", "contradicted"),
        (["a b"], "qwen2", "contradicted"),
        (["a b", "b c"], "default", "contradicted"),
    ],
)
def test_a_quantiser_keeps_the_merges_and_the_pre_tokenizer(merges, name, verdict):
    def with_rules(merges, name):
        def more(writer):
            writer.add_tokenizer_model("gpt2")
            writer.add_token_merges(merges)
            writer.add_tokenizer_pre(name)

        return more

    report = quantised("Q8_0", more=with_rules(merges, name), source=with_rules(["a b", "b c"], "qwen2"))
    assert pairs(report, "tokenization") == {"tokenization_kept": verdict}


def test_the_chain_names_a_file_of_an_earlier_step_once():
    quantised("Q8_0", "Q8_0")
    Path("again").mkdir()
    manifest("run", "--dir", "again", "--", "cp", "out/q.gguf", "again/q.gguf")
    assert "; read out/q.gguf\n" in manifest("verify", "again").stdout
