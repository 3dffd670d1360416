"""The Trainer's arguments against its log and its optimizer."""

import json
import math
import pickle
import shutil

import pytest

from asrun_schema.manifest import Source
from asrun_verify.context.sources import LaunchContext
from asrun_verify.fields.from_config import fields_of
from asrun_verify.judging.judge import judge_pair
from asrun_verify.topics.learning_rate.peak import RateCurve
from asrun_verify.topics.learning_rate.series import RateSeries, SchedulerFacts
from offline.finished import (
    RUNS,
    ask,
    audit,
    blamed,
    copy,
    edit_json,
    edit_log,
    errors,
    field,
    messages,
    pair,
    swap_float,
    verdicts,
    without_checkpoints,
    write_saved,
)

NAN = float("nan")


@pytest.fixture
def full(tmp_path):
    return copy("full", tmp_path)


def test_a_healthy_run_confirms_what_its_files_can_show():
    report = audit(RUNS / "full")
    assert (report.status, report.mode) == ("pass", "reconstructed")
    assert {name for name, verdict in verdicts(report).items() if verdict == "confirmed"} == {
        *("learning_rate", "lr_scheduler_type", "warmup_steps", "num_train_epochs", "logging_steps"),
        *("optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
        *("per_device_train_batch_size", "gradient_accumulation_steps", "dtype", "loss"),
    }
    assert verdicts(report)["weights"] == "unobserved"
    assert (field(report, "adam_beta1").origin, field(report, "adam_beta2").origin) == ("default", "captured")


@pytest.mark.parametrize(
    ("name", "value", "checks"),
    [
        ("learning_rate", 1.01e-3, "rate_curve optimizer_rate"),
        ("lr_scheduler_type", "polynomial", "schedule_curve"),
        ("warmup_steps", 5, "warmup_curve"),
        ("warmup_steps", 0.5, "warmup_curve"),
        ("warmup_steps", 500, "warmup_curve warmup_possible"),
        ("lr_scheduler_kwargs", {"num_cycles": 2}, "schedule_curve"),
        ("weight_decay", 0.05, "optimizer_group"),
        ("adam_beta1", 0.8, "optimizer_group"),
        ("adam_beta2", 0.98, "optimizer_group"),
        ("adam_epsilon", 1e-6, "optimizer_group"),
        ("optim", "adafactor", "optimizer_kind"),
        ("optim", "adamw_bnb_8bit", "optimizer_kind"),
        ("max_grad_norm", 0.1, "second_moments"),
        ("max_steps", 30, "steps_done"),
        ("logging_steps", 0.5, None),
        ("warmup_steps", 0.16, None),
        ("max_steps", 24, None),
    ],
)
def test_only_the_wrong_setting_is_blamed(full, name, value, checks):
    ask(full, **{name: value})
    assert errors(audit(full)) == {(name, check) for check in (checks or "").split()}


def test_another_number_of_epochs(full):
    ask(full, num_train_epochs=4)
    assert ("num_train_epochs", "epochs_done") in errors(audit(full))


def test_a_batch_that_the_rows_do_not_bear_out_blames_its_factors(full):
    ask(full, gradient_accumulation_steps=4)
    assert blamed(audit(full)) == {"gradient_accumulation_steps", "per_device_train_batch_size"}
    ask(full, gradient_accumulation_steps=1, distributed_state={"num_processes": 2})
    assert verdicts(audit(full))["per_device_train_batch_size"] == "confirmed"


def test_rows_that_are_further_apart_than_asked(tmp_path):
    best = copy("best", tmp_path)
    ask(best, eval_steps=2)
    assert errors(audit(best)) == {("eval_steps", "log_spacing")}


def test_defaults_give_way_to_what_the_script_passed(full):
    ask(full, lr_scheduler_type="linear", warmup_steps=0, weight_decay=0.0, adam_beta2=0.999)
    report = audit(full)
    assert report.ok
    assert verdicts(report)["learning_rate"] == "confirmed"
    assert {verdicts(report)[name] for name in ("lr_scheduler_type", "weight_decay")} == {"unobserved"}


def test_the_constant_schedule_ignores_a_warmup(full):
    edit_log(without_checkpoints(full), lambda row: {"learning_rate": 1e-3})
    assert blamed(audit(full)) == {"lr_scheduler_type", "warmup_steps"}
    ask(full, lr_scheduler_type="constant")
    assert errors(audit(full)) == {("warmup_steps", "warmup_possible")}
    ask(full, warmup_steps=0)
    assert audit(full).ok


def cosine(done, total=24):
    return 1e-3 * (done / 4 if done < 4 else (1 + math.cos(math.pi * (done - 4) / (total - 4))) / 2)


def test_steps_that_a_loss_scaler_skipped_hold_the_schedule_back(full):
    edit_log(
        without_checkpoints(full),
        lambda row: {"learning_rate": cosine(row["step"] - 1 - 2 * (row["step"] > 9))},
    )
    assert blamed(audit(full)) == {"lr_scheduler_type"}
    ask(full, fp16=True, use_cpu=False)
    assert verdicts(audit(full))["lr_scheduler_type"] == "confirmed"


def test_a_schedule_built_for_another_length(full):
    edit_log(without_checkpoints(full), lambda row: {"learning_rate": cosine(row["step"] - 1, 48)})
    report = audit(full)
    assert blamed(report) == {"lr_scheduler_type"}
    assert (
        "over 48 steps where the run has 24" in pair(report, "lr_scheduler_type", "schedule_curve").observed
    )


def test_a_run_that_was_resumed_for_longer_is_judged_from_the_resume(full):
    edit_log(full, lambda row: {"learning_rate": cosine(row["step"] - 1, 12 if row["step"] < 14 else 24)})
    report = audit(full)
    assert report.ok
    assert "before step 14" in messages(report, "rate_curve")[0]


def test_a_scheduler_from_deepspeeds_config_is_no_fault(full):
    edit_log(
        without_checkpoints(full), lambda row: {"learning_rate": 1e-3 * min(1, math.log(row["step"], 4))}
    )
    ask(full, deepspeed="ds.json", hf_deepspeed_config={"config": {"scheduler": {"type": "WarmupLR"}}})
    found = verdicts(audit(full))
    assert (found["learning_rate"], found["lr_scheduler_type"]) == ("confirmed", "unobserved")


def test_one_point_at_the_end_of_a_decay_confirms_no_rate(tmp_path):
    run = without_checkpoints(copy("lora", tmp_path))
    ask(run, use_cpu=False)
    edit_json(run / "trainer_state.json", log_history=[{"step": 12, "loss": 1.0, "learning_rate": 1e-2 / 12}])
    assert verdicts(audit(run))["learning_rate"] == "inert"


def test_a_scheduler_on_another_optimizer(full):
    swap_float(full / "checkpoint-24/scheduler.pt", 0.0, 1e-4)
    report = audit(full)
    assert errors(report) == {("lr_scheduler_type", "scheduler_attached")}
    assert verdicts(report)["warmup_steps"] == "unobserved"


def test_an_optimizer_that_never_updated_anything(full):
    group = {"params": [0, 1], "lr": 0.0, "initial_lr": 1e-3, "betas": (0.9, 0.95)}
    write_saved(full / "checkpoint-24/optimizer.pt", pickle.dumps({"state": {}, "param_groups": [group]}))
    report = audit(full)
    assert errors(report) == {("weights", "optimizer_stepped")}
    assert verdicts(report)["adam_beta2"] == "unobserved"


def test_the_curve_is_there_to_be_drawn(full):
    ask(full, learning_rate=2e-3)
    curve = pair(audit(full), "learning_rate", "rate_curve").figures["curve"]
    assert curve["steps"] == list(range(1, 25))
    assert curve["asked"] == pytest.approx([2 * rate for rate in curve["observed"]])


@pytest.mark.parametrize(
    ("cells", "verdict"),
    [
        (lambda row: {"loss": 0.0, "grad_norm": 0.0}, "contradicted"),
        (lambda row: {"loss": 0.0, "grad_norm": NAN} if row["step"] > 5 else {}, "contradicted"),
        (lambda row: {"loss": NAN} if row["step"] > 5 else {}, "contradicted"),
        (lambda row: {"loss": 0.0, "reward": 0.5}, "confirmed"),
        (lambda row: {"loss": 0.0} if row["step"] > 5 else {}, "confirmed"),
        (lambda row: {"grad_norm": math.inf} if row["step"] < 3 else {}, "confirmed"),
    ],
    ids=["all masked", "hidden NaN", "NaN", "GRPO", "memorised", "loss scaling"],
)
def test_the_loss_had_a_signal(full, cells, verdict):
    edit_log(full, cells)
    assert verdicts(audit(full))["loss"] == verdict


def test_a_bare_checkpoint_and_a_folder_of_checkpoints(full):
    assert verdicts(audit(full / "checkpoint-24"))["weight_decay"] == "confirmed"
    for path in full.glob("*.*"):
        path.unlink()
    assert verdicts(audit(full)) == verdicts(audit(full / "checkpoint-24"))


def test_another_runs_checkpoint_is_reported_and_is_no_evidence(full):
    shutil.copytree(RUNS / "lora/checkpoint-12", full / "checkpoint-12")
    shutil.copytree(full / "checkpoint-24", full / "checkpoint-99")
    swap_float(full / "checkpoint-99/optimizer.pt", 0.1, 0.3)
    report = audit(full)
    assert verdicts(report) == verdicts(audit(RUNS / "full"))
    assert "checkpoint-99, checkpoint-12" in messages(report, "leftovers")[0]


def test_the_oldest_of_many_checkpoints_is_opened_too(full):
    for step in range(2, 24):
        shutil.copytree(full / "checkpoint-24", full / f"checkpoint-{step}", dirs_exist_ok=True)
    shutil.copytree(RUNS / "lora/checkpoint-12", full / "checkpoint-1")
    assert "1 checkpoint of another run: checkpoint-1 " in messages(audit(full), "leftovers")[0]


def test_a_config_that_is_too_large_to_try_is_named(full):
    (full / "train.yaml").write_text("learning_rate: 1\nseed: 7\n" + "# padding\n" * 30_000)
    assert "train.yaml" in messages(audit(full), "not-searched")[0]


def test_a_run_that_stopped_early_leaves_its_limit_unobserved():
    report = audit(RUNS / "best/checkpoint-5")
    assert report.ok
    assert verdicts(report)["max_steps"] == "unobserved"


def test_evaluations_that_never_ran(tmp_path):
    run = copy("best", tmp_path)
    assert verdicts(audit(run))["eval_strategy"] == "confirmed"
    rows = json.loads((run / "trainer_state.json").read_text())["log_history"]
    edit_json(run / "trainer_state.json", log_history=[row for row in rows if "eval_loss" not in row])
    assert errors(audit(run)) == {("eval_strategy", "evaluations_ran")}


def test_the_best_checkpoint_is_the_best_by_its_metric(tmp_path):
    run = copy("best", tmp_path)
    assert verdicts(audit(run))["metric_for_best_model"] == "confirmed"
    ask(run, greater_is_better=True)
    assert errors(audit(run)) == {("metric_for_best_model", "best_by_metric")}


def test_a_garbled_rate_is_not_passed_over(full):
    edit_log(without_checkpoints(full), lambda row: {"learning_rate": NAN} if row["step"] == 9 else {})
    assert (
        "in 1 logged step is not a finite number" in pair(audit(full), "learning_rate", "rate_curve").observed
    )
    assert verdicts(audit(full))["learning_rate"] == "unobserved"


def test_a_part_of_an_epoch(full):
    """A hundredth of 9,504 rows in batches of 8 is 11.88 steps, which the Trainer rounds up."""
    ask(without_checkpoints(full), num_train_epochs=0.01)
    summary = {"step": 12, "train_runtime": 2, "train_samples_per_second": 47.52, "train_steps_per_second": 6}
    state = {"global_step": 12, "max_steps": 12, "epoch": 12 / 1188, "num_train_epochs": 1}
    edit_json(full / "trainer_state.json", log_history=[summary], **state)
    assert verdicts(audit(full))["gradient_accumulation_steps"] == "confirmed"


def test_a_subclass_brings_its_own_curve():
    class Probed(RateCurve, frozen=True):
        def series(self, sources):
            rates = [cosine(done) for done in range(24)]
            return RateSeries(range(1, 25), rates, scheduler=SchedulerFacts(lag=1, may_skip=False))

    for rate, verdict in ((1e-3, "confirmed"), (2e-3, "contradicted")):
        (asked,) = fields_of({"lr": rate}, "captured", Source("train.py"))
        assert judge_pair(Probed(), asked, LaunchContext([asked], None)).verdict == verdict


@pytest.mark.parametrize(
    ("direction", "verdict"), [("", "confirmed"), ("greater_is_better: true", "unobserved")]
)
def test_a_best_checkpoint_with_only_a_config_to_go_by(tmp_path, direction, verdict):
    run = copy("best", tmp_path)
    for path in run.rglob("training_args.bin"):
        path.unlink()
    (run / "run.yaml").write_text(f"seed: 1\nmetric_for_best_model: loss\n{direction}")
    assert verdicts(audit(run))["metric_for_best_model"] == verdict


@pytest.mark.parametrize(("first", "warnings"), [(10, 1), (50, 0)])
def test_an_evaluation_loss_above_a_first_training_loss_that_is_a_long_mean(tmp_path, first, warnings):
    rows = [{"step": first, "loss": 0.3, "eval_loss": 0.28}, {"step": 100, "loss": 0.1, "eval_loss": 0.37}]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": rows}))
    assert len(messages(audit(tmp_path), "loss_signal")) == warnings


@pytest.mark.parametrize(
    ("share", "keys", "verdict"),
    [
        (0.9**13, "", "unobserved"),
        (0.65**25, "", "unobserved"),
        (0.5**3, "layer_decay: 0.5", "unobserved"),
        (0.1, "backbone_lr: 1.0e-4", "unobserved"),
        (0.1, "backbone_lr: 2.0e-4", "contradicted"),
        (0.1, "head_min_lr: 1.0e-4", "contradicted"),
        (0.8 * 0.9**13, "", "contradicted"),
        *((share, "", "contradicted") for share in (0.1, 0.5, 0.5**3, 1 / 3, 0.9, 0.9**-13)),
    ],
)
def test_a_log_of_only_the_first_parameter_group(full, share, keys, verdict):
    edit_log(without_checkpoints(full), lambda row: {"learning_rate": row["learning_rate"] * share})
    (config := full.parent / "run.yaml").write_text(f"learning_rate: 1.0e-3\n{keys}")

    report = audit(full, config=config)

    assert (verdicts(report)["learning_rate"], verdicts(report)["warmup_steps"]) == (verdict, "confirmed")
    assert blamed(report) == ({"learning_rate"} if verdict == "contradicted" else set())
    advice = [each.next_step for each in report.findings if each.severity == "error"]
    assert any("scheduler.pt" in each for each in advice) == (verdict == "contradicted" and share < 1)


def test_a_saved_scheduler_shows_that_no_group_has_the_configured_rate(full):
    ask(full, learning_rate=1e-3 / 0.9**13)
    (full / "checkpoint-24/optimizer.pt").unlink()
    assert errors(audit(full)) == {("learning_rate", "rate_curve")}
