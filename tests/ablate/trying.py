"""Runs `manifest ablate` on a script, as a user would."""

import json
import sys
import textwrap
from pathlib import Path

from runs import MANIFEST, call

LOOP = """
import torch

def train(weight=1.0, steps=8, noise=lambda: 0.0):
    net = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(steps):
        (net(torch.randn(8, 4) + noise()).square().mean() * weight).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net
"""


def write(folder, source, name="train.py"):
    Path(folder, name).write_text(LOOP + textwrap.dedent(source))


def ablate(folder, words, *options, status=0, launcher=(sys.executable,), **more):
    """The report as JSON, with what was said on the way."""
    command = [*MANIFEST, "ablate", "--format=json", *options, "--", *launcher, *words.split()]
    done = call(folder, *command, status=status, **more)
    return json.loads(done.stdout) | {"said": done.stderr}


def record(folder, words):
    return call(folder, *MANIFEST, "run", "--dir=out", "--", sys.executable, *words.split())


def verdicts(report):
    return {field["name"]: field["verdict"] for field in report["fields"] if field["origin"] != "default"}


def files_of(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and ".asrun" not in path.parts)
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}
