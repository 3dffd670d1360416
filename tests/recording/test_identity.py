import json
import os
import zipfile
from pathlib import Path

import pytest

import asrun
from asrun.recorder.identity import redacted
from runs import errors, git, python, repository, verdicts, warnings

TRAIN = """
import os, sys
import asrun

run = asrun.start("out")
run.configure("n", 1, asrun.checks.count())
import model
asrun.observe("n", 1)
os.system(os.environ.get("MEANWHILE", "true"))
run.save()
"""


@pytest.fixture
def commit(here):
    return repository(here, train=TRAIN, model="WIDTH = 1\n", unused="")


def train(here, *words, **env):
    python(here, "train.py", *words, env=env)
    report = asrun.verify("out")
    return report, report.launches[0].identity


def test_a_clean_launch(here, commit):
    report, identity = train(here)
    assert (identity.code.state, identity.code.commit, identity.code.diff_sha256) == ("clean", commit, None)
    assert verdicts(report)["code.commit"] == "confirmed"
    assert report.findings == []
    assert {"python", "asrun", "numpy"} <= identity.libraries.keys()
    assert git(here, "status", "--porcelain") == ""


def test_commits_that_land_mid_run_change_nothing(here, commit):
    landing = (
        "echo 'WIDTH = 2' > model.py && git -c user.name=t -c user.email=t@example.invalid commit -qam later"
    )
    report, identity = train(here, MEANWHILE=landing)
    assert git(here, "rev-parse", "HEAD") != commit == identity.code.commit
    assert verdicts(report)["code.commit"] == "confirmed"


@pytest.mark.parametrize("meanwhile", ["true", "git checkout -q model.py"])
def test_a_dirty_file_that_was_imported_contradicts(here, commit, meanwhile):
    Path("model.py").write_text("WIDTH = 2\n")
    report, identity = train(here, MEANWHILE=meanwhile)
    assert errors(report) == [("imported_code", "code.commit")]
    assert "model.py" in report.findings[0].message
    assert (identity.code.state, identity.code.changed) == ("dirty", ["model.py"])


def test_a_dirty_file_that_was_not_imported_is_a_warning(here, commit):
    digests = set()
    for text in ("A = 1\n", "A = 2\n"):
        Path("unused.py").write_text(text)
        report, identity = train(here)
        digests.add(identity.code.diff_sha256)
        assert report.ok
        assert "unused.py" in warnings(report)[0].message
    assert len(digests) == 2


def test_an_untracked_import_contradicts_and_an_ignored_one_does_not(here, commit):
    git(here, "rm", "-q", "--cached", "model.py")
    git(here, "commit", "-qm", "untrack")
    assert "model.py (untracked)" in train(here)[0].findings[0].message
    Path(".git/info/exclude").write_text("model.py\n")
    assert train(here)[0].ok


@pytest.mark.parametrize("afterwards", ["", "importlib.invalidate_caches()"])
@pytest.mark.parametrize("misses", [1, 50])
def test_a_module_that_is_written_after_it_was_missed_is_an_untracked_import(here, misses, afterwards):
    polling = f"""
import importlib.util
for _ in range({misses}):
    assert importlib.util.find_spec("late") is None
open("late.py", "w").close()
os.utime(".", (0, 0))  # Python lists a folder again only if its time has changed.
{afterwards}
import late
"""
    repository(here, train=TRAIN.replace("import model", polling))
    assert "late.py (untracked)" in train(here)[0].findings[0].message


WHEEL = {
    "acme/__init__.py": "",
    "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1",
    "acme-1.dist-info/WHEEL": "Wheel-Version: 1.0",
    "acme-1.dist-info/RECORD": "acme/__init__.py,sha256=47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU,0",
}


def test_what_pip_put_into_the_checkout_is_a_library_until_it_is_edited_or_committed(here, commit):
    with zipfile.ZipFile("acme-1-py3-none-any.whl", "w") as wheel:
        for name, text in WHEEL.items():
            wheel.writestr(name, text)
    python(here, "-m", "pip", "install", "--no-index", "--target", "libs", "acme-1-py3-none-any.whl")
    Path("model.py").write_text("import sys\nsys.path.append('libs')\nimport acme\n")
    git(here, "commit", "-qam", "use it")
    assert verdicts(train(here)[0])["code.commit"] == "confirmed"

    Path("libs/acme/__init__.py").write_text("import acme.patch\n")
    Path("libs/acme/patch.py").touch()
    message = train(here)[0].findings[0].message
    assert "libs/acme/__init__.py (untracked)" in message and "libs/acme/patch.py (untracked)" in message

    git(here, "add", "libs")
    git(here, "commit", "-qm", "keep the edits")
    Path("libs/acme/__init__.py").write_text("")  # As pip installed it, and no longer as committed.
    assert train(here)[0].findings[0].message.endswith("commit: libs/acme/__init__.py")


def test_a_checkout_with_crlf_line_ends_is_clean(here, commit):
    git(here, "config", "core.autocrlf", "true")
    Path("model.py").write_bytes(b"WIDTH = 1\r\n")
    assert verdicts(train(here)[0])["code.commit"] == "confirmed"


@pytest.mark.parametrize("breakage", [{"PATH": ""}, {"GIT_DIR": "nowhere"}])
def test_a_git_failure_is_unknown_and_never_clean(here, commit, breakage):
    report, identity = train(here, **breakage)
    assert (identity.code.state, identity.code.commit) == ("unknown", None)
    assert "git" in identity.code.reason
    assert verdicts(report)["code.commit"] == "unobserved"


@pytest.mark.parametrize(
    "words",
    [
        ["--hub_token", "SECRET"],
        ["--api-key=SECRET"],
        ["+auth.password=SECRET"],
        ["--data", "https://user:SECRET@example.invalid/rows"],
        ["--data", "https://example.invalid/rows?X-Amz-Signature=SECRET"],
        ["--kwargs", '{"token": "SECRET"}'],
        ["-c", "HF_TOKEN=SECRET python train.py"],
        ["hf_SECRET" + "a" * 30],
    ],
)
def test_secrets_leave_the_command_line(words):
    assert "SECRET" not in " ".join(redacted(["/opt/python", *words]))


def test_ordinary_words_stay_on_the_command_line():
    words = ["train.py", "--eos_token", "</s>", "--max_tokens=5", "lr=1e-3"]
    assert redacted(["/opt/python", *words]) == ["python", *words]


def test_the_published_record_has_no_secret_home_path_or_long_text(run, here):
    text = "a row of the training data\nand its second line"
    run.configure_all(
        {
            "hub_token": "SECRET",
            "init": {"token": "SECRET"},
            "data": f"{Path.home()}/rows",
            "at": str(here / "x"),
        }
    )
    run.configure("sample", text, asrun.checks.equal(where="anywhere"))
    asrun.observe("sample", text)
    run.save()
    written = "".join(path.read_text() for path in Path("out").rglob("*.json*"))
    assert not any(
        leak in written
        for leak in ("SECRET", f'"{Path.home()}/', str(here), "training data", os.environ["PATH"])
    )
    assert "~/rows" in json.dumps(written)
