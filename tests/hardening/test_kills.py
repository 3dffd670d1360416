"""SIGKILL at every write, and at random points, of recording, sealing and annotating."""

import shutil
from pathlib import Path

import asrun
from asrun_verify.record.evidence import Process
from runs import errors, manifest, python, verdicts, warnings


def kill_at_each_point(here, job):
    """The script is copied, so that the state of this checkout has no bearing on its run."""
    return int(python(here, shutil.copy(Path(__file__).with_name("killer.py"), here), job).stdout)


def recorded_steps(out):
    with_steps = [0]
    for path in out.glob("provenance/*/r0-*.jsonl"):
        with path.open("rb") as file:
            with_steps.append(len(Process(file).steps))
    return max(with_steps)


def test_a_killed_run_keeps_its_steps_and_passes_only_once_it_is_sealed(here, monkeypatch):
    (here / "before").mkdir()
    assert kill_at_each_point(here, "record") > 40
    outcomes = set()
    for folder in here.glob("try-*"):
        monkeypatch.chdir(folder)
        out, tally = folder / "out", folder / "steps"
        done = tally.stat().st_size if tally.exists() else 0
        report = asrun.verify(out)
        outcomes.add(report.status)
        if report.ok:
            assert ((out / "weights").read_bytes(), recorded_steps(out)) == (b"trained", 3)
            assert (report.mode, report.findings) == ("recorded", [])
        elif done:
            assert manifest("recover", out).exit_code == 0
            report = asrun.verify(out)
            assert [code for code, _ in errors(report) if code != "training-died"] == ["unsealed"], folder
            assert verdicts(report)["lr"] == "confirmed"
            assert recorded_steps(out) in (done, done + 1)
        else:
            assert {finding.code for finding in report.findings} <= {
                "cannot-judge",
                "nothing-checkable",
                "unsealed",
            }
        assert_a_new_launch_passes()
    assert outcomes == {"error", "fail", "pass"}


def assert_a_new_launch_passes():
    run = asrun.start("out")
    run.configure("rows", 3, asrun.checks.count())
    asrun.observe("rows", 3)
    report = run.save()
    assert (report.status, report.findings) == ("pass", [])


def test_a_note_is_there_whole_or_not_at_all(out, here):
    asrun.annotate(out, field="seed", wrong="it was 2", not_wrong="the rest")
    for name in ("out", "out.notes"):
        shutil.copytree(here / name, here / "before" / name)
    assert kill_at_each_point(here, "annotate") > 15
    counts = set()
    for folder in here.glob("try-*"):
        report = asrun.verify(folder / "out")
        counts.add(len(report.notes))
        assert [field for _, field in errors(report)] in (["seed"], ["rows", "seed"], ["seed", "rows"])
        assert (len(errors(report)), warnings(report)) == (len(report.notes), [])
    assert counts == {1, 2}


def test_a_torn_last_line_is_reported_and_the_rows_before_it_count(run):
    run.configure("rows", 3, asrun.checks.count())
    asrun.observe("rows", 3)
    run.checkpoint()
    (path,) = Path("out").glob("provenance/*/r0-*.jsonl")
    whole, row = path.read_bytes(), b'["o",0,"\xc3\xa9",null,1]'
    for length in range(1, len(row) + 1):
        path.write_bytes(whole + row[:length])
        report = asrun.verify("out")
        assert [finding.code for finding in warnings(report)] == ["evidence-torn"]
        assert verdicts(report)["rows"] == "confirmed"
