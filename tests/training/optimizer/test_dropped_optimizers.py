"""An optimizer that Python puts where a dropped one lay is still another optimizer."""

import gc

import pytest

torch = pytest.importorskip("torch")

import lab
from small_loop import parts, save, train
from torch.nn.utils import clip_grad_norm_

from runs import errors, published


def made_at(address):
    """Returns an SGD that is not yet initialised, and lies at this address."""
    elsewhere = []
    while id(made := object.__new__(torch.optim.SGD)) != address:
        elsewhere.append(made)
        assert len(elsewhere) < 10**6, "the first optimizer was not freed"
    return made


def two_phases(rates=(0.01, 0.01), limits=(None, None), idle_scheduler=False):
    """Trains the head, drops its optimizer, and then trains the whole model."""
    net, _ = parts()

    def phase(optimizer, limit):
        train(net, optimizer, before_step=limit and (lambda: clip_grad_norm_(net.parameters(), limit)))

    net[0].requires_grad_(False)
    first = torch.optim.SGD(net[1].parameters(), rates[0])
    scheduler = idle_scheduler and torch.optim.lr_scheduler.StepLR(first, 1)
    phase(first, limits[0])
    address = id(first)
    del first, scheduler
    gc.collect()
    second = made_at(address)
    net.requires_grad_(True)
    second.__init__(net.parameters(), rates[1])
    phase(second, limits[1])


@pytest.mark.parametrize(("limit", "blamed"), [(1e-3, []), (None, [("clipping", "clip_grad")])])
def test_a_limit_may_be_for_the_second_phase(here, limit, blamed):
    assert errors(lab.record(lambda: two_phases(limits=(None, limit)), {"clip_grad": 1e-3})) == blamed


def test_the_first_phases_learning_rate_stays_in_the_record(here):
    lab.record(lambda: two_phases(rates=(0.1, 0.01)))
    assert sorted(high for _, _, high in published("probe.rates")[-1]["groups"]) == [0.01, 0.1]


def test_both_optimizers_and_the_first_ones_scheduler_are_counted(here):
    lab.record(lambda: two_phases(idle_scheduler=True))
    (ending,) = published("probe.ending")
    assert (ending["optimizers"], ending["schedulers_stepped"]) == (2, [False])


@pytest.mark.parametrize(("peak", "blamed"), [(0.01, []), (0.005, [("step_rate", "lr")])])
def test_the_peak_is_kept_where_each_step_has_its_own_optimizer(here, peak, blamed):
    def script():
        net, optimizer = parts()
        for step in range(1, 800):
            net.zero_grad()
            net(torch.randn(4, 6)).square().mean().backward()
            address = id(optimizer)
            del optimizer
            optimizer = made_at(address)
            optimizer.__init__(net.parameters(), peak * min(step, 800 - step) / 400)
            optimizer.step()
        save(net)

    assert errors(lab.record(script, {"lr": 0.01})) == blamed
