"""Real runs for the tests to break: recorded in this process, or by scripts in a git repository."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from click.testing import CliRunner

from asrun.commands import main

ROOT = Path(__file__).resolve().parent.parent
MANIFEST = [sys.executable, "-m", "asrun"]


def verdicts(report):
    return {field.name: field.verdict for field in report.fields}


def unconfirmed(report, names):
    found = verdicts(report)
    return {name: found.get(name) for name in names if found.get(name) != "confirmed"}


def errors(report):
    return [
        (finding.code, finding.field or finding.path)
        for finding in report.findings
        if finding.severity == "error"
    ]


def warnings(report):
    return [finding for finding in report.findings if finding.severity == "warning"]


def pairs(report, name):
    """The verdict of each of a field's checks."""
    return {pair.check: pair.verdict for field in report.fields if field.name == name for pair in field.pairs}


def published(name):
    """Lists the values that were recorded under this name in the folder `out`."""
    values = []
    for path in Path("out/provenance").rglob("*.jsonl"):
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        sites = {row[1] for row in rows if row[0] == "site" and row[2] == name}
        values += [row[2] for row in rows if row[0] == "o" and row[1] in sites]
    return values


def manifest(*words):
    if words[:1] == ("run",):
        time.sleep(0.02)  # As a real start-up does: a file from the last clock tick counts as the command's.
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def edit_manifest(out, change):
    path = Path(out, "provenance/manifest.json")
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def git(folder, *words):
    identity = [
        "-c",
        "user.name=tests",
        "-c",
        "user.email=tests@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    return subprocess.run(
        ["git", *identity, *words], cwd=folder, check=True, capture_output=True, text=True
    ).stdout.strip()


def repository(folder, **sources):
    """A clean checkout whose files are `name.py`."""
    for name, text in sources.items():
        Path(folder, f"{name}.py").write_text(textwrap.dedent(text))
    Path(folder, ".gitignore").write_text("/out*\n/cache\n__pycache__\n")
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "first"]):
        git(folder, *words)
    return git(folder, "rev-parse", "HEAD")


def start(folder, *words, env=None, **options):
    environment = {k: v for k, v in os.environ.items() if k != "ASRUN_PART"} | (env or {})
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([str(word) for word in words], cwd=folder, env=environment, **piped)


def call(folder, *words, status=0, **options):
    process = start(folder, *words, **options)
    try:
        stdout, stderr = process.communicate(timeout=600)
    finally:
        process.kill()
    assert status in (None, process.returncode), f"{stdout}\n{stderr}"
    return subprocess.CompletedProcess(words, status, stdout, stderr)


def python(folder, *words, **options):
    return call(folder, sys.executable, *words, **options)
