"""Prepared data, merges, GGUF files and later steps, each recorded and judged with its ancestors."""

import pytest

pytest.importorskip("torch")

import json
import random
import shutil
import sys
import time
from pathlib import Path

import datasets
import lab
import peft
import torch
import transformers

import asrun
from hardening.parsers import PARSERS, REFUSALS
from runs import ROOT, errors, manifest, pairs, unconfirmed, verdicts

sys.path.append(str(ROOT / "examples/chain"))
import prepare
import to_gguf


def step(words, script, directory=None):
    """Records `script` as the command with these words."""

    def work():
        sys.orig_argv = ["python", "step.py", *words.split()]
        lab.as_a_script(script, {"directory": directory})

    time.sleep(0.05)  # As an interpreter's start does. A file of the same clock tick counts as the command's.
    assert lab.forked(work) == [0]


def train_adapter(rate=0.01, folder="adapter", **more):
    def script():
        torch.manual_seed(0)
        net = peft.get_peft_model(lab.model(), peft.LoraConfig(r=2, target_modules="all-linear", **more))
        optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], lr=rate)
        lab.finish(
            lab.trainer(net, parts={"optimizers": (optimizer, None)}, learning_rate=0.01, output_dir=folder)
        )

    step("", script)


def merge(change=lambda adapted: adapted.merge_and_unload(), base=None, into="merged"):
    def script():
        net = transformers.AutoModelForCausalLM.from_pretrained(base or lab.BASE)
        change(peft.PeftModel.from_pretrained(net, "adapter")).save_pretrained(into)
        lab.tokenizer().save_pretrained(into)

    step("--adapter adapter", script)
    return asrun.verify(into)


def chain_of(report):
    return [(each.name, each.kind, each.errors) for each in report.chain]


def scaled_twice(adapted):
    for module in adapted.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(2)
    return adapted.merge_and_unload()


def test_a_merge_is_base_plus_adapter_on_the_adapters_base(bench):
    train_adapter(modules_to_save=["lm_head"])
    report = merge()
    assert (report.status, unconfirmed(report, ["adapter", "weights", "base_model"])) == ("pass", {})

    for change in (scaled_twice, lambda adapted: adapted.unload()):
        assert errors(merge(change)) == [("merge_equal", "weights"), ("merge_equal", "adapter")]

    def make_a_sibling():
        net = lab.model()
        net.model.layers[0].mlp.up_proj.weight.data *= 1.1
        net.save_pretrained("sibling")

    lab.forked(make_a_sibling)
    assert errors(merge(base="sibling")) == [("merge_base", "base_model")]


def test_a_descendant_fails_with_its_ancestors_own_finding(bench):
    train_adapter(rate=0.05)
    own = asrun.verify("adapter")
    merge()
    step("merged --outfile gguf/a.gguf", lambda: to_gguf.convert(Path("merged"), Path("gguf/a.gguf"), "f16"))
    shutil.rmtree("adapter")
    shutil.rmtree("merged")

    report = asrun.verify("gguf")

    assert errors(report) == errors(own) != []
    assert chain_of(report) == [
        ("adapter", "training", len(errors(own))),
        ("merged", "merge", 0),
        ("gguf", "gguf", 0),
    ]
    assert "saved_is_live" in report.chain[0].not_recomputed
    Path("policy.toml").write_text(
        "[tool.asrun]\nrequire = ['loss_mask']\n"
        + "".join(
            f"[[tool.asrun.acknowledge]]\ncode = '{c}'\nfield = '{f}'\nreason = 'meant'\n"
            for c, f in errors(own)
        )
    )
    assert asrun.verify("gguf", policy="policy.toml").ok

    statement = json.loads(manifest("export", "gguf").stdout)["predicate"]["buildDefinition"]
    assert own.artifact_id in [each["digest"].get("sha256") for each in statement["resolvedDependencies"]]
    assert "| `adapter` | fail |" in manifest("export", "gguf", "--format=model-card").stdout
    assert manifest("verify", "gguf", "--format=html").stdout.count("<li class=") == 3


def test_what_only_an_ancestors_files_showed_and_a_later_correction_are_carried(bench, monkeypatch):
    monkeypatch.setenv("ASRUN_NOTES", str(bench / "notes"))
    train_adapter()
    assert merge().ok

    note = asrun.annotate("adapter", field="learning_rate", wrong="a tenth was meant", not_wrong="the rest")
    assert errors(asrun.verify("merged")) == [("correction", "learning_rate")]
    assert manifest("annotate", "adapter", "--retract", note, "--reason", "it was right").exit_code == 0
    assert asrun.verify("merged").ok

    with open("adapter/adapter_config.json", "a") as file:
        file.write("\n")
    assert errors(merge()) == [("file-changed", "adapter_config.json")]


def without(name):
    return lambda tensors, _: tensors.pop(name)


