"""Learning rates as the loops of timm, diffusers and the PyTorch examples set them."""

import math
import shutil

import pytest

torch = pytest.importorskip("torch")

import lab
from small_loop import STEPS, parts, train
from torch.optim import lr_scheduler
from twins import twin

import asrun
from runs import errors, pairs, verdicts

LIKE_TIMM = {
    "lr": 0.01,
    "sched": "cosine",
    "min_lr": 1e-4,
    "warmup_lr": 1e-5,
    "warmup_epochs": 2,
    "epochs": 20,
}


def by_epoch(step, start=1e-5, warmup=2, floor=1e-4):
    epoch = step // STEPS
    if epoch < warmup:
        return start + epoch * (0.01 - start) / warmup
    return floor + (0.01 - floor) * (1 + math.cos(math.pi * (epoch - warmup) / (19 - warmup))) / 2


def never_reached(report):
    return {field.name for field in report.fields if field.never_reached}


def test_a_warmup_by_epochs_from_under_the_floor_with_layer_wise_decay(here):
    def script():
        net, _ = parts()
        groups = [{"params": net[i].parameters(), "lr_scale": scale} for i, scale in enumerate((0.5, 1))]
        train(net, torch.optim.SGD(groups, 0.01), 20, by_epoch)

    report = lab.record(script, LIKE_TIMM | {"opt": "sgd"})
    assert {verdicts(report)[name] for name in (*LIKE_TIMM, "opt")} == {"confirmed"}


@pytest.mark.parametrize(
    ("change", "blamed"),
    [
        ({"start": 0}, ("warmup_start", "warmup_lr")),
        ({"warmup": 5}, ("warmup_length", "warmup_epochs")),
        ({"floor": 0}, ("rate_floor", "min_lr")),
    ],
)
def test_one_part_of_that_schedule_is_not_passed_on(here, change, blamed):
    report = lab.record(lambda: train(*parts(), 20, lambda step: by_epoch(step, **change)), LIKE_TIMM)
    assert errors(report) == [blamed]


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_run_that_ends_inside_that_warmup(here, epochs):
    report = lab.record(lambda: train(*parts(), epochs, by_epoch), LIKE_TIMM | {"epochs": epochs})
    assert errors(report) == []
    assert never_reached(report) >= {"lr", "min_lr", "warmup_epochs"}


@twin({"sched": "decay_shape"}, {"sched": "cosine"})
def test_an_exponential_decay_in_place_of_a_cosine(broken):
    net, optimizer = parts()
    kind, option = (lr_scheduler.ExponentialLR, 0.8) if broken else (lr_scheduler.CosineAnnealingLR, 8)
    train(net, optimizer, 8, after_epoch=kind(optimizer, option).step)


def test_a_cosine_for_a_longer_run_is_not_confirmed(here):
    def script():
        net, optimizer = parts()
        train(net, optimizer, 8, after_epoch=lr_scheduler.CosineAnnealingLR(optimizer, 32).step)

    assert verdicts(lab.record(script, {"sched": "cosine"}))["sched"] != "confirmed"


def test_a_warmup_in_steps_before_a_decay_of_the_scripts_own(here):
    def script():
        train(*parts(), 10, lambda step: 0.01 * min((step + 1) / 9, math.sqrt(9 / (step + 1))))

    assert (
        pairs(lab.record(script, {"lr": 0.01, "warmup_iters": 8}), "warmup_iters")["warmup_length"]
        == "confirmed"
    )


@pytest.mark.parametrize(("name", "blamed"), [("constant_with_warmup", 0), ("constant", 1)])
def test_a_warmup_that_the_constant_schedule_ignores(here, name, blamed):
    def script():
        net, optimizer = parts()
        train(net, optimizer, after_step=lab.transformers.get_scheduler(name, optimizer, 4).step)

    report = lab.record(script, {"lr_scheduler": name, "lr_warmup_steps": 4})
    assert errors(report) == [("step_warmup", "lr_warmup_steps")] * blamed


