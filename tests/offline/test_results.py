"""What a finished directory's results show: bare LoRA files, named sets, a stuck loss and the best step."""

import json
import math
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from offline.finished import (
    ask,
    audit,
    copy,
    edit_json,
    edit_log,
    errors,
    messages,
    pair,
    verdicts,
    without_checkpoints,
)

LAYOUTS = {
    "pytorch_lora_weights.safetensors": ("unet.{}.to_q.lora_A.weight", "unet.{}.to_q.lora_B.weight"),
    "style.safetensors": ("lora_unet_{}_to_q.lora_down.weight", "lora_unet_{}_to_q.lora_up.weight"),
}


def bare(tmp_path, name, up=1.0, metadata=None, **config):
    (out := tmp_path / "out").mkdir()
    tensors = {}
    for block in ("mid", "up"):
        first, second = (form.format(block) for form in LAYOUTS[name])
        tensors |= {first: np.ones((2, 8), "f4"), second: np.full((8, 2), up, "f4")}
    save_file(tensors, out / name, metadata)
    (tmp_path / "run.json").write_text(json.dumps({"lora_r": 2} | config))
    return audit(out, config=tmp_path / "run.json")


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_bare_lora_file_that_was_trained(tmp_path, name):
    report = bare(tmp_path, name, metadata={"ss_network_alpha": "4.0"}, lora_alpha=4, target_modules=["to_q"])
    assert report.ok
    assert (verdicts(report)["weights"], verdicts(report)["lora_r"]) == ("confirmed", "confirmed")


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"up": 0.0}, ("weights", "adapter_trained")),
        ({"lora_r": 4}, ("lora_r", "lora_rank")),
        ({"lora_alpha": 4, "metadata": {"ss_network_alpha": "2"}}, ("lora_alpha", "alpha_in_file")),
    ],
)
def test_a_bare_lora_file_with_a_fault(tmp_path, name, options, error):
    assert errors(bare(tmp_path, name, **options)) == {error}


def test_a_bare_lora_file_with_no_alpha_and_without_a_target(tmp_path):
    report = bare(tmp_path, "pytorch_lora_weights.safetensors", lora_alpha=4, target_modules=["to_q", "to_k"])
    assert errors(report) == {("target_modules", "lora_targets")}
    assert "states no alpha" in messages(report, "alpha_in_file")[0]


def test_the_heads_that_peft_adds_to_a_users_list(tmp_path):
    run = without_checkpoints(copy("lora", tmp_path))
    edit_json(
        run / "adapter_config.json", modules_to_save=["lm_head", "classifier", "score", "pre_classifier"]
    )
    assert audit(run).ok


@pytest.mark.parametrize(("apart", "verdict"), [(0.0, "contradicted"), (1e-4, "confirmed")])
def test_named_sets_with_the_same_results(tmp_path, apart, verdict):
    def results(row):
        sets = {"news": 1 / row["step"], "code": 1 / row["step"] + apart}
        return {f"eval_{name}_loss": loss for name, loss in sets.items()} | {
            f"eval_{name}_runtime": len(name) + i for i, name in enumerate(sets)
        }

    edit_log(run := copy("full", tmp_path), results)
    ask(run, eval_strategy="steps", eval_steps=1)
    report = audit(run)
    assert pair(report, "eval_steps", "log_spacing").verdict == "confirmed"
    assert pair(report, "eval_data", "sets_differ").verdict == verdict
    assert report.ok == bool(apart)


@pytest.mark.parametrize(
    ("margin", "verdict"), [(0.0, "contradicted"), (1e-5, "unobserved"), (0.05, "confirmed")]
)
def test_a_preference_loss_that_stays_at_ln_2(tmp_path, margin, verdict):
    def results(row):
        return {
            "loss": round(math.log1p(math.exp(-margin * row["step"])), 4),
            "rewards/margins": margin * row["step"],
        }

    edit_log(run := copy("full", tmp_path), results)
    assert verdicts(audit(run))["loss"] == verdict


def test_a_logged_reward_that_never_varies(tmp_path):
    edit_log(run := copy("full", tmp_path), lambda _: {"rewards/boxed/std": 0.0, "rewards/short/std": 0.3})
    assert "boxed gave the same reward" in messages(audit(run), "loss_signal")[0]


@pytest.mark.parametrize("fault", [None, "none was named", "the last was saved"])
def test_the_best_step_whose_checkpoint_is_gone(tmp_path, fault):
    run = copy("best", tmp_path)
    if fault == "the last was saved":
        shutil.copy(run / "checkpoint-20/model.safetensors", run)
        shutil.rmtree(run / "checkpoint-5")
    else:
        without_checkpoints(run)
    if fault == "none was named":
        edit_json(run / "trainer_state.json", best_model_checkpoint=None)
    assert errors(audit(run)) == ({("load_best_model_at_end", "best_checkpoint")} if fault else set())
