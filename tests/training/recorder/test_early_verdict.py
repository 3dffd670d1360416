"""What is printed after the first steps is what the finished run is blamed for, and nothing else."""

import pytest

torch = pytest.importorskip("torch")

import lab
from small_loop import STEPS, parts, train

from runs import errors


def early(capfd):
    return [line for line in capfd.readouterr().err.splitlines() if "in the first steps" in line]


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
