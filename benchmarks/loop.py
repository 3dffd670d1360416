"""What the recorder costs where steps are shortest: 4,000 steps of a two-layer network with a DataLoader.

    python benchmarks/loop.py    needs torch

The times are CPU times on one thread, and the least of nine runs that take turns.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS, ROUNDS = 4000, 9


def train() -> None:
    import torch

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(net.parameters())
    data = torch.utils.data.TensorDataset(torch.randn(16 * 400, 32), torch.randint(10, (16 * 400,)))
    loader = torch.utils.data.DataLoader(data, 16, shuffle=True)
    times = [time.process_time()]
    for _ in range(STEPS // len(loader)):
        for inputs, labels in loader:
            torch.nn.functional.cross_entropy(net(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        times.append(time.process_time())
    print(times[-1] - times[0], (times[-1] - times[1]) / (STEPS - len(loader)))
    Path("out").mkdir(exist_ok=True)
    torch.save(net.state_dict(), "out/model.pt")


def timed(*recorder: str) -> tuple[float, ...]:
    """Of the loop, of a step after the first epoch, and of the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [*recorder, sys.executable, os.path.abspath(__file__), "train"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
        whole = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        return *map(float, done.stdout.split()), whole


def main() -> None:
    rounds = [(*timed(), *timed(sys.executable, "-m", "asrun", "run", "--")) for _ in range(ROUNDS)]
    loop, step, whole, recorded_loop, recorded_step, recorded_whole = map(min, zip(*rounds, strict=True))
    print(f"the loop: {loop:.2f} s plain, {recorded_loop:.2f} s recorded, {recorded_loop / loop:.2f} times")
    print(f"a step after the first epoch: {step * 1e6:.0f} µs plain, {recorded_step * 1e6:.0f} µs recorded")
    print(f"start-up and the seal: {recorded_whole - whole - (recorded_loop - loop):.2f} s more")


if __name__ == "__main__":
    train() if sys.argv[1:] == ["train"] else main()
