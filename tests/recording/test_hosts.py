"""The flags of a program that runs the user's code, such as a notebook's kernel, are not the user's."""

import json
import os
import shutil
import sys

import pytest

from runs import MANIFEST, call

HOST = """
import argparse, runpy, sys, types
parser = argparse.ArgumentParser()
parser.add_argument("--node-port")
parser.parse_known_args()
if "--replace-main" in sys.argv:
    sys.modules["__main__"] = types.ModuleType("__main__")
exec(compile(open("job.py").read(), "job.py", "exec"), {"__name__": "job"})
"""
JOB = """
import argparse, json, asrun
asrun.auto()
parser = argparse.ArgumentParser()
parser.add_argument("-f")
parser.add_argument("--lr", type=float)
parser.parse_known_args()
parser.parse_args(["--lr", "0.5"])
from asrun.capture import requests
json.dump(sorted(requests.typed()), open("typed.json", "w"))
"""


@pytest.mark.parametrize("recorder", [[], [*MANIFEST, "run", "--"]], ids=["auto", "run"])
@pytest.mark.parametrize(
    "command",
    [
        "site-packages/ray/_private/workers/default_worker.py",
        "{here}/target/ray/_private/workers/default_worker.py",
        "-m ipykernel_launcher --replace-main",
    ],
)
def test_a_hosts_flags_and_the_files_that_they_name_are_no_settings(here, recorder, command):
    for path in ("ray/_private/workers/default_worker.py", "ipykernel_launcher.py"):
        (here / "site-packages" / path).parent.mkdir(parents=True, exist_ok=True)
        (here / "site-packages" / path).write_text(HOST)
    shutil.copytree(here / "site-packages/ray", here / "target/ray")
    (here / "target/ray/__init__.py").touch()
    (here / "target/ray-2.dist-info").mkdir()
    (here / "target/ray-2.dist-info/RECORD").write_text("ray/__init__.py,,\n")
    (here / "job.py").write_text(JOB)
    (here / "kernel.yaml").write_text("shell_port: 1\n")
    words = [*command.format(here=here).split(), "--node-port=1", "-f", "kernel.yaml", "--worker-index", "2"]
    path = os.pathsep.join([str(here / "site-packages"), str(here / "target")])
    call(here, *recorder, sys.executable, *words, env={"PYTHONPATH": path})
    assert json.loads((here / "typed.json").read_text()) == ["lr"]
