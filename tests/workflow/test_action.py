"""The GitHub action's own shell steps, run as a runner runs them."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from runs import ROOT, call, git

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
INSTALL, VERIFY, _ = ACTION["runs"]["steps"]


def run_step(here, step, status=0, **given):
    inputs = {name: each.get("default") for name, each in ACTION["inputs"].items()} | given
    env = {name: str(inputs[re.search(r"inputs\.([\w-]+)", text)[1]]) for name, text in step["env"].items()}
    env |= {
        "RUNNER_TEMP": str(here),
        "GITHUB_ACTION_PATH": str(ROOT),
        "PATH": os.environ.get("PATH", os.defpath),
    }
    env |= {"GITHUB_OUTPUT": str(here / "outputs"), "GITHUB_STEP_SUMMARY": str(here / "summary")}
    (here / "outputs").touch()
    call(here, "bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"], env=env, status=status)
    return dict(line.split("=", 1) for line in (here / "outputs").read_text().splitlines())


@pytest.fixture
def installed(here):
    python = here / "asrun/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    return here


@pytest.mark.parametrize(
    ("fixture", "inputs", "code", "status"),
    [
        ("healthy", {}, 0, "pass"),
        ("fault-mask", {}, 1, "fail"),
        ("finished/full", {}, 0, "pass"),
        ("finished/full", {"strict": "true"}, 1, "fail"),
        ("healthy", {"options": f"--all\n--expect={'0' * 64}\n"}, 1, "fail"),
        ("not there", {}, 2, "error"),
    ],
)
def test_the_step_gives_the_verdict_and_the_reports(installed, fixture, inputs, code, status):
    outputs = run_step(installed, VERIFY, code, directory=ROOT / "fixtures" / fixture, **inputs)
    report = json.loads(Path(outputs["reports"], "report.json").read_text())
    assert outputs["status"] == report["status"] == status
    assert outputs["manifest-digest"] == (report["manifest_digest"] or "")
    assert Path("summary").read_text().startswith(f"## {status.upper()}")
    assert f"<title>{status.upper()}" in Path(outputs["reports"], "report.html").read_text()


@pytest.mark.parametrize("inputs", [{"strict": "yes"}, {"options": "--no-such-option"}])
def test_bad_inputs_are_no_pass(installed, inputs):
    outputs = run_step(installed, VERIFY, 2, directory=ROOT / "fixtures/healthy", **inputs)
    assert outputs.get("status", "error") == "error"


needs_ci = pytest.mark.skipif("ACTIONLINT" not in os.environ, reason="`.ci/full workflow` runs it")


@needs_ci
def test_the_action_installs_itself(here):
    run_step(here, INSTALL)
    assert run_step(here, VERIFY, directory=ROOT / "fixtures/healthy")["status"] == "pass"


@needs_ci
def test_actionlint_accepts_the_recipe_and_the_steps(here):
    """actionlint reads an action's inputs and outputs but not its steps, so those are put into a workflow."""
    (recipe,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guides/pipelines.md").read_text(), re.DOTALL)
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    outputs = {name: each["value"] for name, each in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-latest", "outputs": outputs, "steps": ACTION["runs"]["steps"]}
    workflows = here / ".github/workflows"
    workflows.mkdir(parents=True)
    (workflows / "recipe.yml").write_text(recipe)
    (workflows / "steps.yml").write_text(
        yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": job}})
    )
    (here / "vendor/asrun").mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", here / "vendor/asrun")
    git(here, "init", "-q")
    linter = Path(os.environ["ACTIONLINT"])
    call(here, linter, "-shellcheck", linter.with_name("shellcheck"))
