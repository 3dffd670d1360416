"""A trial harms nothing, in a view of the machine and in a copy of the working directory."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

pytest.importorskip("torch")

from trying import ablate, files_of, verdicts, write

from asrun.ablate.containment import kernel
from runs import MANIFEST, start

pytestmark = pytest.mark.slow


has_namespaces = shutil.which("unshare") and not subprocess.run(["unshare", "-Urmn", "true"]).returncode
VIEW = pytest.param("view", marks=pytest.mark.skipif(not has_namespaces, reason="needs user namespaces"))
HARMFUL = """
import os, shutil, socket, subprocess, sys
from contextlib import suppress
from pathlib import Path

weight = float(sys.argv[1].partition("=")[2])
assert Path("out/model.pt").read_text() == "the user's", "an earlier trial's changes are still there"
shutil.rmtree("out")
Path("out").mkdir()
Path("cache.txt").write_text("rewritten")
subprocess.run("echo x >> train.py", shell=True)
with suppress(OSError):
    Path(os.environ["ELSEWHERE"], "notes.txt").write_text("rewritten")
with suppress(OSError):
    socket.create_connection(("127.0.0.1", int(os.environ["TRACKER"])), 1)
torch.save(train(weight).state_dict(), "out/model.pt")
"""


@pytest.fixture
def project(here):
    for name in ("project/out/model.pt", "project/cache.txt", "elsewhere/notes.txt"):
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Path(name).write_text("the user's")
    return here / "project"


@pytest.mark.parametrize("method", [VIEW, "copy"])
def test_a_script_that_deletes_rewrites_and_reports(here, project, method):
    write(project, HARMFUL)
    before = files_of(here)
    with socket.create_server(("127.0.0.1", 0)) as tracker:
        env = {"ELSEWHERE": str(here / "elsewhere"), "TRACKER": str(tracker.getsockname()[1])}
        report = ablate(project, "train.py weight=2", "--steps=20", env=env | {"ASRUN_CONTAIN": method})
        tracker.setblocking(False)
        with pytest.raises(BlockingIOError):
            tracker.accept()

    assert verdicts(report) == {"weight": "confirmed"}
    assert files_of(here) == before


def waits_for(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize(("method", "number"), [("view", signal.SIGKILL), ("copy", signal.SIGINT)])
def test_an_interrupt_leaves_nothing_behind(here, project, method, number, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    Path(project, "train.py").write_text(
        "import os, shutil, time\nshutil.rmtree('out')\nprint('pid', os.getpid(), "
        "flush=True)\ntime.sleep(600)"
    )
    before, env = files_of(here), {"TMPDIR": str(scratch), "ASRUN_CONTAIN": method}
    command = start(
        project, *MANIFEST, "ablate", "--", sys.executable, "train.py", env=env, preexec_fn=_heeds_interrupts
    )

    def said():
        return [text for path in scratch.glob("*/*/*/output") if (text := path.read_text()).endswith("\n")]

    assert waits_for(lambda: os.path.exists(scratch) and _quietly(said))
    trial = int(said()[0].split()[1])
    command.send_signal(number)
    command.communicate()

    assert waits_for(lambda: not Path("/proc", str(trial)).exists() and not any(scratch.iterdir()))
    assert files_of(here) == before


def _heeds_interrupts():
    """A shell starts a background job with them ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _quietly(look):
    """The folders of trials come and go."""
    try:
        return look()
    except OSError:
        return None


CACHES_IN_MEMORY = """
import os, subprocess, sys
from contextlib import suppress

cache = "{cache}"
with suppress(OSError, RuntimeError):
    torch.save(torch.ones(2), cache + "/rows.pt")
with suppress(OSError):
    open(cache + "/new.txt", "w").close()
with suppress(OSError):
    os.remove(cache + "/rows.pt")
if {workers}:
    for collate in (None, list):
        batches = torch.utils.data.DataLoader(torch.arange(8.0), 4, num_workers=2, collate_fn=collate)
        assert [float(sum(batch)) for batch in batches] == [6, 22]
if {has_landlock}:
    subprocess.run(f"echo rewritten > {{cache}}/rows.pt", shell=True)
train(float(sys.argv[1].partition("=")[2]))
"""


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")
@pytest.mark.parametrize("workers", [False, True], ids=["alone", "with a loader's worker"])
def test_a_trial_in_a_copy_leaves_the_users_files_in_shared_memory_alone(project, workers):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as cache:
        Path(cache, "rows.pt").write_text("the user's")
        before, has_landlock = files_of(cache), kernel.can_restrict_writes()
        write(project, CACHES_IN_MEMORY.format(cache=cache, workers=workers, has_landlock=has_landlock))
        report = ablate(project, "train.py weight=2", env={"ASRUN_CONTAIN": "copy"})

        assert (verdicts(report), files_of(cache)) == ({"weight": "confirmed"}, before)


@pytest.mark.skipif(not kernel.can_restrict_writes(), reason="needs Landlock")
@pytest.mark.parametrize("names_it", [False, True])
def test_a_trial_that_needs_named_shared_memory_is_let_in_only_if_the_job_never_names_it(project, names_it):
    write(project, "import sys\ntorch.ones(2).share_memory_()\ntrain(float(sys.argv[1].partition('=')[2]))")
    env = {"ASRUN_CONTAIN": "copy"} | ({"CACHE": "/dev/shm/rows"} if names_it else {})
    report = ablate(project, "train.py weight=2", env=env, status=2 * names_it)
    assert ("your own files in /dev/shm" in str(report), verdicts(report)) == (
        (True, {}) if names_it else (False, {"weight": "confirmed"})
    )
