import os
import pty
import signal
import sys
from pathlib import Path

import pytest

from runs import MANIFEST, call, repository, start

RUN = [*MANIFEST, "run"]


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ([sys.executable, "-c", "pass"], "no process took a step"),
        ([sys.executable, "-I", "-c", "pass"], "python -I"),
        (["true"], "no Python process"),
    ],
)
def test_a_command_that_reports_nothing_is_told_why(here, words, why):
    message = call(here, *RUN, "--dir", "out", "--", *words).stderr
    assert "nothing was recorded" in message
    assert why in message
    assert list(here.iterdir()) == []


def test_a_script_that_moves_to_another_folder_is_not_accused_of_tampering(here):
    script = """
import os, asrun
out = os.path.abspath("out")
run = asrun.start(out)
os.makedirs(out), os.mkdir("work"), os.chdir("work")
run.configure("target", out, asrun.checks.equal(where="step"))
os.chdir("..")
with run.step():
    asrun.observe("target", out)
print([each.code for each in run.save().findings if each.code == "manifest-altered"])
"""
    assert call(here, sys.executable, "-c", script).stdout == "[]\n"


def test_an_interpreter_without_asrun_is_named(here):
    call(here, sys.executable, "-m", "venv", "--without-pip", "bare")
    unset = ["sh", "-c", 'PYTHONPATH="${PYTHONPATH%%:*}" bare/bin/python -c "print(1)"']
    done = call(here, *RUN, *unset)
    assert done.stdout == "1\n"
    assert "asrun must be installed where the training runs" in done.stderr


def test_it_exits_as_the_command_did_and_passes_its_input(here):
    Path("input").write_text("7")
    with open("input") as typed:
        call(here, *RUN, sys.executable, "-c", "raise SystemExit(int(input()))", status=7, stdin=typed)


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["no-such-program"], "no such program"), (["--config", "absent.yaml", "true"], "absent.yaml")],
)
def test_bad_usage_launches_nothing(here, words, cause):
    assert cause in call(here, *RUN, *words, status=2).stderr


def test_an_existing_sitecustomize_still_runs(here):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MARK = 'mine'")
    env = {"PYTHONPATH": os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")]))}
    script = "import sitecustomize, sys; print(sitecustomize.MARK, 'asrun.install' in sys.modules)"
    assert call(here, *RUN, sys.executable, "-c", script, env=env).stdout == "mine True\n"


COUNTS_SIGNALS = """
import signal, sys, time
got = []
signal.signal(int(sys.argv[1]), lambda *_: got.append(1))
print("ready", sys.stdin.isatty(), flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(40 + len(got))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_reaches_the_child(here, number):
    words = [*RUN, sys.executable, "-c", COUNTS_SIGNALS, int(number)]
    launcher = start(
        here, *words, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    launcher.stdout.readline()
    launcher.send_signal(number)
    launcher.communicate(timeout=60)
    assert launcher.returncode == 41


def test_the_child_has_the_terminal_and_gets_ctrl_c_once(here):
    pid, terminal = pty.fork()
    if not pid:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(sys.executable, [*RUN, sys.executable, "-c", COUNTS_SIGNALS, str(int(signal.SIGINT))])
    shown = b""
    while b"ready True" not in shown:
        shown += os.read(terminal, 1000)
    os.write(terminal, b"\x03")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 41


def test_require_clean(here):
    touch = [*RUN, "--require-clean", "touch", "out-ran"]
    assert "unknown" in call(here, *touch, status=2).stderr
    repository(here, train="")
    Path("train.py").write_text("edited")
    assert "train.py" in call(here, *touch, status=1).stderr
    assert not Path("out-ran").exists()
    Path("train.py").write_text("")
    call(here, *touch)
    assert Path("out-ran").exists()


def test_one_log_describes_one_launch(here):
    repository(
        here, train="import sys; print('out', sys.argv[1]); print('err', sys.argv[1], file=sys.stderr)"
    )
    for word in ("first", "second", "third"):
        done = call(here, *RUN, "--require-clean", "--log", "train.log", sys.executable, "train.py", word)
        assert (done.stdout, f"err {word}" in done.stderr) == (f"out {word}\n", True)
    for name, word in {"train.log.1": "first", "train.log.2": "second", "train.log": "third"}.items():
        assert sorted(Path(name).read_text().splitlines()[1:]) == [f"err {word}", f"out {word}"]
