"""The command line of processes that another one starts or hosts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from asrun.capture.command_line import words

SCRIPT = """
import argparse, json, multiprocessing, sys

def report():
    from asrun.capture.typed import user_set_requests
    print(json.dumps({each.name: each.value for each in user_set_requests()}))

if __name__ == "__main__":
    if "-r" in sys.argv:
        parser = argparse.ArgumentParser()
        parser.add_argument("-r", dest="lr", type=float)
        parser.parse_known_args()
        rank = multiprocessing.get_context("spawn").Process(target=report)
        rank.start()
        rank.join()
    else:
        report()
"""
LIBRARY = f"""#!{sys.executable}
import subprocess, sys
subprocess.run([sys.executable, "-m", "stack.script", *sys.argv[2:], "--shard=False"])
"""


@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, "stack/script.py", "-r", "0.1", "c.yaml"],
        [sys.executable, "-m", "cProfile", "-o", "profile", "stack/script.py", "--lr=0.1", "c.yaml"],
        ["./stack-cli", "train", "c.yaml", "--lr", "0.1"],
    ],
    ids=["a spawned rank", "under a profiler", "started by a library"],
)
def test_only_the_user_s_words_are_fields(tmp_path, command):
    files = {"stack/script.py": SCRIPT, "stack/__init__.py": "", "stack-cli": LIBRARY}
    (tmp_path / "stack").mkdir()
    for name, text in (files | {"c.yaml": "_base_: b.yaml\nwidth: 3", "b.yaml": "width: 1\nn: 2"}).items():
        Path(tmp_path, name).write_text(text)
    (tmp_path / "stack-cli").chmod(0o755)
    done = subprocess.run(
        [sys.executable, "-m", "asrun", "run", "--", *command], cwd=tmp_path, capture_output=True, check=True
    )
    assert json.loads(done.stdout) == {"lr": 0.1, "width": 3, "n": 2, "_base_": "b.yaml"}


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("--betas 0.9 0.95 --shift -1 -v", {"betas": [0.9, 0.95], "shift": -1, "v": True}),
        (
            "--no-cuda --optim.no-nesterov --no-cache=1",
            {"cuda": False, "optim.nesterov": False, "no_cache": 1},
        ),
        (
            "--debug ++a.b=null tags=[x,y] name=007",
            {"debug": True, "a.b": None, "tags": ["x", "y"], "name": "007"},
        ),
        ("--optim sgd data/ SOLVER.LR 1e-3", {"optim": "sgd", None: "data/", "SOLVER.LR": 1e-3}),
        ("--set train --opts a.b 1 --seed 2", {"set": "train", "a.b": 1, "seed": 2}),
    ],
)
def test_words_that_no_parser_explains(line, values):
    assert {each.name: each.value for each in words.read(line.split())} == values
