"""Measures how a record grows along a chain: of steps that each save the model again, and of evaluations."""

import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import asrun

TENSORS = 3000
STEPS = int(sys.argv[1]) if sys.argv[1:] else 20
ENVIRONMENT = dict(os.environ)
"""As it is before the first run adds its own variable."""


def record_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in (folder / "provenance").rglob("*") if path.is_file())


def first_run(folder: Path) -> None:
    folder.mkdir()
    run, values = asrun.start(folder), np.random.default_rng(0)
    run.configure("examples", 8, asrun.checks.count())
    asrun.observe("examples", 8)
    names = (f"model.layers.{number // 10}.part_{number % 10}.weight" for number in range(TENSORS))
    save_file(
        {name: values.normal(size=(32, 32)).astype("f4") for name in names}, folder / "model.safetensors"
    )
    run.save()


def step(output: Path, *command: str) -> None:
    output.mkdir(exist_ok=True)
    words = [sys.executable, "-m", "asrun", "run", "--dir", output.name, "--", *command]
    subprocess.run(words, cwd=output.parent, check=True, capture_output=True, env=ENVIRONMENT)


def report(what: str, first: int, last: int) -> None:
    growth = (last - first) / STEPS
    print(
        f"{what}: {first / 1e3:,.0f} kB, and {last / 1e3:,.0f} kB after {STEPS} ({growth / 1e3:,.1f} kB each)"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folders = [Path(temporary, f"step-{number}") for number in range(STEPS + 1)]
        first_run(folders[0])
        for source, output in pairwise(folders):
            step(output, "cp", f"{source.name}/model.safetensors", output.name)
        report("copies", record_size(folders[0]), record_size(folders[-1]))

        results, model, sizes = Path(temporary, "results"), f"{folders[1].name}/model.safetensors", []
        for number in range(STEPS + 1):
            step(results, "dd", f"if={model}", f"of=results/{number}.txt", "count=1")
            sizes.append(record_size(results))
        report("evaluations into one folder", sizes[0], sizes[-1])


if __name__ == "__main__":
    main()
