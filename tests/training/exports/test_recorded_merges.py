"""Merges, casts and their bases under `manifest run`: as steps of their own, and inside a training."""

import pytest

pytest.importorskip("peft")

import shutil
import sys
import time
from pathlib import Path

import lab
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

import asrun
from asrun_verify.record.launches import last_record, read_manifest
from asrun_verify.storage.tree import LocalTree
from asrun_verify.tensors.merged_in_training import merge_of
from runs import errors, verdicts

UP = "model.layers.1.mlp.up_proj.weight"


def record(script, words=""):
    def work():
        sys.orig_argv = ["python", "step.py", *words.split()]
        lab.as_a_script(script, {"directory": None})

    time.sleep(0.05)  # A file of the same clock tick counts as the command's.
    assert lab.forked(work) == [0]


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def trained(net, rate=0.01, folder="adapter", **options):
    torch.manual_seed(0)
    net = peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules="all-linear", **options))
    trainer = lab.trainer(net, learning_rate=rate, output_dir=folder)
    trainer.train()
    return trainer


def edited(source, folder, change):
    tensors = load_file(Path(shutil.copytree(source, folder), "model.safetensors"))
    change(tensors)
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


def nudge_one_element(tensors):
    tensors[UP].view(-1)[1] += 0.5  # The samples begin at the first element, and pass over the second.


def merge(base, into, **options):
    def script():
        peft.PeftModel.from_pretrained(load(base, **options), "adapter").merge_and_unload().save_pretrained(
            into
        )
        lab.tokenizer().save_pretrained(into)

    record(script, "--adapter adapter")
    return asrun.verify(into)


def save_again(source, into, change=lambda net: None, **options):
    def script():
        change(net := load(source, **options))
        net.save_pretrained(into, max_shard_size="20KB")
        lab.tokenizer().save_pretrained(into)

    record(script, source)
    return asrun.verify(into)


def warnings_of(report):
    return [
        each.message for each in report.findings if each.severity == "warning" and each.field == "weights"
    ]


def test_a_base_is_known_by_every_element_and_a_cast_by_what_it_keeps(bench):
    record(lambda: trained(lab.model(), rate=1e-4).save_model())
    assert errors(merge(edited(lab.BASE, "edited", nudge_one_element), "other")) == [
        ("merge_base", "base_model")
    ]

    rounded = edited(
        lab.BASE, "rounded", lambda ts: ts.update({name: t.bfloat16() for name, t in ts.items()})
    )
    assert verdicts(merge(rounded, "into_a_cast"))["base_model"] == "confirmed"

    merged = merge(lab.BASE, "merged")
    assert (merged.status, verdicts(merged)["base_model"], warnings_of(merged)) == ("pass", "confirmed", [])
    (evidence,) = Path("merged/provenance").glob("*/step.jsonl")
    assert "layers.1" not in evidence.read_text()

    cast = save_again("merged", "cast", dtype=torch.bfloat16)
    assert (cast.status, verdicts(cast)["weights"]) == ("pass", "confirmed")
    assert "bfloat16 kept" in next(
        p.observed for f in cast.fields for p in f.pairs if p.check == "weights_kept"
    )

    damaged = save_again("merged", "damaged", lambda net: nudge_one_element(net.state_dict()))
    assert ("weights_kept", "weights") in errors(damaged)


@pytest.mark.parametrize(("change", "verdict"), [(len, "confirmed"), (nudge_one_element, "unobserved")])
def test_a_named_base_is_compared_in_full_with_a_model_from_elsewhere(bench, change, verdict):
    loaded = edited(lab.BASE, "elsewhere", change)
    config = {"model_name_or_path": str(lab.BASE)}
    report = lab.record(lambda: lab.finish(lab.trainer(load(loaded))), config)
    assert verdicts(report)["model_name_or_path"] == verdict


def merged_in_training(folder):
    tree = LocalTree(folder)
    return merge_of(last_record(read_manifest(tree)[0], tree), "model.safetensors")


@pytest.mark.parametrize(
    ("start", "options"),
    [
        (lambda: lab.model(), {"use_dora": True, "alpha_pattern": {"q_proj": 3}}),
        (lambda: lab.model(), {"init_lora_weights": "pissa_niter_2"}),
        (lambda: transformers.AutoModelForCausalLM.from_config(lab.model().config), {}),
    ],
    ids=["from files", "changed at the start", "made by the script"],
)
def test_a_merge_inside_the_training_is_compared_in_every_element(bench, start, options):
    def script(damage):
        merged = trained(start(), folder="out", **options).model.merge_and_unload()
        damage(merged.state_dict())
        merged.save_pretrained("out")
        lab.tokenizer().save_pretrained("out")

    record(lambda: script(lambda tensors: None))
    found = merged_in_training("out")
    assert (found.fault, found.gap, UP in found.right) == (None, None, True)
    assert found.skipped().fault
    assert not list(Path().rglob("*.adapter*"))

    shutil.rmtree("out")
    record(lambda: script(nudge_one_element))
    assert "1 element off by more than rounding" in merged_in_training("out").fault
