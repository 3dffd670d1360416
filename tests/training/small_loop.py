"""A loop over a linear model that takes milliseconds, for tests of schedules and steps."""

from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

STEPS = 4
"""In an epoch."""


def parts(rate=0.01, kind=torch.optim.SGD, **options):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 3))
    return net, kind(net.parameters(), rate, **options)


def batches(rows=8 * STEPS):
    return DataLoader(TensorDataset(torch.randn(rows, 6), torch.arange(rows) % 3), 8, shuffle=True)


def train(net, optimizer, epochs=3, rate_at=None, before_step=None, after_step=None, after_epoch=None):
    """`rate_at` gives the learning rate from the number of steps that are done."""
    loader, done = batches(), 0
    for _ in range(epochs):
        for inputs, labels in loader:
            for group in optimizer.param_groups if rate_at else ():
                group["lr"] = rate_at(done) * group.get("lr_scale", 1)
            cross_entropy(net(inputs), labels).backward()
            if before_step:
                before_step()
            optimizer.step()
            optimizer.zero_grad()
            done += 1
            if after_step:
                after_step()
        if after_epoch:
            after_epoch()
    save(net)


def save(net):
    Path("out").mkdir(exist_ok=True)
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        torch.save(net.state_dict(), "out/model.pt")
