"""A worker that its driver kills has died only if its training was not over."""

import pytest

pytest.importorskip("torch")

import multiprocessing
import os
import threading
from contextlib import suppress

import lab
import torch

from runs import errors, unconfirmed

pytestmark = pytest.mark.slow


def epoch(net, optimizer):
    for batch in torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4):
        net(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def save(net):
    os.makedirs("out", exist_ok=True)
    torch.save(net.state_dict(), "out/model.pt")


def train(after_second_epoch=lambda: None):
    net = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for number in range(3):
        epoch(net, optimizer)
        save(net)
        if number == 1:
            after_second_epoch()


def returns(wait):
    train()
    wait()


def returns_in_a_thread(wait):
    (thread := threading.Thread(target=train)).start()
    thread.join()
    wait()


def saves_after_its_loop(wait):
    while True:
        net = torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(3):
            epoch(net, optimizer)
        save(net)
        wait()


def ends_its_trainer(wait):
    lab.finish(lab.trainer(data=lab.rows(4), num_train_epochs=3, max_steps=-1))
    wait()


def is_at_a_checkpoint(wait):
    train(wait)


def has_raised(wait):
    with suppress(ZeroDivisionError):
        train(lambda: 1 / 0)
    wait()


def goes_on_after_its_save(wait):
    net = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    epoch(net, optimizer)
    save(net)
    epoch(net, optimizer)
    wait()


def killed(worker):
    def drive():
        ours, theirs = multiprocessing.Pipe()
        wait = lambda: (theirs.send(None), theirs.recv())  # noqa: E731
        (process := multiprocessing.get_context("fork").Process(target=worker, args=[wait])).start()
        theirs.close()
        ours.recv()
        process.kill()
        process.join()

    return lab.record(drive, {"epochs": 3})


@pytest.mark.parametrize("worker", [returns, returns_in_a_thread, saves_after_its_loop, ends_its_trainer])
def test_a_worker_that_had_finished(bench, worker):
    report = killed(worker)
    assert (errors(report), unconfirmed(report, ["epochs", "weights"])) == ([], {})


@pytest.mark.parametrize("worker", [is_at_a_checkpoint, has_raised, goes_on_after_its_save])
def test_a_worker_that_had_not(bench, worker):
    assert "training-died" in [code for code, _ in errors(killed(worker))]
