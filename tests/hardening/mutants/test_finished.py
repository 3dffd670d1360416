"""Behaviour of the checks on artifacts that surviving mutants showed to be untested."""

import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file

from offline.finished import (
    RUNS,
    ask,
    audit,
    copy,
    edit_json,
    edit_log,
    edit_tensors,
    field,
    pair,
    without_checkpoints,
    write_saved,
)

BASE = RUNS / "base"


def with_config(out, **values):
    path = out.parent / "asked.json"
    path.write_text(json.dumps(values))
    return audit(out, config=path)


def test_all_linear_is_held_against_what_it_was_rewritten_to(tmp_path):
    out = without_checkpoints(copy("lora", tmp_path))

    def verdict():
        return pair(with_config(out, target_modules="all-linear"), "target_modules", "lora_targets").verdict

    assert verdict() == "confirmed"
    edit_tensors(
        out / "adapter_model.safetensors", lambda t: {k: v for k, v in t.items() if "q_proj" not in k}
    )
    assert verdict() == "contradicted"


def test_matrices_whose_ranks_differ_do_not_load(tmp_path):
    out = without_checkpoints(copy("lora", tmp_path))
    edit_tensors(
        out / "adapter_model.safetensors", lambda t: {k: v[:-1] if "lora_A" in k else v for k, v in t.items()}
    )
    found = pair(audit(out), "weights", "adapter_loadable")
    assert found.verdict == "contradicted"
    assert "has matrices of shapes" in found.observed


def test_an_adapter_is_measured_against_the_base():
    assert pair(audit(RUNS / "lora", base=BASE), "weights", "weights_moved").verdict == "confirmed"


@pytest.mark.parametrize(
    ("every", "verdict", "warns"),
    [(1, "confirmed", False), (4, "confirmed", True), (32, "contradicted", False)],
)
def test_the_share_of_elements_that_moved(tmp_path, every, verdict, warns):
    out, base = without_checkpoints(copy("full", tmp_path)), load_file(BASE / "model.safetensors")

    def nudged(values):
        return values + np.float32(1e-3) * (np.arange(values.size) % every == 0).reshape(values.shape)

    edit_tensors(out / "model.safetensors", lambda _: {name: nudged(values) for name, values in base.items()})
    found = pair(audit(out, base=BASE), "weights", "weights_moved")
    assert (found.verdict, bool(found.warning)) == (verdict, warns)


def test_a_lightning_checkpoint_counts_the_steps_when_there_is_no_table(tmp_path):
    out = copy("lightning", tmp_path)
    seen = pair(with_config(out, max_steps=1), "max_steps", "steps_done")
    next(out.rglob("metrics.csv")).unlink()
    alone = pair(with_config(out, max_steps=1), "max_steps", "steps_done")
    assert (alone.verdict, alone.observed) == (seen.verdict, seen.observed) != ("unobserved", seen.observed)


@pytest.mark.parametrize(
    ("trace", "verdict"), [("notes.txt", "contradicted"), ("zero_to_fp32.py", "unobserved")]
)
def test_only_a_trace_of_deepspeed_excuses_another_schedule(tmp_path, trace, verdict):
    out = without_checkpoints(copy("full", tmp_path))
    (out / "training_args.bin").unlink()
    (out / trace).touch()
    report = with_config(out, learning_rate=1e-3, lr_scheduler_type="constant")
    assert next(f.verdict for f in report.fields if f.name == "lr_scheduler_type") == verdict


def merge_verdict(out, adapter=RUNS / "lora"):
    return pair(audit(out, base=BASE, adapter=adapter), "weights", "merged_adapter").verdict


@pytest.mark.parametrize(("scale", "verdict"), [(1.001, "confirmed"), (1.02, "contradicted")])
def test_a_merge_at_a_slightly_wrong_scale(tmp_path, scale, verdict):
    out, base = copy("merged", tmp_path), load_file(BASE / "model.safetensors")
    edit_tensors(
        out / "model.safetensors",
        lambda t: t | {k: base[k] + scale * (v - base[k]) for k, v in t.items() if "proj" in k},
    )
    assert merge_verdict(out) == verdict


def test_one_changed_element_outside_the_adapter_spoils_a_merge(tmp_path):
    def change(tensors):
        tensors["model.norm.weight"] = tensors["model.norm.weight"].copy()
        tensors["model.norm.weight"][0] += 1
        return tensors

    out = copy("merged", tmp_path)
    edit_tensors(out / "model.safetensors", change)
    assert merge_verdict(out) == "contradicted"


