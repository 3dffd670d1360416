"""The config, vocabulary, end tokens and chat template are held against the training's at later steps."""

import pytest

pytest.importorskip("torch")

import json
import shutil
import sys
import time
from pathlib import Path

import lab
import peft
import torch

import asrun
from asrun_verify.render.text import plain
from runs import ROOT, errors, manifest, unconfirmed, verdicts, warnings

sys.path.append(str(ROOT / "examples/chain"))
import to_gguf

KEPT = ["model_config", "vocabulary", "tokenization", "eos_token", "chat_template"]


def step(words, script):
    def work():
        sys.orig_argv = ["python", "step.py", *words.split()]
        lab.as_a_script(script, {"directory": None})

    time.sleep(0.05)  # As an interpreter's start does. A file of the same clock tick counts as the command's.
    assert lab.forked(work) == [0]


def train(**config):
    def script():
        torch.manual_seed(0)
        net = peft.get_peft_model(lab.model(**config), peft.LoraConfig(r=2, target_modules="all-linear"))
        lab.finish(lab.trainer(net, learning_rate=0.01, max_steps=4, output_dir="adapter"))

    step("", script)


def merge(change=lambda net, tokenizer: None, into="merged", **config):
    def script():
        net = peft.PeftModel.from_pretrained(lab.model(**config), "adapter").merge_and_unload()
        change(net, tokenizer := lab.tokenizer())
        net.save_pretrained(into)
        tokenizer.save_pretrained(into)

    step("--adapter adapter", script)
    return asrun.verify(into, all=True)


def copy(source, into, edit=lambda folder: None):
    def script():
        shutil.copytree(source, into, ignore=shutil.ignore_patterns("provenance"))
        edit(Path(into))

    step(f"{source} --output {into}", script)
    return asrun.verify(into, all=True)


def convert(source, into, kind="q8_0", really=None):
    words = f"{source} --outfile {into}/a.gguf"
    step(words, lambda: to_gguf.convert(Path(really or source), Path(into, "a.gguf"), kind))
    return asrun.verify(into, all=True)


def with_values(name, **values):
    return lambda folder: (folder / name).write_text(
        json.dumps(json.loads((folder / name).read_text()) | values)
    )


def rename_a_token(folder):
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace('"one"', '"uno"'))


CHANGES = {
    "config_kept": with_values("config.json", rms_norm_eps=0.01),
    "vocabulary_kept": rename_a_token,
    "tokenization_kept": with_values("tokenizer.json", normalizer={"type": "Lowercase"}),
    "end_tokens_kept": with_values("generation_config.json", eos_token_id=0),
    "template_kept": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"),
}


def test_each_part_is_held_against_the_training_two_steps_later(bench):
    train()
    report = merge(lambda net, _: setattr(net.config, "use_cache", False))
    assert (errors(report), unconfirmed(report, KEPT), warnings(report)) == ([], {}, [])
    shutil.rmtree("adapter")
    assert unconfirmed(copy("merged", "same"), KEPT) == {}

    for name, (check, edit) in zip(KEPT, CHANGES.items(), strict=True):
        assert errors(report := copy("same", check, edit)) == [(check, name)]
    assert "another template in chat_template.jinja" in plain(report)
    # A faithful copy of a changed model is held against the training too, and not against its own source.
    assert verdicts(copy("config_kept", "again"))["model_config"] == "contradicted"


def test_the_config_is_the_one_that_trained_and_not_the_bases(bench):
    train(rms_norm_eps=0.01)
    assert errors(merge()) == [("config_kept", "model_config")]
    assert errors(merge(into="alike", rms_norm_eps=0.01)) == []


def test_a_quantised_base_is_not_the_fine_tune(bench):
    train()
    merge()
    report = convert("merged", "right")
    (weights,) = [field for field in report.fields if field.name == "weights"]
    assert (weights.verdict, "quantising kept" in weights.pairs[0].observed) == ("confirmed", True)
    assert "% of the training's update survived rounding" in plain(report)
    assert {code for code, _ in errors(convert("merged", "wrong", "q4_0", really=lab.BASE))} == {
        "gguf_tensors"
    }


def test_a_native_quantiser_that_is_given_the_fine_tune_and_reads_the_base(bench):
    train()
    merge()
    convert("merged", "f16", "f16")
    for name, source in {"right": Path("merged"), "wrong": lab.BASE}.items():
        to_gguf.convert(source, Path(f"{name}.gguf"), "q4_0")
        to_gguf.convert(source, Path(f"{name}-f16.gguf"), "f16")
    Path("right.sh").write_text('cat "$1" > /dev/null && mkdir right && cp right.gguf right/a.gguf')
    Path("wrong.sh").write_text("cat wrong-f16.gguf > /dev/null && mkdir wrong && cp wrong.gguf wrong/a.gguf")

    for name, verdict in (("right", "confirmed"), ("wrong", "contradicted")):
        manifest("run", "--dir", name, "--", "sh", f"{name}.sh", "f16/a.gguf")
        (weights,) = [field for field in asrun.verify(name, all=True).fields if field.name == "weights"]
        assert (weights.verdict, "of the update" in weights.pairs[0].observed) == (verdict, True)


def test_a_merge_and_a_conversion_in_one_command(bench):
    train()

    def script(into, merges):
        net = peft.PeftModel.from_pretrained(lab.model(), "adapter")
        (net.merge_and_unload() if merges else net.unload()).save_pretrained("between")
        lab.tokenizer().save_pretrained("between")
        to_gguf.convert(Path("between"), Path(into, "a.gguf"), "q8_0")
        shutil.rmtree("between")

    for into, verdict in (("right", "confirmed"), ("wrong", "contradicted")):
        step("--adapter adapter", lambda into=into: script(into, merges=into == "right"))
        assert verdicts(asrun.verify(into, all=True))["weights"] == verdict
