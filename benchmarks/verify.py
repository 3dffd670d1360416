"""Times `manifest verify` as a whole process, beside `model_signing verify` and a bare SHA-256."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from installed import compile_sources

HERE = Path(__file__).resolve().parent
AGAINST_MODEL_SIGNING = {
    "small": ("a small run", 0.45),
    "shards": ("4 files of 512 MiB", 0.80),
    "single": ("1 file of 2 GiB", 0.50),
    "files": ("20,000 files of 4 KiB", 0.20),
}
ALONE = {
    "tenth-of-files": "2,000 files of 4 KiB",
    "tenth-of-steps": "100,000 steps of 1 rank",
    "steps": "1,000,000 steps of 1 rank",
    "ranks": "1,000,000 steps of 512 ranks",
}
Command = list[str | Path]


def timed(command: Command) -> tuple[float, float]:
    """Run a command, and return its seconds and its peak memory in MB.

    This process stays small, because a child starts from its parent's peak.
    """
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def interleaved(commands: list[Command], rounds: int) -> list[tuple[float, float]]:
    """Return each command's median time and highest peak, after a round that fills the page cache."""
    results = [[timed(command) for command in commands] for _ in range(rounds + 1)][1:]
    return [
        (statistics.median(seconds for seconds, _ in own), max(peak for _, peak in own))
        for own in zip(*results, strict=True)
    ]


def tree(work: Path, name: str) -> Path:
    if name == "small":
        shutil.copytree(HERE.parent / "fixtures/healthy", work / name, dirs_exist_ok=True)
    elif not (work / name).exists():
        script = shutil.copy(HERE / "trees.py", work)  # In a checkout with changes, its run would fail.
        subprocess.run([sys.executable, script, name, work / name], cwd=work, check=True)
    return work / name


def model_signing(folder: Path) -> Command:
    """Sign the folder with a key of its own, and return the command that verifies it."""
    private, public, signature = (folder.with_suffix(suffix) for suffix in (".key", ".pub", ".sig"))
    tool: Command = [sys.executable, "-m", "model_signing"]
    if not signature.exists():
        for command in (
            ["openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", private],
            ["openssl", "ec", "-in", private, "-pubout", "-out", public],
            [*tool, "sign", "key", folder, "--private_key", private, "--signature", signature],
        ):
            subprocess.run(command, check=True, capture_output=True)
    return [*tool, "verify", "key", folder, "--public_key", public, "--signature", signature]


def row(work: Path, name: str, rounds: int) -> str:
    folder = tree(work, name)
    ours: Command = [sys.executable, "-m", "asrun", "verify", folder]
    if name == "unscanned":
        (bare, _), (scanned, _) = interleaved([ours, [*ours[:-1], tree(work, "single")]], rounds)
        times = f"{scanned:.2f} s against {bare:.2f} s"
        return f"\nScanning the tensors of 2 GiB adds {scanned / bare - 1:.0%}: {times}."
    if name in ALONE:
        [(seconds, peak)] = interleaved([ours], rounds)
        return f"| {ALONE[name]} | {seconds:.2f} s | | | | | {peak:.0f} MB |"
    label, most = AGAINST_MODEL_SIGNING[name]
    commands = [ours, model_signing(folder), [sys.executable, HERE / "limit.py", folder]]
    (seconds, peak), (theirs, _), (limit, _) = interleaved(commands, rounds)
    goal = f"≤ {most:.2f}" + ("" if seconds / theirs <= most else ", missed")
    times = f"{seconds:.2f} s | {theirs:.2f} s | {seconds / theirs:.2f} | {goal} | {limit:.2f} s"
    return f"| {label} | {times} | {peak:.0f} MB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trees", nargs="*", default=[*AGAINST_MODEL_SIGNING, *ALONE, "unscanned"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a folder to keep the trees in, which take 6.5 GB")
    options = parser.parse_args()
    compile_sources()
    print("| Sealed tree | manifest | model_signing | Ratio | Goal | Bare SHA-256 | Peak memory |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.keep or Path(temporary)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        for name in options.trees:
            print(row(work, name, options.rounds), flush=True)


if __name__ == "__main__":
    main()
