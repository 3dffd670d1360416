"""`--check`, `--report` and shell completion."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from runs import MANIFEST, ROOT, call, manifest

FIXTURES = ROOT / "fixtures"


def copying(fixture, then=""):
    """A step that ships a recorded model, and so inherits its verdict."""
    shutil.copytree(FIXTURES / fixture, "trained")
    return ["--dir", "out", "sh", "-c", f"mkdir out && cp trained/*.* out{then}"]


@pytest.mark.parametrize(
    ("fixture", "flags", "status"),
    [("healthy", ["--check"], 0), ("fault-mask", ["--check"], 1), ("fault-mask", [], 0)],
)
def test_check_gives_the_verdict_as_the_exit_status(here, fixture, flags, status):
    call(here, *MANIFEST, "run", *flags, "--report", "reports/run.json", *copying(fixture), status=status)
    assert json.loads(Path("reports/run.json").read_text())["status"] == (
        "pass" if fixture == "healthy" else "fail"
    )


def test_check_keeps_the_status_of_a_command_that_failed(here):
    call(here, *MANIFEST, "run", "--check", *copying("healthy", "; exit 7"), status=7)


def test_check_is_no_pass_when_nothing_was_recorded_and_leaves_no_stale_report(here):
    Path("run.json").write_text('{"status": "pass"}')
    call(here, *MANIFEST, "run", "--check", "--report", "run.json", sys.executable, "-c", "pass", status=2)
    assert json.loads(Path("run.json").read_text())["status"] == "error"


def test_a_report_that_cannot_be_written_costs_the_run_nothing(here):
    Path("taken").touch()
    done = call(here, *MANIFEST, "run", "--check", "--report", "taken/run.html", *copying("healthy"))
    assert "--report taken/run.html" in done.stderr
    assert manifest("verify", "out", "--report", "taken/run.html").exit_code == 2


def test_an_unknown_suffix_is_refused_before_the_command_starts(here):
    done = call(here, *MANIFEST, "run", "--report", "run.pdf", "touch", "started", status=2)
    assert "must end in one of .html" in done.stderr
    assert not Path("started").exists()


@pytest.mark.parametrize("flags", [[], ["--recursive", "--jobs=1"]])
def test_each_report_file_is_what_its_format_prints(here, flags):
    files = {"html": "r.html", "markdown": "r.md", "junit": "r.xml", "sarif": "r.sarif", "json": "r.json"}
    words = ["verify", FIXTURES / "fault-mask", *flags]
    assert manifest(*words, *(f"--report={file}" for file in files.values())).exit_code == 1
    for style, file in files.items():
        assert Path(file).read_text("utf-8") == manifest(*words, "--format", style).stdout


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("ver", "plain,verify"),
        ("run --fail", "plain,--fail-fast"),
        ("verify out --format ma", "plain,markdown"),
        ("verify ou", "file,ou"),
        ("run --config tr", "file,tr"),
        ("run -- python tr", "file,tr"),
        ("explain self", "plain,self-comparing"),
    ],
)
def test_the_shell_is_offered_completions(here, line, offered):
    env = {
        "_MANIFEST_COMPLETE": "bash_complete",
        "COMP_WORDS": f"manifest {line}",
        "COMP_CWORD": str(len(line.split())),
    }
    program = "from asrun.commands import main; main(prog_name='manifest')"
    assert call(here, sys.executable, "-c", program, env=env).stdout.split() == [offered]
