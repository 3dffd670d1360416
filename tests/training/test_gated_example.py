"""The example that goes from a preflight to a gated measurement, and lineage with the real libraries."""

import subprocess
import sys
from pathlib import Path

import pytest

import asrun
from asrun import checks

pytestmark = pytest.mark.slow


torch = pytest.importorskip("torch")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(EXAMPLES.parent))


def example(*options):
    command = [sys.executable, EXAMPLES / "gated.py", "out", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def test_the_healthy_run_passes_its_preflight_and_its_gate():
    status, output = example()
    assert status == 0, output
    assert "generate from GenerationMixin" in output
    report = asrun.verify("out", policy=EXAMPLES / "gated.toml")
    pairs = next(field.pairs for field in report.fields if field.name == "well_formed")
    assert report.ok
    assert {pair.check: pair.verdict for pair in pairs} == dict.fromkeys(
        ["measurement", "gate", "comparison", "jitter", "coverage"], "confirmed"
    )


def test_a_removed_argument_stops_the_launch():
    status, output = example("--fault", "argument")
    assert (status, Path("out").exists()) == (1, False)
    assert "has no parameter epsilon (nearest: eps)" in output


def test_a_broken_scorer_is_blamed_and_not_the_model():
    status, output = example("--fault", "instrument")
    assert status == 1
    assert "rejects known-good input" in output
    assert "a limit of the instrument" in output


def test_a_lora_adapter_is_merged_only_into_its_own_base(monkeypatch):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(EXAMPLES)
    import tiny

    tiny.make_model(base := Path("base/tiny"))
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(base).to(torch.bfloat16).save_pretrained("cast", max_shard_size="20KB")
    run = asrun.start("adapter")
    run.configure("base_model", base, asrun.waive("recorded for its content"))
    adapted = peft.get_peft_model(load(base), peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained("adapter")
    run.save()
    adapted.merge_and_unload().save_pretrained("tuned/tiny")

    for target, verdict in {
        "base/tiny": "confirmed",
        "cast": "confirmed",
        "tuned/tiny": "contradicted",
    }.items():
        run = asrun.start("merged")
        run.configure("merge_into", Path(target), checks.base_of("adapter"))
        assert [field.verdict for field in run.preflight().fields] == [verdict]


UNMODIFIED = """
import peft, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("base", dtype=torch.float16)
model = peft.get_peft_model(model, peft.LoraConfig())
rows = [{"input_ids": list(range(4, 20)), "labels": list(range(4, 20))}] * 16
arguments = transformers.TrainingArguments("adapter", max_steps=2, learning_rate=0.1, use_cpu=True)
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
model.merge_and_unload().save_pretrained("sibling")
"""


def test_manifest_run_records_what_a_merge_and_a_memory_fit_need(monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.syspath_prepend(EXAMPLES)
    import tiny

    tiny.make_model(Path("base"))
    Path("train.py").write_text(UNMODIFIED)
    subprocess.run([sys.executable, "-m", "asrun", "run", "--", sys.executable, "train.py"], check=True)
    run = asrun.start("merged")
    run.configure("right", Path("base"), checks.base_of("adapter"))
    run.configure("wrong", Path("sibling"), checks.base_of("adapter"))
    run.configure("roomy", "64 GiB", checks.fits("adapter", of="host"))
    run.configure("tight", "10 MiB", checks.fits("adapter", weights="base", of="host"))
    assert [field.verdict for field in run.preflight().fields] == ["confirmed", "contradicted"] * 2
