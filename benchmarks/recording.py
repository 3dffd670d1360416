"""Times `import asrun`, and one call of `observe` and of `step`, with the spool in a temporary folder."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from installed import compile_sources

import asrun

CALLS, ROUNDS = 20_000, 9


def import_time(statement: str) -> float:
    code = f"import time; began = time.perf_counter(); {statement}; print(time.perf_counter() - began)"
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(ROUNDS)
    )


def per_call(call) -> float:
    def once() -> float:
        began = time.perf_counter()
        for index in range(CALLS):
            call(index)
        return (time.perf_counter() - began) / CALLS

    return statistics.median(once() for _ in range(ROUNDS))


def main() -> None:
    compile_sources()
    print("| What | Time |\n|---|---|")
    for statement in ("import asrun", "from asrun import observe", "from asrun import start"):
        print(f"| `{statement}` | {import_time(statement) * 1e3:.0f} ms |")
    run = asrun.start("out")

    def step(index: int) -> None:
        with run.step(tokens=index):
            pass

    for label, call in {
        "`observe` of a number": lambda index: asrun.observe("lr", index / 7),
        "`observe` of a flag": lambda index: asrun.observe("packed", index % 2 == 0),
        "`observe` of two counts": lambda index: asrun.observe("mask", {"without": index, "with": 7}),
        "`observe` of the same text": lambda _: asrun.observe("template", "{{ messages }}\n" * 50),
        "`observe` of a word that changes": lambda index: asrun.observe(
            "kernel", ("sdpa", "flex")[index % 2]
        ),
        "`observe` of a shape": lambda index: asrun.observe("shape", (8, index)),
        "`step`": step,
    }.items():
        print(f"| {label} | {per_call(call) * 1e6:.1f} µs |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