def test_a_square_matrix_is_merged_the_way_round_that_the_adapter_says(tmp_path):
    adapter = copy("lora", tmp_path)
    edit_json(adapter / "adapter_config.json", fan_in_fan_out=True)
    assert merge_verdict(RUNS / "merged", adapter) == "contradicted"


@pytest.mark.parametrize(
    ("share", "verdict"), [(0.04, "confirmed"), (0.01, "confirmed"), (0.1, "unobserved")]
)
def test_a_logging_interval_given_as_a_share_of_the_run(tmp_path, share, verdict):
    out = copy("full", tmp_path)
    ask(out, logging_steps=share)
    assert pair(audit(out), "logging_steps", "log_spacing").verdict == verdict


def test_the_other_factor_of_a_batch_comes_from_the_config_when_there_are_no_arguments(tmp_path):
    out = without_checkpoints(copy("full", tmp_path))
    (out / "training_args.bin").unlink()
    epochs = json.loads((out / "trainer_state.json").read_text())["num_train_epochs"]
    report = with_config(
        out, per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=epochs
    )
    assert pair(report, "per_device_train_batch_size", "rows_per_step").verdict == "confirmed"


def test_of_two_logged_rates_the_requested_one_is_judged(tmp_path):
    out = copy("lightning", tmp_path)
    table = next(out.rglob("metrics.csv"))
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([f"lr-Adam,{header}", *(f"0.001,{row}" for row in rows)]))
    assert pair(audit(out), "lr", "rate_curve").verdict == "confirmed"


def test_a_best_checkpoint_with_no_direction_is_not_ranked(tmp_path):
    out = copy("best", tmp_path)
    ask(out, greater_is_better=None)
    assert pair(audit(out), "metric_for_best_model", "best_by_metric").verdict == "unobserved"


def test_an_embedding_whose_unseen_rows_stayed_is_no_sign_of_rounding(tmp_path):
    out, base = without_checkpoints(copy("full", tmp_path)), load_file(BASE / "model.safetensors")
    name = "model.embed_tokens.weight"
    rows = base[name].copy()
    rows[0] += 0.01
    edit_tensors(out / "model.safetensors", lambda _: base | {name: rows})
    found = pair(audit(out, base=BASE), "weights", "weights_moved")
    assert (found.verdict, found.warning) == ("confirmed", None)


def test_second_moments_are_summed_over_all_tensors(tmp_path):
    out = copy("full", tmp_path)
    clipped_at = field(audit(out), "max_grad_norm").asked  # Every step of this run reached it.
    ask(out, max_grad_norm=0.9 * clipped_at)
    assert pair(audit(out), "max_grad_norm", "second_moments").verdict == "contradicted"


def test_the_logged_group_may_run_at_a_multiple_of_the_rate(tmp_path):
    out = copy("full", tmp_path)
    edit_log(out, lambda row: {"learning_rate": 4 * row["learning_rate"]})
    (out / "checkpoint-24/optimizer.pt").unlink()
    write_saved(out / "checkpoint-24/scheduler.pt", pickle.dumps({"base_lrs": [4e-3, 1e-3]}))
    assert pair(audit(out), "learning_rate", "rate_curve").verdict == "confirmed"


def with_optimizer(tmp_path, **group):
    out = copy("full", tmp_path)
    saved = {"state": {0: {"trace": 1.0}}, "param_groups": [{"params": [0], "lr": 0.0, **group}]}
    write_saved(out / "checkpoint-24/optimizer.pt", pickle.dumps(saved))
    return audit(out)


@pytest.mark.parametrize(("peak", "verdict"), [(1e-3, "confirmed"), (1e-2, "unobserved")])
def test_a_cyclic_schedulers_peak_can_only_confirm(tmp_path, peak, verdict):
    assert pair(with_optimizer(tmp_path, max_lr=peak), "learning_rate", "optimizer_rate").verdict == verdict


def test_an_optimizer_of_no_known_family(tmp_path):
    found = pair(with_optimizer(tmp_path), "optim", "optimizer_kind")
    assert found.verdict == "unobserved"
    assert found.observed == "asrun does not know the optimizer that ran (the saved one)"
