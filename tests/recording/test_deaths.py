"""A training that died does not pass, whatever goes on after it."""

import platform
import sys
import textwrap
from pathlib import Path

import pytest

import asrun
from asrun import checks
from runs import MANIFEST, call, errors, python

SCRIPT = """
import atexit, multiprocessing, os, sys, threading
import asrun

def train(error=None):
    global run
    run = asrun.start("out")
    run.configure("steps", 2, asrun.checks.count())
    for _ in range(2):
        with run.step():
            asrun.observe("steps", 1)
    if error:
        raise error

def in_a_process(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
"""
IN_A_POOL = "with multiprocessing.get_context('fork').Pool(1) as pool: pool.apply(train, [{}])"
needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc tells of the status")


def under_a_shell(here, ending, line="python train.py; true"):
    Path("out").mkdir()
    Path("train.py").write_text(SCRIPT + textwrap.dedent(ending))
    call(here, *MANIFEST, "run", "--dir", "out", "sh", "-c", line.replace("python", sys.executable))
    return asrun.verify("out")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("train(RuntimeError('a private row'))", "died of RuntimeError, after step 2"),
        ("train(); sys.exit('the loss is NaN')", "exited with status 1"),
        pytest.param("train(SystemExit(3))", "exited with status 3", marks=needs_glibc),
        ("train(); os.kill(os.getpid(), 9)", "was killed"),
        ("in_a_process(lambda: train(ValueError))", "exited with status 1"),
        ("in_a_process(lambda: (train(), os.kill(os.getpid(), 9)))", "was killed"),
        ("threading.Thread(target=train, args=[ValueError]).start()", "ValueError in the thread"),
        (IN_A_POOL.format("ValueError"), "a worker of one that died of ValueError"),
    ],
)
def test_the_process_died(here, ending, cause):
    report = under_a_shell(here, ending)
    assert [code for code, _ in errors(report)] == ["training-died"]
    assert cause in next(finding.message for finding in report.findings if finding.code == "training-died")


@pytest.mark.parametrize(
    "ending",
    [
        "train(); sys.exit(0)",
        "train(); os._exit(0)",
        "train()\ntry: sys.exit(1)\nexcept SystemExit: pass",
        "in_a_process(train)",
        "train(); in_a_process(lambda: 1 / 0); threading.Thread(target=lambda: 1 / 0).start()",
        IN_A_POOL.format("None"),
    ],
)
def test_the_process_ended_well(here, ending):
    assert under_a_shell(here, ending, "python train.py; python -c '1 / 0'; true").ok


def test_a_second_try_that_ends_well(here):
    assert under_a_shell(
        here, "train(sys.argv[1:] and ValueError)", "python train.py fail || python train.py"
    ).ok


@pytest.mark.parametrize(
    ("ending", "passes"), [("1 / 0", False), ("sys.exit(2)", False), ("sys.exit()", True)]
)
def test_a_save_in_an_exit_hook(here, ending, passes):
    Path("train.py").write_text(f"{SCRIPT}\ntrain(); atexit.register(run.save); {ending}")
    python(here, "train.py", status={"1 / 0": 1, "sys.exit(2)": 2}.get(ending, 0))
    assert errors(asrun.verify("out")) == [("training-died", "provenance/manifest.json")] * (not passes)


class EarlyStop(Exception):
    pass


def step(run):
    with run.step():
        asrun.observe("lr", 0.1)


@pytest.mark.parametrize(
    ("error", "passes"),
    [(MemoryError(), False), (KeyboardInterrupt(), False), (SystemExit(0), True), (EarlyStop(), True)],
)
def test_a_save_in_finally(run, error, passes):
    run.configure("lr", 0.1, checks.close())
    with pytest.raises(type(error)):
        try:
            step(run)
            raise error
        finally:
            report = run.save()
    assert report.ok == asrun.verify("out").ok == passes


def test_a_training_that_goes_on_after_an_exception(run):
    run.configure("lr", 0.1, checks.close())
    try:
        step(run)
        raise MemoryError
    except MemoryError:
        assert not run.save().ok
        step(run)
        assert run.save().ok
