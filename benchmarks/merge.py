"""Times the sealing of a merge under `manifest run`, beside a bare SHA-256 of the bytes that it must read.

The model is in bfloat16, with a LoRA adapter of rank 16 on every matrix. The merge is worked out beforehand,
so the recorded command only opens its inputs and puts the result in place, and the time is asrun's own.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from installed import compile_sources

SHAPE, RANK = (4096, 4096), 16
MOST_TIMES, MOST_MB = 3.0, 300
MERGE = """import os
for path in ("base/model.safetensors", "adapter/adapter_config.json", "adapter/adapter_model.safetensors"):
    open(path, "rb").close()
os.mkdir("merged")
os.rename("ready.tmp", "merged/model.safetensors")
open("merged/config.json", "w").write(open("base/config.json").read())
"""
HASH = """import hashlib
for path in ("base/model.safetensors", "adapter/adapter_model.safetensors", "merged/model.safetensors"):
    digest, file = hashlib.sha256(), open(path, "rb", buffering=0)
    while block := file.read(1 << 20):
        digest.update(block)
"""


def make(work: Path, matrices: int) -> None:
    """Write the base, the adapter and the merged weights, one matrix at a time."""
    import numpy as np
    from safetensors.numpy import save_file

    from asrun_verify.readers.tensors.elements import rounded

    chance, size, adapter = np.random.default_rng(0), 2 * SHAPE[0] * SHAPE[1], {}
    names = [f"model.layers.{index}.mlp.up_proj" for index in range(matrices)]
    entries = {
        f"{name}.weight": {
            "dtype": "BF16",
            "shape": SHAPE,
            "data_offsets": [index * size, (index + 1) * size],
        }
        for index, name in enumerate(names)
    }
    header = json.dumps(entries).encode()
    first = rounded(chance.standard_normal(SHAPE, np.float32) * np.float32(0.02), "BF16")
    for folder in ("base", "adapter"):
        (work / folder).mkdir()
    with open(work / "base/model.safetensors", "wb") as base, open(work / "ready.tmp", "wb") as merged:
        for file in (base, merged):
            file.write(len(header).to_bytes(8, "little") + header)
        for index, name in enumerate(names):
            down = chance.standard_normal((RANK, SHAPE[1]), np.float32) * np.float32(0.01)
            up = chance.standard_normal((SHAPE[0], RANK), np.float32) * np.float32(0.01)
            adapter |= {
                f"base_model.model.{name}.lora_{side}.weight": m for side, m in (("A", down), ("B", up))
            }
            weight = np.roll(first, index, axis=0)
            for file, values in ((base, weight), (merged, rounded(weight + 2 * up @ down, "BF16"))):
                file.write(values.view("<u2")[:, 1::2].tobytes())
    save_file(adapter, work / "adapter/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": ["up_proj"]}
    (work / "adapter/adapter_config.json").write_text(json.dumps(config))
    (work / "base/config.json").write_text(json.dumps({"model_type": "llama"}))


def fill_page_cache(work: Path) -> None:
    """Write the files out and read them once, so that the first command does not pay for the disk."""
    os.sync()
    for path in filter(Path.is_file, work.rglob("*")):
        with open(path, "rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def timed(work: Path, *command: str) -> tuple[float, float, float]:
    """Run a command, and return its seconds, its seconds of CPU and its peak memory in MB."""
    began = time.perf_counter()
    process = subprocess.Popen(command, cwd=work, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrices", type=int, default=64, help="of 32 MiB each")
    parser.add_argument("--make", type=Path, help="only write the files, into this folder")
    arguments = parser.parse_args()
    if arguments.make:
        make(arguments.make, arguments.matrices)
        return
    compile_sources()
    manifest = shutil.which("manifest") or "manifest"
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        # In a process of its own, because a child starts from its parent's peak memory.
        subprocess.run(
            [sys.executable, __file__, f"--matrices={arguments.matrices}", "--make", work], check=True
        )
        (work / "merge.py").write_text(MERGE)
        fill_page_cache(work)
        sealing = timed(work, manifest, "run", "--", sys.executable, "merge.py")
        bare = timed(work, sys.executable, "-c", HASH)
        report = subprocess.run(
            [manifest, "verify", "merged", "--format=json"], cwd=work, capture_output=True
        )
    if {field["name"]: field["verdict"] for field in json.loads(report.stdout)["fields"]}[
        "weights"
    ] != "confirmed":
        sys.exit("the merge was not confirmed")
    for name, (seconds, cpu, peak) in (("sealing", sealing), ("bare SHA-256", bare)):
        print(f"{name:14}{seconds:6.2f} s{cpu:7.2f} s of CPU{peak:6.0f} MB")
    times, more = sealing[0] / bare[0], sealing[2] - bare[2]
    print(f"{times:.2f} times the time, {sealing[1] / bare[1]:.2f} times the CPU, {more:.0f} MB more")
    sys.exit(0 if times <= MOST_TIMES and more < MOST_MB else f"over {MOST_TIMES} times or {MOST_MB} MB")


if __name__ == "__main__":
    main()
