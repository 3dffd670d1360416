"""Builds the directories that the benchmarks verify. Each is recorded and sealed by asrun itself."""

import json
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import asrun
from asrun import checks
from asrun.recorder.journal import Journal

MIB = 1 << 20


def sealed(folder: Path, fill: Callable[[Path], None]) -> None:
    folder.mkdir(parents=True)
    run = asrun.start(folder)
    run.configure("rows", 4096, checks.json_value("encode_report.json", "/rows"))
    (folder / "encode_report.json").write_text('{"rows": 4096}')
    fill(folder)
    run.save(check=True)


def weights(folder: Path, files: int, size: int, suffix: str = "safetensors") -> None:
    """Write shards of bfloat16 tensors of 16 MiB. Under another suffix they are hashed and not scanned."""
    each, generator, shards = 16 * MIB, np.random.default_rng(0), {}
    values = (generator.normal(0, 0.02, each // 2).astype("<f4").view("<u4") >> 16).astype("<u2")
    for index in range(files):
        name = "model" if files == 1 else f"model-{index + 1:05}-of-{files:05}"
        header = {
            f"layers.{index}.{n}.weight": {
                "dtype": "BF16",
                "shape": [each // 2],
                "data_offsets": [at, at + each],
            }
            for n, at in enumerate(range(0, size, each))
        }
        shards |= dict.fromkeys(header, f"{name}.{suffix}")
        text = json.dumps(header).encode()
        with open(folder / f"{name}.{suffix}", "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _ in header:
                file.write(np.roll(values, generator.integers(each)).tobytes())
    if files > 1:
        (folder / f"model.{suffix}.index.json").write_text(json.dumps({"weight_map": shards}))


def small_files(folder: Path, count: int) -> None:
    for index in range(count):
        path = folder / f"data/{index // 500:03}/{index:06}.dat"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(4096))


def steps(folder: Path, total: int, ranks: int) -> None:
    """Write the evidence file of each rank in turn, from this one process. The step times are made up."""
    folder.mkdir(parents=True)
    os.environ |= {"RANK": "0", "WORLD_SIZE": str(ranks)}
    run = asrun.start(folder)
    run.configure("attention", "flex_attention", checks.step_time(p50_below=2.0))
    for rank in range(ranks):
        os.environ["RANK"] = str(rank)
        log = Journal(run._log.spool_folder) if rank else run._log
        for _ in range(-(-total // ranks)):
            log.end_step(random.uniform(0.9, 1.1), random.randint(256, 4096))
        if rank:
            log.close()
    run.save(check=True)


TREES: dict[str, Callable[[Path], None]] = {
    "shards": lambda at: sealed(at, lambda folder: weights(folder, 4, 512 * MIB)),
    "single": lambda at: sealed(at, lambda folder: weights(folder, 1, 2048 * MIB)),
    "unscanned": lambda at: sealed(at, lambda folder: weights(folder, 1, 2048 * MIB, "raw")),
    "files": lambda at: sealed(at, lambda folder: small_files(folder, 20_000)),
    "tenth-of-files": lambda at: sealed(at, lambda folder: small_files(folder, 2_000)),
    "steps": lambda at: steps(at, 1_000_000, 1),
    "tenth-of-steps": lambda at: steps(at, 100_000, 1),
    "ranks": lambda at: steps(at, 1_000_000, 512),
}

if __name__ == "__main__":
    TREES[sys.argv[1]](Path(sys.argv[2]))
