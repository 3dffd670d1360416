import os
import tempfile
from pathlib import Path

import pytest

import asrun
from asrun_verify.judging import judge

os.environ["ASRUN_RAISE"] = "1"  # A bug in a check is an exception here, and in every process started here.
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp()  # The secret that keys the digests of examples.


def pytest_runtest_logreport(report):
    """CI lists the tests that pass with no torch, and does not run them again with the training stack."""
    if (path := os.environ.get("LIST_PASSED")) and report.when == "call" and report.passed:
        with open(path, "a", encoding="utf-8") as file:
            print(report.nodeid, file=file)


def pytest_collection_modifyitems(config, items):
    if path := os.environ.get("DESELECT_PASSED"):
        passed = set(Path(path).read_text("utf-8").splitlines())
        passed -= {item.nodeid for item in items if item.get_closest_marker("also_with_torch")}
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


@pytest.fixture(autouse=True)
def own_environment():
    """A recorder finds its run through the environment, so no test may inherit another's."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


FOR_ANY_NAME = {"ranks_asked", "count"}
"""These checks judge a field whatever it is called, so its name is the user's or a framework's."""


@pytest.fixture(autouse=True)
def ledger(monkeypatch):
    """Writes down what each check concluded, for test_every_check.py to audit."""
    path, real = os.environ.get("CHECK_LEDGER"), judge.judge_pair

    def judge_pair(check, asked, context):
        pair = real(check, asked, context)
        if pair:
            with open(path, "a") as file:
                print(pair.check, pair.verdict, file=file)
                is_judged = pair.verdict in ("confirmed", "contradicted")
                if asked.origin == "default" and is_judged and pair.check not in FOR_ANY_NAME:
                    print("unasked", asked.name, file=file)
        return pair

    if path:
        monkeypatch.setattr(judge, "judge_pair", judge_pair)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory, outside any checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    return tmp_path


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch, pytestconfig):
    """Hides this project's own checkout too, or an uncommitted edit would fail every run's code.commit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(pytestconfig.rootpath))


@pytest.fixture
def run(here):
    """A launch under way, whose directory is `out`."""
    (here / "out").mkdir()
    return asrun.start("out")
