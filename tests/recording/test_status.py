"""`manifest status` says each of its four words, of real processes."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from small_runs import manifest

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="a process's start time is read from /proc"),
    pytest.mark.usefixtures("in_an_empty_folder"),
]

TRAIN = """
import os, sys, asrun
os.makedirs("out", exist_ok=True)
run = asrun.start("out")
print(flush=True)
for line in sys.stdin:
    if line == "save\\n":
        run.save()
    elif line == "crash\\n":
        os._exit(3)
    else:
        with run.step():
            pass
    print(flush=True)
"""


@pytest.fixture
def launch():
    Path("train.py").write_text(TRAIN)
    with ExitStack() as stack:

        def launch(*orders, under=(), **environment):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen(
                [*under, sys.executable, "train.py"], env=os.environ | environment, **pipes
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            process.stdout.readline()
            return tell(process, *orders)

        yield launch


def tell(process, *orders):
    for order in orders:
        os.write(process.stdin.fileno(), f"{order}\n".encode())
        process.stdout.readline()
    return process


def status(*options):
    result = manifest("status", "out", "--format", "json", *options)
    return json.loads(result.stdout)["state"], result.exit_code


def restamp(**changes):
    for path in Path(".asrun").glob("*/*.jsonl"):
        header, _, rest = path.read_text().partition("\n")
        row = json.loads(header)
        row[2] |= changes
        path.write_text(json.dumps(row) + "\n" + rest)


def test_running_then_finished(launch):
    process = launch()
    assert status() == ("running", 0)
    tell(process, "step", "step")
    assert manifest("status", "out").output.startswith(
        f"running: process {process.pid} is alive; step 2 ended"
    )
    tell(process, "save")
    assert status() == ("finished", 0)
    process.communicate()
    assert status() == ("finished", 0)


def test_a_live_process_that_takes_no_step_has_stalled(launch):
    launch("step")
    assert status("--stall", "3600") == ("running", 0)
    restamp(started=1.0e9)
    for path in Path(".asrun").glob("*/launcher.json"):
        launcher = json.loads(path.read_text())
        launcher["identity"]["started"] = 1.0e9
        path.write_text(json.dumps(launcher))
    assert status() == ("stalled", 1)


def test_a_killed_run_is_dead_though_a_watchdog_has_its_command_line(launch):
    process = launch("step")
    watchdog = [sys.executable, "-c", "input()", "train.py", "out"]
    with subprocess.Popen(watchdog, stdin=subprocess.PIPE) as lookalike:
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert status() == ("dead", 1), "a zombie is not alive"
        process.wait()
        assert status() == ("dead", 1)
        restamp(pid=lookalike.pid, ticks=1)
        assert status() == ("dead", 1), "nor is another process with its id"
        manifest("recover", "out")
        shutil.rmtree(".asrun")
        assert status() == ("dead", 1), "and the published record says the same"
        lookalike.communicate(b"\n")


def test_a_relaunch_is_not_the_earlier_launch(launch):
    launch("step", "save").communicate()
    second = launch()
    assert status() == ("running", 0)
    second.kill()
    second.wait()
    assert status() == ("dead", 1)
    launch("step")
    assert status() == ("running", 0)


@pytest.mark.parametrize(("last", "state"), [(b"", ("finished", 0)), (b"crash\n", ("dead", 1))])
def test_a_launch_under_manifest_run(launch, last, state):
    process = launch(under=[sys.executable, "-m", "asrun", "run", "--dir", "out", "--"])
    assert status() == ("running", 0)
    tell(process, "step").communicate(last)
    assert status() == state


def test_one_dead_rank_is_a_dead_launch(launch):
    ranks = [launch("step", RANK=str(rank), WORLD_SIZE="2") for rank in range(2)]
    assert status() == ("running", 0)
    ranks[1].kill()
    ranks[1].wait()
    assert manifest("status", "out").output.startswith("dead: rank 1 is gone")


def test_a_process_on_another_machine_is_never_called_dead(launch):
    process = launch("step")
    process.kill()
    process.wait()
    restamp(host="elsewhere")
    assert "running: its processes cannot be seen from this machine" in manifest("status", "out").output


def test_a_directory_with_no_launch_has_no_status():
    assert status() == (None, 2)
