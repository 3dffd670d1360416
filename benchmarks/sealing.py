"""Measures what the exact comparison of a 2 GiB training costs, in CPU time, beside a bare SHA-256.

It needs torch, 2 GiB in the temporary folder and 5 GiB of memory.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from installed import compile_sources

GOAL_RATIO, GOAL_MB = 3.0, 300
ROUNDS = 3
USAGE = """
import atexit, json, resource, sys
def note_usage():
    used = resource.getrusage(resource.RUSAGE_SELF)
    with open(NAME + ".json", "w") as file:
        json.dump([used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6, used.ru_utime], file)
atexit.register(note_usage)
"""
TRAINING = """
import os, torch
from safetensors.torch import save_file
model = torch.nn.Linear(64, 64, dtype=torch.bfloat16)
values = torch.randn(2048, 4096, dtype=torch.bfloat16) / 50
for index in range(128):
    model.register_parameter(f"frozen_{index}", torch.nn.Parameter(values.roll(index, 0), False))
optimizer = torch.optim.AdamW([model.weight, model.bias], lr=0.01)
for _ in range(5):
    model(torch.randn(8, 64, dtype=torch.bfloat16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
os.makedirs("out", exist_ok=True)
save_file(model.state_dict(), "out/model.safetensors")
del model, optimizer  # The last checksums are then taken before this process notes its usage.
"""
COMMAND = """
from importlib.metadata import entry_points
(command,) = entry_points(group="console_scripts", name="manifest")
command.load()()
"""
BARE = """
import hashlib
with open("out/model.safetensors", "rb", buffering=0) as file:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(1 << 19))
    while count := file.readinto(buffer):
        digest.update(buffer[:count])
"""


class Usage(NamedTuple):
    seconds: float
    megabytes: float
    user_seconds: float
    """The time outside the kernel. That inside it varies by seconds when 2 GiB is allocated and written."""


def written(name: str, code: str) -> str:
    """Write a script that notes its own usage, apart from that of its children."""
    Path(f"{name}.py").write_text(f"NAME = {name!r}{USAGE}{code}")
    return f"{name}.py"


def usage_of(name: str) -> Usage:
    return Usage(*json.loads(Path(f"{name}.json").read_text()))


def run(*arguments: str) -> bytes:
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True).stdout


def one_round() -> dict[str, Usage]:
    training, command = written("training", TRAINING), written("command", COMMAND)
    run(training)
    plain = usage_of("training")
    os.remove("out/model.safetensors")
    run(command, "run", "--", sys.executable, training)
    recorded, sealing = usage_of("training"), usage_of("command")
    run(written("bare", BARE))
    bare = usage_of("bare")
    report = json.loads(run(command, "verify", "out", "--format", "json"))
    if not any(each["name"] == "weights" and each["verdict"] == "confirmed" for each in report["fields"]):
        sys.exit("the weights were not confirmed")
    added = recorded.user_seconds - plain.user_seconds
    return {
        "A bare SHA-256": bare,
        f"Sealing (goal: {GOAL_RATIO:g} times, {GOAL_MB} MB)": sealing,
        "Verifying": usage_of("command"),
        "Added to the training process, on the host": Usage(
            added, recorded.megabytes - plain.megabytes, added
        ),
    }


def main() -> None:
    compile_sources()
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            rounds.append(one_round())
    rows = {
        name: Usage(*map(median, zip(*(each[name] for each in rounds), strict=True))) for name in rounds[0]
    }
    bare = next(iter(rows.values()))
    print("| 2 GiB of bfloat16 | CPU time | Times the hash | Peak memory |\n|---|---|---|---|")
    for name, (seconds, megabytes, _) in rows.items():
        print(f"| {name} | {seconds:.2f} s | {seconds / bare.seconds:.2f} | {megabytes:.0f} MB |")


if __name__ == "__main__":
    main()
