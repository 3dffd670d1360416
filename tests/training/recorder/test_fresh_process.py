"""What differs when asrun is there before torch, as under `manifest run`: it notes modules as they are built,
and hides its hooks from Dynamo only once something is compiled."""

import pytest

pytest.importorskip("torch")

import json
import sys
from pathlib import Path

from runs import MANIFEST, call, python

pytestmark = pytest.mark.slow
COMPILES = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))

    def forward(self, inputs):
        return self.layers[1:](nn.Tanh()(nn.ReLU()(self.layers[0](inputs))))

def step(inputs):
    net(inputs).square().mean().backward()
    nn.Identity()(inputs)
    optimizer.step()
    optimizer.zero_grad()

torch.manual_seed(0)
net = Net()
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for done in range(90):
    if done == 70:
        print(torch.compile(net, backend="eager", fullgraph=True)(torch.ones(4)).item())
        step = torch.compile(step, backend="eager")
    step(torch.randn(2, 4))
counters = torch._dynamo.utils.counters
print(net.layers[0].weight.sum().item(), counters["stats"]["unique_graphs"])
torch.save(net.state_dict(), "out/model.pt")
"""

RESTORES = """
import copy, sys, torch
from torch import nn

class Restoring(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

    def __setstate__(self, state):
        vars(self).update(state)

net = copy.deepcopy(Restoring() if sys.argv[1] == "restores" else nn.ModuleDict(Restoring()._modules))
teacher = copy.deepcopy(net) if sys.argv[1] == "teacher" else None
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for _ in range(4):
    net.head(net.body(torch.randn(2, 4))).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save(net.state_dict(), "out/model.pt")
"""


def recorded(here, source, *words):
    Path("train.py").write_text(source)
    Path("out").mkdir(exist_ok=True)
    done = call(here, *MANIFEST, "run", "--dir", "out", sys.executable, "train.py", *words)
    rows = [
        json.loads(line) for file in Path("out").rglob("*.jsonl") for line in file.read_text().splitlines()
    ]
    return done, rows


def test_a_step_that_is_compiled_late_is_neither_changed_nor_missed(here):
    done, rows = recorded(here, COMPILES)
    assert done.stdout == python(here, "train.py").stdout
    assert [row[1] for row in rows if row[0] == "s"] == list(range(1, 91))
    assert not [row for row in rows if row[0] == "trouble"]


def test_a_plain_loops_model_is_found_without_a_search_of_the_process(here):
    done, _ = recorded(here, "import gc; gc.get_objects = print\n" + RESTORES, "alone")
    assert done.stdout == ""


@pytest.mark.parametrize("kind", ["alone", "teacher", "restores"])
def test_copied_modules_are_found(here, kind):
    _, rows = recorded(here, RESTORES, kind)
    names = {row[1]: row[2] for row in rows if row[0] == "site"}
    seen = {names[row[1]]: row[2] for row in rows if row[0] == "o"}
    assert list(seen["probe.weight_trail"]["values"]) == ["body.weight", "head.weight"]
    assert seen["probe.frozen_state"].get("elsewhere", False) == (kind == "teacher")