@twin({"gamma": "decay_factor"}, {"gamma": 0.5, "step_size": 2})
def test_a_step_schedule_at_its_default_factor(broken):
    net, optimizer = parts()
    train(net, optimizer, 6, after_epoch=lr_scheduler.StepLR(optimizer, 2, 0.1 if broken else 0.5).step)


@twin({"decay_epochs": "decay_interval"}, {"decay_epochs": 2})
def test_a_step_schedule_in_epochs_that_is_stepped_after_every_batch(broken):
    net, optimizer = parts()
    when = "after_step" if broken else "after_epoch"
    train(net, optimizer, 6, **{when: lr_scheduler.StepLR(optimizer, 2, 0.5).step})


@twin({"milestones": "decay_interval"}, {"milestones": [2, 5, 90]})
def test_other_milestones(broken):
    net, optimizer = parts()
    train(net, optimizer, 6, after_epoch=lr_scheduler.MultiStepLR(optimizer, [2, 5 - broken, 90]).step)


def test_a_warmup_that_begins_one_step_into_its_ramp_and_a_loop_that_counts_from_0(here):
    config = {"warmup_iters": 4, "max_iters": 11}
    report = lab.record(lambda: train(*parts(), rate_at=lambda step: 0.01 * min(1, (step + 1) / 5)), config)
    assert {verdicts(report)[name] for name in config} == {"confirmed"}


def test_a_gamma_that_is_a_discount(here):
    def script():
        net, optimizer = parts()
        train(net, optimizer, after_epoch=lr_scheduler.StepLR(optimizer, 1, 0.5).step)

    assert verdicts(lab.record(script, {"gamma": 0.99}))["gamma"] == "unobserved"


@pytest.mark.parametrize(("share", "verdict"), [(1, "confirmed"), (0.7, "unobserved")])
def test_a_peak_that_the_schedule_stays_below(here, share, verdict):
    def script():
        net, optimizer = parts(kind=torch.optim.Adam)
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: share * min(step / 4, (12 - step) / 8))
        train(net, optimizer, after_step=scheduler.step)
        torch.save(optimizer.state_dict(), "out/optimizer.pt")

    report = lab.record(script, {"lr": 0.01})
    assert (pairs(report, "lr")["step_rate"], pairs(report, "lr")["optimizer_rate"]) == (verdict, verdict)
    assert "lr" not in never_reached(report)


def test_a_trainer_that_is_stopped_inside_its_warmup_confirms_no_peak(bench):
    class Stops(lab.transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 4

    def script():
        options = {"max_steps": 40, "warmup_steps": 10, "logging_steps": 1, "save_strategy": "epoch"}
        lab.finish(lab.trainer(parts={"callbacks": [Stops()]}, **options))

    assert "learning_rate" in never_reached(lab.record(script))
    shutil.rmtree("out/provenance")
    assert "learning_rate" in never_reached(asrun.verify("out"))


@pytest.mark.parametrize(
    ("asked", "factor", "verdict"),
    [
        ({"scale_lr": True}, 8, "confirmed"),
        ({"auto_scale_lr": {"enable": True, "base_batch_size": 32}}, 0.25, "confirmed"),
        ({"lr_scaling": "sqrt"}, math.sqrt(8), "confirmed"),
        ({"lr_scale": 3}, 3, "confirmed"),
        ({"scale_lr": True}, 5, "unobserved"),
        ({"scale_lr": False}, 8, "contradicted"),
        ({"lr_scale": 3}, 8, "contradicted"),
        ({}, 8, "contradicted"),
    ],
)
def test_a_rate_that_is_scaled_on_request(here, asked, factor, verdict):
    assert verdicts(lab.record(lambda: train(*parts(0.01 * factor)), {"lr": 0.01} | asked))["lr"] == verdict


@twin({"scale_lr": "rate_scaled"}, {"lr": 0.01, "scale_lr": True}, ranks=2)
def test_a_rate_that_is_not_scaled_by_the_ranks(broken):
    torch.distributed.init_process_group("gloo")
    net, optimizer = parts(0.01 if broken else 0.16)
    torch.manual_seed(torch.distributed.get_rank())
    train(torch.nn.parallel.DistributedDataParallel(net), optimizer)
