"""The shipped tensors: alone, against checkpoints, and against the base model."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from offline.finished import (
    RUNS,
    ask,
    audit,
    copy,
    edit_json,
    edit_tensors,
    errors,
    messages,
    pair,
    verdicts,
    without_checkpoints,
)

BASE = RUNS / "base"
Q = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def full(tmp_path):
    return copy("full", tmp_path)


def with_nan(tensors):
    tensors[Q][3, 3] = np.nan
    return tensors


def shard(directory):
    tensors = load_file(directory / "model.safetensors")
    (directory / "model.safetensors").unlink()
    places = {name: f"model-0000{1 + (name == Q)}-of-00002.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, directory / file)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return sorted(directory.glob("model-*"))


def test_one_nan(full):
    edit_tensors(without_checkpoints(full) / "model.safetensors", with_nan)
    report = audit(full)
    assert errors(report) == {("weights", "finite_weights")}
    assert Q in pair(report, "weights", "finite_weights").observed


def test_an_unreadable_shard_hides_no_nan_in_another(full):
    first, second = shard(without_checkpoints(full))
    edit_tensors(second, with_nan)
    first.write_bytes(first.read_bytes()[:-1])
    report = audit(full)
    assert errors(report) == {("weights", "finite_weights"), ("weights", "weights_intact")}
    assert "truncated" in messages(report, "weights_intact")[0]


def test_tensors_that_were_cast_behind_the_config(full):
    edit_tensors(full / "model.safetensors", lambda ts: {name: t.astype("f2") for name, t in ts.items()})
    assert errors(audit(full)) == {("dtype", "tensor_dtype")}
    edit_json(full / "config.json", dtype="float16")
    assert verdicts(audit(full))["dtype"] == "confirmed"


def test_shards_are_one_model_unless_one_is_missing_or_shadowed(full):
    _, second = shard(full)
    assert verdicts(audit(full)) == verdicts(audit(RUNS / "full"))
    shutil.copy(BASE / "model.safetensors", full)
    assert ("weights", "one_model") in errors(audit(full))
    (full / "model.safetensors").unlink()
    second.unlink()
    assert errors(audit(full)) == {("weights", "one_model")}


def test_an_earlier_runs_adapter_beside_a_full_model(full):
    for path in (RUNS / "lora").glob("adapter_*"):
        shutil.copy(path, full)
    assert errors(audit(full)) == {("weights", "one_model")}


def test_a_merged_model_beside_its_own_adapter_is_a_warning(tmp_path):
    run = copy("lora", tmp_path)
    shutil.copytree(RUNS / "merged", run, dirs_exist_ok=True)
    report = audit(run)
    assert report.ok
    assert "applies on loading" in messages(report, "one_model")[0]


def test_shipping_other_weights_than_the_last_checkpoints(full):
    shutil.copy(BASE / "model.safetensors", full)
    assert errors(audit(full)) == {("weights", "last_checkpoint")}


def test_shipping_an_early_checkpoint_of_a_run_that_went_on(tmp_path):
    run = copy("best", tmp_path)
    ask(run, load_best_model_at_end=False)
    edit_json(run / "trainer_state.json", best_model_checkpoint=None)
    shutil.rmtree(run / "checkpoint-20")
    assert errors(audit(run)) == {("weights", "last_checkpoint")}


def test_the_best_checkpoint_ships(tmp_path):
    run = copy("best", tmp_path)
    assert verdicts(audit(run))["load_best_model_at_end"] == "confirmed"
    shutil.copy(run / "checkpoint-20/model.safetensors", run)
    assert errors(audit(run)) == {("load_best_model_at_end", "best_checkpoint")}


def test_a_model_saved_in_a_folder_of_its_own(full):
    (full / "final").mkdir()
    for name in ("model.safetensors", "config.json", "training_args.bin"):
        (full / name).rename(full / "final" / name)
    assert pair(audit(full), "weights", "last_checkpoint").verdict == "confirmed"


def test_movement_is_measured_against_the_base():
    report = audit(RUNS / "full", base=BASE)
    assert (verdicts(report)["weights"], verdicts(report)["base_model"]) == ("confirmed", "confirmed")
    before, after = (load_file(folder / "model.safetensors")[Q] for folder in (BASE, RUNS / "full"))
    relative = np.linalg.norm(after - before) / np.linalg.norm(before)
    movement = pair(report, "weights", "weights_moved").figures["movement"]
    assert movement[Q] == {"share": 1.0, "relative": pytest.approx(relative, 1e-4)}


def nudge(tensors, every):
    for tensor in tensors.values():
        tensor.ravel()[::every] += 1e-3
    return tensors


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda ts: ts, "contradicted"),
        (lambda ts: {name: t.astype("f2") for name, t in ts.items()}, "contradicted"),
        (lambda ts: nudge(ts, 50), "contradicted"),
        (lambda ts: ts | nudge({Q: ts[Q]}, 1), "confirmed"),
    ],
    ids=["untouched", "only cast", "rounded away", "all but one frozen"],
)
def test_weights_that_did_not_move(tmp_path, change, verdict):
    run = copy("base", tmp_path)
    edit_tensors(run / "model.safetensors", change)
    assert verdicts(audit(run, base=BASE))["weights"] == verdict


def test_training_that_began_elsewhere(tmp_path):
    other = copy("base", tmp_path)
    edit_tensors(other / "model.safetensors", lambda ts: {name: t[::-1].copy() for name, t in ts.items()})
    assert errors(audit(RUNS / "full", base=other)) == {("base_model", "near_base")}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("alpha", "verdict"), [(4, "confirmed"), (8, "contradicted"), (3, "contradicted")])
def test_a_merge_is_base_plus_adapter(tmp_path, dtype, alpha, verdict):
    merged, adapter = copy("merged", tmp_path), copy("lora", tmp_path, "adapter")
    edit_tensors(merged / "model.safetensors", lambda ts: {name: t.astype(dtype) for name, t in ts.items()})
    edit_json(adapter / "adapter_config.json", lora_alpha=alpha)
    assert pair(audit(merged, base=BASE, adapter=adapter), "weights", "merged_adapter").verdict == verdict


def test_a_merge_that_was_skipped_or_made_onto_another_model():
    for model, base in ((BASE, BASE), (RUNS / "merged", RUNS / "full")):
        assert ("weights", "merged_adapter") in errors(audit(model, base=base, adapter=RUNS / "lora"))


@pytest.mark.parametrize(
    ("file", "content", "verdict"),
    [
        ("chat_template.jinja", "{{ m }}\r\n", "confirmed"),
        ("chat_template.jinja", "{{ other }}", "contradicted"),
        ("tokenizer_config.json", '{"chat_template": [{"name": "a", "template": "{{ m }}"}]}', "confirmed"),
        ("tokenizer_config.json", "{}", "contradicted"),
    ],
)
def test_the_template_that_ships(full, tmp_path, file, content, verdict):
    (full / file).write_text(content)
    config = tmp_path / "config.yaml"
    config.write_text("chat_template: '{{ m }}'")
    assert pair(audit(full, config=config), "chat_template", "shipped_template").verdict == verdict
    config.write_text("chat_template: llama3")
    assert audit(full, config=config).ok
