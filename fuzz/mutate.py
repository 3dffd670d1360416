"""Mutation-tests the checks and the verdict logic, in a copy of the tree. See docs/guides/testing.md.

cosmic-ray makes the mutants. Each is run against only the tests that reach its line, in a forked process.
"""

import argparse
import compileall
import difflib
import importlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import coverage
import pytest
from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ["schema", "verify", "manifest"]
_TWINS = ["tokens/test_tokens_fed", "weights/test_weights", "data/test_samples"]
_TWINS += ["optimizer/test_optimizer_step", "compute/test_executed_path", "test_near_misses"]
_FILES = ["tests/verdicts", "tests/offline", "tests/hardening/mutants"]
_FILES += ["tests/recording/test_identity.py", "tests/recording/test_lineage.py"]
_TRAININGS = [*_FILES, *(f"tests/training/{name}.py" for name in _TWINS)]
_TOPICS = ["compute", "data", "evaluation", "learning_rate", "length", "lora", "loss", "optimizer"]
_TOPICS += ["tokens", "weights"]


class Group(NamedTuple):
    patterns: list[str]
    tests: list[str]


GROUPS = {
    "judging": Group(["judging/*.py", "record/seal.py"], [*_FILES, "tests/shipped"]),
    "generic": Group(["topics/generic/*.py"], _FILES),
    "preflight": Group(["topics/preflight/*.py"], ["tests/preflight"]),
    "measurements": Group(["topics/measurements/*.py"], ["tests/measurements"]),
    **{topic: Group([f"topics/{topic}/*.py"], _TRAININGS) for topic in _TOPICS},
    "other": Group(["checks/[!_]*.py"], _TRAININGS),
}
# The operators whose mutants a person could have written; `a + b` as `a >> b` only tests the interpreter.
OPERATORS = [
    *("AddNot", "NumberReplacer", "ReplaceAndWithOr", "ReplaceOrWithAnd", "ZeroIterationForLoop"),
    *("ReplaceTrueWithFalse", "ReplaceFalseWithTrue", "ReplaceUnaryOperator_Delete_Not"),
    *(f"ReplaceComparisonOperator_{swap}" for swap in ("Eq_NotEq", "NotEq_Eq", "Is_IsNot", "IsNot_Is")),
    *(f"ReplaceComparisonOperator_{swap}" for swap in ("Lt_GtE", "LtE_Gt", "Gt_LtE", "GtE_Lt")),
    *(f"ReplaceBinaryOperator_{swap}" for swap in ("Add_Sub", "Sub_Add", "Mul_Div", "Div_Mul")),
]
PATIENCE = 60


class Mutant(NamedTuple):
    path: str
    line: int
    operator: str
    occurrence: int


def mutants_of(path: Path) -> Iterator[Mutant]:
    nodes = list(ast_nodes(get_ast(path.read_text())))
    for name in OPERATORS:
        operator = plugins.get_operator(f"core/{name}")()
        lines = [start[0] for node in nodes for start, _ in operator.mutation_positions(node)]
        yield from (Mutant(str(path), line, name, index) for index, line in enumerate(lines))


def sample(group: str, count: int, seed: int) -> list[Mutant]:
    package = Path("verify/asrun_verify")
    paths = sorted(path for pattern in GROUPS[group].patterns for path in package.glob(pattern))
    found = [mutant for path in paths for mutant in mutants_of(path)]
    print(f"{group}: {min(count, len(found))} of {len(found)} mutants", flush=True)
    return sorted(random.Random(seed).sample(found, min(count, len(found))))