GGUF_FAULTS = {
    "a layer is missing": (without("blk.1.ffn_up.weight"), "q8_0", "gguf_tensors"),
    "the head is missing": (without("output.weight"), "q8_0", "gguf_tensors"),
    "other values": (lambda t, _: t.update({"output.weight": -t["output.weight"]}), "q8_0", "gguf_tensors"),
    "another type": (lambda *_: None, "f16", "gguf_quantization"),
    "another template": (lambda _, values: values.update(template="{{ messages }}"), "q8_0", "template_kept"),
    "another end token": (lambda _, values: values.update(end=2), "q8_0", "end_tokens_kept"),
}


def converted(asked, written, change=lambda *_: None):
    words = f"--model {lab.BASE} --outtype {asked}"
    step(words, lambda: to_gguf.convert(lab.BASE, Path("gguf/a.gguf"), written, change), "gguf")
    return asrun.verify("gguf")


@pytest.mark.parametrize("kind", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_a_gguf_file_holds_its_source(bench, kind):
    report = converted(kind, kind)
    wanted = ["model", "outtype", "weights", "chat_template", "eos_token"]
    assert (report.status, unconfirmed(report, wanted)) == ("pass", {})


@pytest.mark.parametrize("fault", GGUF_FAULTS)
def test_a_gguf_file_that_does_not(bench, fault):
    change, written, check = GGUF_FAULTS[fault]
    assert {code for code, _ in errors(converted("q8_0", written, change))} == {check}


def test_a_gguf_file_that_is_cut_short(bench):
    converted("f16", "f16")
    cut = ["sh", "-c", "head -c 9000 gguf/a.gguf > cut/b.gguf"]
    Path("cut").mkdir()
    manifest("run", "--dir", "cut", "--", *cut)
    assert "cut short" in next(f.message for f in asrun.verify("cut").findings if f.code == "gguf_tensors")


def test_a_damaged_header_is_refused_or_read(bench):
    to_gguf.convert(lab.BASE, Path("a.gguf"), "q8_0")
    whole, choose, refused = Path("a.gguf").read_bytes(), random.Random(0), 0
    for _ in range(500):
        data = bytearray(whole)
        data[choose.randrange(1500)] = choose.randrange(256)
        try:
            PARSERS["gguf"](bytes(data))
        except REFUSALS:
            refused += 1
    assert 0 < refused < 500


def edit(path, old, new):
    Path(path).write_bytes(Path(path).read_bytes().replace(old, new))


def swap_two_words():
    edit("base/tokenizer.json", b'"one"', b'"uno"')


@pytest.mark.parametrize(
    ("change", "stale"),
    [
        (lambda: None, None),
        (lambda: edit("chats.jsonl", b"\n", b"\r\n"), None),
        (lambda: edit("chats.jsonl", b"one", b"two"), "chats.jsonl"),
        (lambda: edit("base/chat_template.jinja", b"<start> {{", b"<start> so {{"), "chat_template.jinja"),
        (swap_two_words, "the tokenizer"),
    ],
    ids=["nothing", "line ends", "the data", "the template", "the tokenizer"],
)
def test_prepared_data_is_stamped_with_its_inputs(bench, change, stale):
    shutil.copytree(lab.BASE, "base")
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in lab.tiny.chats(32)))
    words = "--tokenizer base --data chats.jsonl --out prepared"
    step(words, lambda: prepare.main(words.split()))
    assert verdicts(asrun.verify("prepared")) == {
        "tokenizer": "confirmed",
        "data": "confirmed",
        "out": "waived",
    }
    change()

    def train():
        tokenizer = transformers.AutoTokenizer.from_pretrained("base")
        lab.finish(lab.trainer(data=datasets.load_from_disk("prepared"), tok=tokenizer))

    report = lab.record(train)

    assert chain_of(report)[0] == ("prepared", "data", 0)
    assert pairs(report, "train_data")["prepared_stamp"] == ("contradicted" if stale else "confirmed")
    assert report.ok if not stale else any(f"{stale} changed" in each.message for each in report.findings)


def test_a_merge_into_the_adapters_own_directory_is_a_later_step(bench):
    train_adapter()
    before = asrun.verify("adapter")

    assert merge(into="adapter/merged").ok

    after = asrun.verify("adapter")
    assert (after.findings, after.manifest_digest) == (before.findings, before.manifest_digest)
    assert chain_of(after) == [("adapter", "training", 0), ("merged", "merge", 0)]


def test_a_model_that_was_saved_with_no_training_is_no_pass(bench):
    step(f"--model {lab.BASE} --learning_rate 0.1", lambda: lab.model().half().save_pretrained("out"))
    report = asrun.verify("out")
    assert (report.status, verdicts(report)["weights"]) == ("error", "unobserved")


def test_a_file_that_is_named_and_not_read(bench):
    Path("named.jsonl").write_text('{"a": 1}')
    Path("other.jsonl").write_text('{"a": 2}')
    step("--data named.jsonl", lambda: datasets.Dataset.from_json("other.jsonl").save_to_disk("prepared"))
    assert verdicts(asrun.verify("prepared")) == {"data": "unobserved"}
