"""A tokenizer with the same vocabulary may still cut a text into other tokens."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

tokenizers = pytest.importorskip("tokenizers")

import asrun
from runs import errors, manifest, verdicts

GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def byte_pairs():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = "the other brown fox jumps over the lazy dog, and then another one rests there"
    tokenizer.train_from_iterator([text] * 2, show_progress=False)
    return json.loads(tokenizer.to_str())


def respelled(saved):
    saved["model"]["merges"] = [" ".join(pair) for pair in saved["model"]["merges"]]
    del saved["model"]["ignore_merges"]
    saved["normalizer"] = {"type": "Sequence", "normalizers": []}
    stage = saved["pre_tokenizer"] | {"trim_offsets": False}
    saved["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [stage]}


def split_by_hand(saved):
    split = {"type": "Split", "pattern": {"Regex": GPT2_SPLIT}, "behavior": "Isolated", "invert": False}
    stages = [split, saved["pre_tokenizer"] | {"use_regex": False}]
    saved["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": stages}


CHANGES = {
    "respelled": (respelled, "confirmed"),
    "the same split, written out": (split_by_hand, "unobserved"),
    "a merge lost": (lambda saved: saved["model"]["merges"].pop(), "contradicted"),
    "merges reversed": (lambda saved: saved["model"]["merges"].reverse(), "contradicted"),
    "a normaliser": (lambda saved: saved.update(normalizer={"type": "NFKC"}), "contradicted"),
    "a space in front": (lambda saved: saved["pre_tokenizer"].update(add_prefix_space=True), "contradicted"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_rules_of_a_copy_are_held_against_its_sources(here, monkeypatch, name):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    (change, verdict), saved = CHANGES[name], byte_pairs()
    Path("model").mkdir()
    save_file({"weight": np.arange(64.0).reshape(8, 8)}, "model/model.safetensors")
    Path("model/config.json").write_text('{"hidden_size": 8}')
    Path("model/tokenizer.json").write_text(json.dumps(saved))
    change(saved)
    Path("rules.txt").write_text(json.dumps(saved))

    manifest("run", "--dir=out", "--", "sh", "-c", "cp -r model out && cp rules.txt out/tokenizer.json")
    report = asrun.verify("out", all=True)

    assert (verdicts(report)["vocabulary"], verdicts(report)["tokenization"]) == ("confirmed", verdict)
    assert errors(report) == [("tokenization_kept", "tokenization")] * (verdict == "contradicted")