def enter_copy(place: str) -> None:
    for name in [*SOURCES, "tests", "fixtures", "examples"]:
        shutil.copytree(ROOT / name, Path(place, name), ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", place)
    os.chdir(place)
    sys.path[:0] = roots = [os.path.join(place, name) for name in SOURCES]
    os.environ |= {"PYTHONPATH": os.pathsep.join(roots), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for root in roots:
        compileall.compile_dir(root, quiet=1)


def reach(tests: list[str]) -> coverage.CoverageData:
    """Which tests run which lines."""
    words = ["-q", "-p", "pytest_cov.plugin", "--cov=verify", "--cov-context=test", "--cov-report=", *tests]
    subprocess.run([sys.executable, "-m", "pytest", *words], check=True)
    data = coverage.CoverageData()
    data.read()
    return data


def tests_for(mutant: Mutant, data: coverage.CoverageData) -> list[str]:
    """A line that runs on import, such as a constant, bears on every test that enters its file."""
    contexts = data.contexts_by_lineno(os.path.abspath(mutant.path))
    is_nested = Path(mutant.path).read_text().split("\n")[mutant.line - 1].startswith(" " * 8)
    names = set(contexts.get(mutant.line, [])) - {""}
    if len(names) < 2 and not is_nested:
        names = {name for found in contexts.values() for name in found} - {""}
    return sorted({name.rpartition("|")[0].partition("[")[0] for name in names}, key=_quickest_first)


def _quickest_first(test: str) -> tuple[bool, str]:
    return "hardening" not in test, test


def passes(tests: list[str]) -> bool:
    if not (child := os.fork()):
        signal.alarm(PATIENCE)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        os._exit(pytest.main(["-x", "--assert=plain", "--tb=no", "-p", "no:cacheprovider", *tests]))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        print(f"one counts as killed by a hang or an error on import (status {status})", flush=True)
    return status == pytest.ExitCode.OK


def survives(mutant: Mutant, tests: list[str]) -> bool:
    path = Path(mutant.path)
    before = path.read_text()
    after = mutate_code(before, plugins.get_operator(f"core/{mutant.operator}")(), mutant.occurrence)
    Path(importlib.util.cache_from_source(mutant.path)).unlink(missing_ok=True)
    path.write_text(after)
    alive = not tests or passes(tests)
    path.write_text(before)
    if alive:
        new = [line for line in difflib.ndiff(before.split("\n"), after.split("\n")) if line[0] == "+"]
        how = mutant.operator if tests else "unreached"
        print(f"{path.name}:{mutant.line} [{how}] {new[0][1:].strip()}", flush=True)
    return alive


def survivors(label: str, mutants: list[Mutant], data: coverage.CoverageData) -> list[Mutant]:
    left = [mutant for mutant in mutants if survives(mutant, tests_for(mutant, data))]
    print(f"{label}: {len(mutants) - len(left)} killed, {len(left)} survive", flush=True)
    return left


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=60, help="mutants in each group")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--survivors", type=os.path.abspath, help="a file to keep them in, and to retry them from"
    )
    parser.add_argument("--group", action="append", choices=GROUPS, help="repeatable; by default all")
    options = parser.parse_args()
    groups = options.group or list(GROUPS)
    kept = Path(options.survivors) if options.survivors else None
    for name in ("numpy", "click", "yaml", "pydantic", "safetensors.numpy"):
        importlib.import_module(name)  # Once, and not in each child.
    with tempfile.TemporaryDirectory() as place:
        enter_copy(place)
        tests = sorted({path for group in groups for path in GROUPS[group].tests})
        if any(path.startswith("tests/training") for path in tests):
            os.environ.setdefault("KEPT_RECORDS", os.path.join(place, "records"))
            for name in ("datasets", "peft", "transformers.models.llama.modeling_llama"):
                importlib.import_module(name)
        data, left = reach(tests), {}
        earlier = json.loads(kept.read_text()) if kept and kept.exists() else {}
        for group in groups:
            retried = [Mutant(*mutant) for mutant in earlier.get(group, [])]
            fresh = sample(group, options.count, options.seed)
            left[group] = survivors(f"{group}, retried", retried, data) + survivors(group, fresh, data)
            if kept:
                kept.write_text(json.dumps(earlier | left))


if __name__ == "__main__":
    main()
