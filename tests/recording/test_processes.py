import signal
import sys

import pytest

import asrun
from runs import call, errors, manifest, pairs, python, start, verdicts, warnings

WORKERS = """
import multiprocessing, sys
import asrun

def encode(stale):
    asrun.observe("chat_template", "old" if stale else "new")
    asrun.observe("rows", 5)
    barrier.wait()

def keep(shared):
    global barrier
    barrier = shared

# At the top level, so that a spawned worker runs these lines again.
run = asrun.start("out")
run.configure("chat_template", "new", asrun.checks.equal(where="worker", processes=2))
run.configure("rows", 10, asrun.checks.count(where="worker"))
if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(2, keep, [context.Barrier(2)]) as pool:
        pool.map(encode, [False, sys.argv[2] == "stale"], 1)
    run.save()
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize(("state", "expected"), [("fresh", []), ("stale", [("equal", "chat_template")])])
def test_every_worker_is_heard(here, method, state, expected):
    (here / "train.py").write_text(WORKERS)
    python(here, "train.py", method, state)
    report = asrun.verify("out")
    assert errors(report) == expected
    assert verdicts(report)["rows"] == "confirmed"
    assert sorted(path.name for path in here.iterdir()) == ["out", "train.py"]


RANKS = """
import sys
import asrun
from asrun.publishing import ranks

ranks.PATIENCE = float(sys.argv[3])
run = asrun.start("out")
run.configure("lr", float(sys.argv[1]), asrun.checks.close(where="step"))
with run.step():
    asrun.observe("lr", float(sys.argv[2]) * 1)
print(run.save().status)
"""


def ranks(here, *arguments, patience=120):
    (here / "train.py").write_text(RANKS)
    meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    started = [
        start(here, sys.executable, "train.py", *words, patience, env=meeting | {"RANK": str(rank)})
        for rank, words in enumerate(arguments)
    ]
    return [process.communicate(timeout=300)[0].strip() for process in started], asrun.verify("out")


def test_ranks_with_no_common_parent_make_one_launch_and_get_one_report(here):
    for _ in range(2):
        statuses, report = ranks(here, (0.1, 0.1), (0.1, 0.1))
        assert statuses == ["pass", "pass"]
        assert [(launch.world_size, len(launch.evidence)) for launch in report.launches] == [(2, 3)]
        assert pairs(report, "lr")["ranks_asked"] == "confirmed"


def test_one_rank_that_disagrees_fails_the_field(here):
    assert errors(ranks(here, (0.1, 0.1), (0.1, 0.2))[1]) == [("close", "lr")]
    assert errors(ranks(here, (0.1, 0.1), (0.2, 0.1))[1]) == [("ranks_asked", "lr")]


def test_a_missing_rank_confirms_nothing(here):
    _, report = ranks(here, (0.1, 0.1), patience=0.1)
    assert [code for code, _ in errors(report)] == ["unobserved", "rank-missing"]


RESUMED = """
import os, signal, sys
import asrun

first, last, asked, used = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), sys.argv[4].split(",")
os.makedirs("out", exist_ok=True)
run = asrun.start("out")
run.configure("lr", asked, asrun.checks.close(where="step"))
run.configure("attention", "sdpa", asrun.checks.step_time())
run.resume(first)
for step in range(first + 1, last + 1):
    with run.step():
        if used != ["-"]:
            asrun.observe("lr", float(used[step > 10 and len(used) > 1]))
if last < 20:
    os.kill(os.getpid(), signal.SIGKILL)
