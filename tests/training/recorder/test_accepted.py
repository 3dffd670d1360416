"""`--fail-fast` on a real command: with a finding that the policy accepts, and with no output directory."""

import json
import re
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

from runs import MANIFEST, call, repository

SCRIPT = """
import argparse, os, tempfile, torch
parser = argparse.ArgumentParser()
parser.add_argument("--momentum", type=float)
parser.add_argument("--weight_decay", type=float)
arguments, out = parser.parse_args(), os.path.abspath("out")
os.chdir(tempfile.gettempdir())
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.01, arguments.momentum / 2, 0, arguments.weight_decay / 2)
for step in range(12):
    net(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
os.makedirs(out, exist_ok=True)
torch.save(net.state_dict(), out + "/model.pt")
"""
POLICY = '[[tool.asrun.acknowledge]]\ncode = "step_option"\nfield = "weight_decay"\nreason = "meant"\n'


def test_the_early_verdict_leaves_out_an_accepted_fault_wherever_the_script_goes(here):
    Path("pyproject.toml").write_text(POLICY)
    repository(here, train=SCRIPT)
    command = [*MANIFEST, "run", "--dir", "out", "--fail-fast", sys.executable, "train.py"]
    printed = call(here, *command, "--momentum=0.8", "--weight_decay=0.1", status=1).stderr
    assert re.findall(r"contradicted in the first steps: (\w+)", printed) == ["momentum"]


def test_a_stop_before_any_save_exits_1_and_reports_the_fault(here):
    repository(here, train=SCRIPT)
    wrapper = f"{sys.executable} train.py --momentum=0.8 --weight_decay=0 || kill $$"
    call(here, *MANIFEST, "run", "--fail-fast", "--report", "report.json", "sh", "-c", wrapper, status=1)
    report = json.loads(Path("report.json").read_text())
    blamed = [each["field"] for each in report["findings"] if each["verdict"] == "contradicted"]
    assert (report["status"], blamed) == ("fail", ["momentum"])
