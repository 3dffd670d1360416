"""Measures what the recorder costs on the shortest steps: 4,000 of a two-layer network with a DataLoader.

    python benchmarks/loop.py    needs torch, on Linux

The times are CPU times on one thread. A shared machine's speed drifts by more than the cost to be measured,
so a plain and a recorded process take turns on one core, 50 steps at a time.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

EPOCHS, STEPS, TURN, ROUNDS = 10, 400, 50, 15


def train() -> None:
    import torch

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(net.parameters())
    data = torch.utils.data.TensorDataset(torch.randn(16 * STEPS, 32), torch.randint(10, (16 * STEPS,)))
    loader = torch.utils.data.DataLoader(data, 16, shuffle=True)
    began = hand_over(time.process_time())
    for _ in range(EPOCHS):
        for step, (inputs, labels) in enumerate(loader, 1):
            torch.nn.functional.cross_entropy(net(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % TURN == 0:
                began = hand_over(began)
    Path("out").mkdir(exist_ok=True)
    torch.save(net.state_dict(), "out/model.pt")


def hand_over(began: float) -> float:
    """Print the time that this turn took, and wait for the next."""
    print(time.process_time() - began, flush=True)
    input()
    return time.process_time()


def start(folder: str, *recorder: str) -> subprocess.Popen[str]:
    command = [*recorder, sys.executable, os.path.abspath(__file__), "train"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(
        command, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True, **pipes
    )


def turn(process: subprocess.Popen[str]) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def finish(process: subprocess.Popen[str]) -> float:
    """Let the command end, and return its whole CPU time."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    process.communicate("\n")
    if process.returncode:
        sys.exit(f"{' '.join(process.args)} exited with status {process.returncode}")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def one_round() -> tuple[float, float, float]:
    """Time the plain loop, the recorded loop, and what recording adds outside the loop."""
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        both = [start(one), start(other, sys.executable, "-m", "asrun", "run", "--")]
        for process in both:
            process.stdout.readline()
        turns = [[*map(turn, both)] for _ in range(EPOCHS * STEPS // TURN)]
        plain, recorded = map(sum, zip(*turns, strict=True))
        plain_command, recorded_command = map(finish, both)
    return plain, recorded, (recorded_command - recorded) - (plain_command - plain)


def main() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rounds = [one_round() for _ in range(ROUNDS)]
    ratios = [recorded / plain for plain, recorded, _ in rounds]
    step = median(plain for plain, _, _ in rounds) / (EPOCHS * STEPS) * 1e6
    print(f"the loop: {median(ratios):.3f} times its plain time, from {min(ratios):.3f} to {max(ratios):.3f}")
    print(f"a step: {step:.0f} µs plain, and {step * (median(ratios) - 1):.0f} µs more")
    print(f"start-up and the seal: {median(outside for _, _, outside in rounds):.2f} s more")


if __name__ == "__main__":
    train() if sys.argv[1:] == ["train"] else main()
