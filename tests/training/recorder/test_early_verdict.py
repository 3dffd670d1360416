"""What is printed while a training runs is what the finished run is blamed for, and nothing else."""

import math

import pytest

torch = pytest.importorskip("torch")

import lab
from small_loop import STEPS, parts, train

from runs import errors, manifest, verdicts


def early(capfd):
    return [line for line in capfd.readouterr().err.splitlines() if line.startswith("asrun: contradicted")]


def warm_epoch():
    train(*parts(1e-4), rate_at=lambda step: 0.01 if step >= STEPS else 1e-4)


def head_first():
    net, _ = parts()
    net[0].requires_grad_(False)
    train(net, torch.optim.Adam(net[1].parameters(), 0.1), 1)
    net.requires_grad_(True)
    train(net, torch.optim.SGD(net.parameters(), 0.01, momentum=0.9))


def second_optimizer_waits():
    net, main = parts(momentum=0.9)
    train(net, torch.optim.Adam(net.parameters(), 0.1), 1)
    train(net, main)


@pytest.mark.parametrize(
    ("script", "config"),
    [
        (warm_epoch, {"lr": 0.01, "min_lr": 1e-3}),
        (head_first, {"lr": 0.01, "opt": "sgd"}),
        (second_optimizer_waits, {"lr": 0.01, "opt": "sgd"}),
    ],
)
def test_nothing_is_printed_that_later_steps_clear(here, capfd, script, config):
    assert errors(lab.record(script, config)) == []
    assert early(capfd) == []


@pytest.mark.parametrize(
    ("config", "check"),
    [({"lr": 1e-3}, "step_rate"), ({"opt": "adamw"}, "step_optimizer"), ({"clip_grad": 1e-3}, "clipping")],
)
def test_a_fault_that_is_final_is_printed(here, capfd, config, check):
    assert errors(lab.record(lambda: train(*parts()), config)) == [(check, *config)]
    (line,) = early(capfd)
    assert line.endswith(f"[{check}]")


def test_a_rate_that_stays_too_low_is_blamed_at_the_end(here, capfd):
    assert errors(lab.record(lambda: train(*parts()), {"lr": 0.1})) == [("step_rate", "lr")]
    assert early(capfd) == []


def clips_until(last_step, epochs):
    net, optimizer = parts()
    steps = iter(range(1, STEPS * epochs + 1))

    def clip():
        if next(steps) <= last_step:
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1e-3)

    train(net, optimizer, epochs, before_step=clip)


@pytest.fixture
def no_hurry(monkeypatch):
    """Takes the clock out of it: the run is judged after every sampled step."""
    monkeypatch.setattr("asrun.instrument.early_verdict._MORE_TO_FAIL_FAST", math.inf)


def test_a_late_fault_stops_the_run_soon_after_it_shows(here, capfd, no_hurry):
    report = lab.record(lambda: clips_until(450, 10_000), {"clip_grad": 1e-3}, status=1, fail_fast=True)
    (line,) = early(capfd)
    assert line.startswith("asrun: contradicted after step 501: clip_grad")
    assert ("clipping", "clip_grad") in errors(report)


def with_a_frozen_part(unfreezes_at):
    net, optimizer = parts()
    net[0].requires_grad_(False)
    steps = iter(range(1, 10**6))

    def clip():
        torch.nn.utils.clip_grad_norm_(net[1].parameters(), 1e-3)
        if next(steps) == unfreezes_at:
            net[0].requires_grad_(True)

    train(net, optimizer, 60, before_step=clip)


def test_a_limit_that_held_until_a_part_was_unfrozen_stops_the_run(here, capfd, no_hurry):
    lab.record(lambda: with_a_frozen_part(80), {"clip_grad": 1e-3}, status=1, fail_fast=True)
    (line,) = early(capfd)
    assert line.startswith("asrun: contradicted after step 101: clip_grad")
    assert "3 errors: clip_grad, unsealed" in manifest("verify", "out", "--format=markdown").stdout


