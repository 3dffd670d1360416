import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest

from asrun_verify.batch import find_runs, verify_all
from asrun_verify.verify import Options
from shipped.saved_runs import manifest, recorded, unrecorded


@pytest.fixture
def root(tmp_path):
    recorded(tmp_path / "runs/good")
    recorded(tmp_path / "runs/sweep/bad", rows_seen=1)
    (recorded(tmp_path / "runs/broken") / "provenance/manifest.json").write_text("{")
    return tmp_path / "runs"


def test_runs_are_found_once_each(root):
    for part in ("old", "old/final", "old/checkpoint-5", "only/checkpoint-1", "good.notes/x", ".cache/x"):
        unrecorded(root / part)
    (root / "papers/provenance").mkdir(parents=True)
    (root / "hydra/.hydra").mkdir(parents=True)
    (root / "sweep/loop").symlink_to(root)
    found = [str(Path(run).relative_to(root)) for run in find_runs(str(root)).runs]
    assert found == ["broken", "good", "hydra", "old", "only", "sweep/bad"]


def test_one_broken_run_stops_no_other(root):
    result = manifest("verify", "--recursive", root, "--format", "json")
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    statuses = {Path(report["path"]).name: report["status"] for report in reports}
    assert (result.exit_code, statuses) == (1, {"good": "pass", "bad": "fail", "broken": "error"})
    table = [line.split() for line in result.stderr.splitlines()]
    assert table[1][:2] == ["field", "contradicted"] and table[2][:2] == ["rows", "1"]
    assert result.stderr.endswith("3 runs: 1 pass, 1 fail, 1 not judged\n")


@pytest.mark.parametrize("style", ["text", "markdown", "html"])
def test_a_fleet_is_one_document(root, style):
    assert "3 runs: 1 pass" in manifest("verify", "-r", root, "--format", style, "--jobs", 1).stdout


def test_an_empty_root_is_no_pass(tmp_path):
    result = manifest("verify", "--recursive", tmp_path, "--format", "json")
    assert (result.exit_code, json.loads(result.stdout)["status"]) == (2, "error")


@pytest.fixture
def many(tmp_path):
    """Enough work that most of it is still to do when the first report comes."""
    runs = [recorded(tmp_path / f"run-{n:02}", seed=n, **{f"f{i}": i for i in range(150)}) for n in range(40)]
    return [str(run) for run in runs]


def finished(reports, kill):
    first = next(reports)
    os.kill(kill(), signal.SIGKILL)
    return sorted((report.path, report.status) for report in [first, *reports])


@pytest.mark.slow
def test_a_killed_process_loses_no_run(many, tmp_path):
    before = set(multiprocessing.active_children())
    reports = verify_all(str(tmp_path), Options(), 2, None)
    found = finished(reports, lambda: (set(multiprocessing.active_children()) - before).pop().pid)
    assert found == [(run, "pass") for run in many]


@pytest.mark.slow
def test_a_killed_dask_worker_loses_no_run(many, tmp_path):
    distributed = pytest.importorskip("distributed")
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=quiet
    ) as cluster:
        unfinished = []

        def busy_worker():
            unfinished.append(sum(len(w.processing) for w in list(cluster.scheduler.workers.values())))
            return cluster.workers[0].pid

        found = finished(verify_all(str(tmp_path), Options(), None, cluster.scheduler_address), busy_worker)
    assert unfinished[0] > 0
    assert found == [(run, "pass") for run in many]