run.save()
"""


def launches(here, *each):
    (here / "train.py").write_text(RESUMED)
    for words in each:
        python(here, "train.py", *words, status=0 if words[1] == 20 else -signal.SIGKILL)
    return asrun.verify("out")


def test_a_resumed_launch_names_the_one_it_continues_and_replayed_steps_count_once(here):
    report = launches(here, (0, 12, 0.1, "0.1,0.9"), (10, 20, 0.2, "0.2"))
    first, second = report.launches
    assert (second.continues, second.first_step) == (first.id, 10)
    assert verdicts(report)["lr"] == "confirmed"
    (attention,) = (field for field in report.fields if field.name == "attention")
    assert [pair.figures["step_times"]["n"] for pair in attention.pairs] == [9, 9]


def test_one_launch_never_confirms_anothers_request(here):
    assert verdicts(launches(here, (0, 12, 0.1, "0.1"), (10, 20, 0.1, "-")))["lr"] == "unobserved"


def test_a_fault_in_an_earlier_launch_counts_only_if_the_weights_descend_from_it(here):
    assert verdicts(launches(here, (0, 12, 0.1, "0.9"), (10, 20, 0.1, "0.1")))["lr"] == "contradicted"
    report = launches(here, (0, 20, 0.1, "0.1"))
    assert (verdicts(report)["lr"], len(report.launches)) == ("confirmed", 1)


def test_a_resume_from_steps_that_nobody_recorded_is_a_warning(here):
    assert "launch-unrecorded" in [warning.code for warning in warnings(launches(here, (10, 20, 0.1, "0.1")))]


def test_a_killed_runs_record_can_be_read_and_never_passes(here):
    assert ("unsealed", "provenance/manifest.json") in errors(launches(here, (0, 12, 0.1, "0.1,0.9")))
    assert manifest("recover", "out").exit_code == 0
    assert ("close", "lr") in errors(asrun.verify("out"))
    assert manifest("recover", "elsewhere").exit_code == 2


def test_a_script_may_wipe_its_directory_and_the_spool(here):
    script = """
import shutil, asrun
run = asrun.start("runs/out")
run.configure("rows", 2, asrun.checks.equal(where="anywhere"))
run.checkpoint()
asrun.observe("rows", 1 + 1)
shutil.rmtree("runs")
print(run.save().status)
shutil.rmtree(".asrun")
print(run.save().findings[0].message)
"""
    status, message = python(here, "-c", script).stdout.splitlines()
    assert status == "pass"
    assert "the spool was deleted" in message


def test_output_that_is_redirected_into_the_directory_may_grow(here):
    script = "import asrun; run = asrun.start('out'); run.configure('n', 1, asrun.checks.count())"
    (here / "out").mkdir()
    with open(here / "out/output.txt", "w") as output:
        call(here, sys.executable, "-c", script + "; asrun.observe('n', 1); print(run.save())", stdout=output)
    assert asrun.verify("out").ok


def test_observing_with_no_run_does_nothing(here):
    python(here, "-c", "import asrun; asrun.observe('x', 1)")
    assert list(here.iterdir()) == []


def test_a_probe_that_fails_leaves_its_field_unobserved_with_the_reason(run, here):
    class Hostile:
        def tolist(self):
            raise RuntimeError("the device is gone")

    run.configure("x", 1, asrun.checks.equal(where="anywhere"))
    run.configure("mask", here / "absent.json", asrun.checks.loss_token_delta())
    asrun.observe("x", 1)
    asrun.observe("x", Hostile())
    asrun.observe(None, 1)
    report = run.save()
    assert errors(report) == [("unobserved", "x"), ("unobserved", "mask")]
    assert "the device is gone" in report.findings[0].message
    assert "absent.json" in report.findings[1].message


TWO_SAVES = """
import os, pathlib, time, asrun
from asrun.publishing import ranks

ranks.PATIENCE = 2
run = asrun.start("out")
run.configure("rows", 2, asrun.checks.count())
asrun.observe("rows", 1)
with run.step():
    pass
print(run.save().status)
if os.environ["RANK"] == "1":
    with run.step():
        pass
    print(run.save().findings[0].message)
    pathlib.Path("done").touch()
while not os.path.exists("done"):
    time.sleep(0.05)
"""


def test_a_rank_never_gets_the_report_of_an_earlier_save(here):
    (here / "out").mkdir()
    meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    processes = [start(here, sys.executable, "-c", TWO_SAVES, env=meeting | {"RANK": rank}) for rank in "01"]
    first, second = processes[1].communicate(timeout=600)[0].splitlines()
    processes[0].communicate(timeout=600)
    assert (first, second) == ("pass", "rank 0 seals the run, and has not; call save() on rank 0")