def test_a_first_phase_that_is_not_clipped_is_not_stopped(here, capfd, no_hurry):
    def script():
        net, _ = parts()
        net[0].requires_grad_(False)
        train(net, torch.optim.SGD(net[1].parameters(), 0.01), 30)
        net[0].requires_grad_(True)
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        train(net, optimizer, 30, before_step=lambda: torch.nn.utils.clip_grad_norm_(net.parameters(), 1e-3))

    assert errors(lab.record(script, {"clip_grad": 1e-3}, fail_fast=True)) == []
    assert early(capfd) == []


def test_a_stopped_run_is_not_blamed_for_what_the_stop_cut_short(here):
    config = {"clip_grad": 1e-3, "max_steps": 2 * STEPS}
    report = lab.record(lambda: clips_until(0, 2), config, status=1, fail_fast=True)
    assert [code for code, _ in errors(report)] == ["clipping", "unsealed", "launch-failed"]
    assert verdicts(report)["max_steps"] == "unobserved"
    (failure,) = (each.message for each in report.findings if each.code == "launch-failed")
    assert failure.startswith("--fail-fast stopped launch") and failure.endswith("after step 3")
    (advice,) = (each.next_step for each in report.findings if each.code == "unsealed")
    assert advice.startswith("Fix what ended the command")


@pytest.mark.parametrize("optim", ["adamw_torch", "schedule_free_adamw"])
def test_an_ignored_warmup_has_one_code_during_the_run_and_after_it(bench, capfd, optim):
    if is_healthy := optim != "adamw_torch":
        pytest.importorskip("schedulefree")
    arguments = {"optim": optim, "lr_scheduler_type": "constant", "warmup_steps": 2}
    report = lab.record(lambda: lab.finish(lab.trainer(**arguments)), arguments)
    assert errors(report) == [("warmup_possible", "warmup_steps")] * (not is_healthy)
    assert [line.split()[-1] for line in early(capfd)] == ["[warmup_possible]"] * (not is_healthy)


def test_a_long_healthy_run_is_not_stopped(here, capfd, no_hurry):
    report = lab.record(lambda: clips_until(math.inf, 80), {"clip_grad": 1e-3}, fail_fast=True)
    assert (verdicts(report)["clip_grad"], early(capfd)) == ("confirmed", [])


def test_without_fail_fast_a_late_fault_is_printed_once(here, capfd, no_hurry, monkeypatch):
    monkeypatch.setattr("asrun.instrument.early_verdict._SHARE_OF_THE_TIME", 1)
    report = lab.record(lambda: clips_until(70, 110), {"clip_grad": 1e-3})
    (line,) = early(capfd)
    assert "after step 101" in line
    assert errors(report) == [("clipping", "clip_grad")]


def test_a_search_for_the_learning_rate_is_not_stopped(here, capfd, no_hurry):
    def script():
        net, search = parts(1e-6)
        train(net, search, 30, rate_at=lambda step: 1e-6 * 1.11**step)
        train(net, torch.optim.SGD(net.parameters(), 0.01), 30)

    assert errors(lab.record(script, {"lr": 0.01}, fail_fast=True)) == []
    assert early(capfd) == []


@pytest.mark.parametrize("diverges", [True, False], ids=["diverges", "skips one bad batch"])
def test_weights_that_become_nan_stop_a_trainer(bench, capfd, no_hurry, diverges):
    class Unlucky(lab.transformers.Trainer):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            if self.state.global_step == 11 and not diverges:
                model.zero_grad()
            return loss

        def compute_loss(self, *args, **options):
            loss = super().compute_loss(*args, **options)
            return loss * math.nan if self.state.global_step == 11 else loss

    def script():
        lab.finish(lab.trainer(kind=Unlucky, max_steps=36))

    report = lab.record(script, status=int(diverges), fail_fast=True)
    assert (("loss_finite", "loss") in errors(report)) == diverges
    said = "after step 33: loss: 22 of 33 losses were NaN or infinite, and the weights became NaN"
    assert early(capfd) == [f"asrun: contradicted {said} [loss_finite]"] * diverges
