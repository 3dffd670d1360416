import os

import pytest

import asrun
from asrun_verify.judging import judge

os.environ["ASRUN_RAISE"] = "1"  # A bug in a check is an exception here, and in every process started here.


@pytest.fixture(autouse=True)
def own_environment():
    """A recorder finds its run through the environment, so no test may inherit another's."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def ledger(monkeypatch):
    """Writes down what each check concluded, for test_every_check.py to audit."""
    path, real = os.environ.get("CHECK_LEDGER"), judge.judge_pair

    def judge_pair(check, asked, subject):
        pair = real(check, asked, subject)
        if pair:
            with open(path, "a") as file:
                print(pair.check, pair.verdict, file=file)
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
