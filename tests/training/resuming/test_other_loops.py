"""Resumes of loops that count steps, keep two networks, use pickle, or run on two ranks."""

import pytest

torch = pytest.importorskip("torch")

import functools
import itertools
import os
import pickle
from pathlib import Path

import lab
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from runs import errors

pytestmark = pytest.mark.slow


def two_networks(stop, loses):
    """It seeds nothing, has no DataLoader, computes its own learning rates, and saves with pickle."""
    nets = [torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, size)) for size in (6, 1)]
    optimizers = [torch.optim.RMSprop(net.parameters(), lr=0.01, momentum=0.5) for net in nets]
    names = ["generator", "critic", "first moments", "second moments"]
    parts, done = dict(zip(names, nets + optimizers, strict=True)), 0
    if not stop:
        saved = pickle.loads(Path("out/state.pkl").read_bytes())
        for name in parts.keys() - {loses}:
            parts[name].load_state_dict(saved[name])
        done = 10
    Path("out").mkdir(exist_ok=True)
    for step in range(done, stop or 20):
        for optimizer, sign in zip(optimizers, (1, -1), strict=True):
            optimizer.param_groups[0]["lr"] = 0.01 * min(1, (step + 1 - done * (loses == "warmup")) / 5)
            optimizer.zero_grad()
            (sign * nets[1](nets[0](torch.randn(4, 6))).tanh().mean()).backward()
            optimizer.step()
        if step == 9:
            Path("out/state.pkl").write_bytes(
                pickle.dumps({n: part.state_dict() for n, part in parts.items()})
            )
    if stop:
        raise RuntimeError("pre-empted")
    lab.save(*nets)


def two_ranks(stop, loses):
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    data, net = TensorDataset(torch.randn(64, 6)), torch.nn.Linear(6, 6)
    sampler, optimizer = DistributedSampler(data), torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    is_first, done = torch.distributed.get_rank() == 0, 0 if stop else 12
    if done and (is_first or loses != "on one rank"):
        optimizer.load_state_dict(torch.load("out/last.pt")["optimizer"])
    if done:
        net.load_state_dict(torch.load("out/last.pt")["model"])
    wrapped = torch.nn.parallel.DistributedDataParallel(net)

    def batches():
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from DataLoader(data, 4, sampler=sampler)

    for step, (batch,) in enumerate(itertools.islice(batches(), done, stop or 20), done + 1):
        wrapped(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 12 and is_first:
            os.makedirs("out", exist_ok=True)
            torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, "out/last.pt")
    torch.distributed.barrier()
    if stop:
        raise RuntimeError("pre-empted")
    if is_first:
        lab.save(net)


@pytest.mark.parametrize(
    ("script", "loses", "fields"),
    [
        (two_networks, None, ""),
        (two_networks, "critic", "resume.weights"),
        (two_networks, "second moments", "resume.optimizer"),
        (two_networks, "warmup", "resume.schedule"),
        (two_ranks, None, ""),
        (two_ranks, "on one rank", "resume.optimizer weights world_size"),
    ],
)
def test_a_resume(here, script, loses, fields):
    config, ranks = {"lr": 0.01, "max_steps": 20}, 1 + (script is two_ranks)
    lab.record(functools.partial(script, 14, None), config, ranks, status=1)
    report = lab.record(functools.partial(script, None, loses), config, ranks)
    assert (len(report.launches), {name for _, name in errors(report)}) == (2, set(fields.split()))
