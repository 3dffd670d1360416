"""One test decides whose code a file is."""

import json
import os
from pathlib import Path

import pytest

import asrun
from asrun import checks
from asrun.recorder.user_code import Owner, owner_of
from runs import git, python, repository


@pytest.mark.parametrize(
    ("path", "owner"),
    [
        ("ml-packages/train.py", Owner.USER),
        ("my-site-packages/train.py", Owner.USER),
        ("env/lib/site-packages/stack/train.py", Owner.SITE_PACKAGES),
        ("usr/lib/dist-packages/stack.py", Owner.SITE_PACKAGES),
        ("trl/trl/__init__.py", Owner.LIBRARY_CHECKOUT),
        ("trl/examples/sft.py", Owner.USER),
        ("project/trl/__init__.py", Owner.USER),
    ],
)
def test_a_file_belongs_to_whoever_owns_its_place(here, path, owner):
    for each in (here / path, here / "project/__init__.py"):
        each.parent.mkdir(parents=True, exist_ok=True)
        each.touch()
    assert owner_of(str(here / path)) is owner


def test_python_and_asrun_are_not_the_users():
    files = [json.__file__, asrun.__file__, checks.Check.ref.__code__.co_filename, "<string>"]
    assert list(map(owner_of, files)) == [Owner.PYTHON, Owner.ASRUN, Owner.ASRUN, Owner.NO_FILE]


def test_a_library_that_pip_put_on_pythonpath_is_not_the_users_code(here, monkeypatch):
    for folder in ("installed/x-1.dist-info", "own", "job/x-1.dist-info"):
        Path(folder).mkdir(parents=True)
    folders = [str(here / name) for name in ("installed", "own", "job")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(folders), prepend=os.pathsep)
    ask = "from asrun.recorder.user_code import is_users_file as f; "
    ask += f"print([f(folder + '/x.py') for folder in {folders!r}])"
    assert python(here / "job", "-c", ask).stdout.strip() == "[False, True, True]"


@pytest.mark.parametrize("folder", ["code", "ml-packages"])
def test_an_edit_to_an_instruments_helper_changes_its_digest_in_any_folder_of_the_users(here, folder):
    (here / folder).mkdir()
    ask = "import metric; from asrun.measurements.instruments import identify; print(identify(metric.score))"
    seen = set()
    for body in ("1", "1 + 1"):
        (here / folder / "metric.py").write_text(f"def part(): return {body}\ndef score(x): return part()\n")
        seen.add(python(here / folder, "-B", "-c", ask).stdout)
    assert len(seen) == 2


def test_a_library_that_pip_put_beside_the_script_is_not_the_users_code(here):
    for name in ("stack/fit.py", "stacked/own.py", "stack-1.dist-info/METADATA"):
        (here / name).parent.mkdir()
        (here / name).touch()
    (here / "stack-1.dist-info/RECORD").write_text("stack/fit.py,,\n")
    ask = "import os; from asrun.recorder.user_code import is_users_file as f; "
    ask += "print([f(os.path.abspath(name)) for name in ('stack/fit.py', 'stacked/own.py', 'train.py')])"
    assert python(here, "-c", ask).stdout.strip() == "[False, True, True]"


SIGNED = "# Stack auto generated code\nVALUE = 1\n"


@pytest.fixture
def cache(here, monkeypatch):
    """The installed library `stack` has written a module, a copy of its own and a lock into a checkout."""
    files = {
        "env/site-packages/stack/__init__.py": "",
        "env/site-packages/stack/parts/copied.py": "VALUE = 2\n",
        "job/compiled/trainer.py": SIGNED,
        "job/compiled/copied.py": "VALUE = 2\n",
        "job/compiled/.locks/trainer": "",
    }
    (here / "job").mkdir()
    (here / "job/train.py").write_text("")
    repository(here / "job")
    for name, text in files.items():
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(here / "env/site-packages"), prepend=os.pathsep)
    return here / "job/compiled"


@pytest.mark.parametrize(
    ("name", "text", "uncommitted"),
    [
        ("trainer.py", SIGNED, []),
        ("copied.py", "VALUE = 3\n", ["compiled/copied.py"]),
        ("own.py", "VALUE = 2\n", ["compiled/own.py"]),
        ("own.py", SIGNED.replace("Stack", "Nobody"), ["compiled/own.py"]),
    ],
)
def test_what_a_library_generated_is_not_uncommitted_code(cache, name, text, uncommitted):
    (cache / name).write_text(text)
    script = f"""
import sys, asrun
run = asrun.start("../out")
sys.path.append("compiled")
import trainer, copied, {name.removesuffix(".py")}
run.save()
"""
    (cache.parent / "train.py").write_text(script)
    git(cache.parent, "commit", "-qam", "train")
    python(cache.parent, "-B", "train.py")
    report = asrun.verify("out")
    about_code = [finding.message for finding in report.findings if finding.field == "code.commit"]
    assert len(about_code) == len(uncommitted)
    assert all(f"commit: {path} (untracked)" in about_code[0] for path in uncommitted)


@pytest.mark.parametrize(("text", "owner"), [("VALUE = 2\n", "GENERATED"), ("VALUE = 3\n", "USER")])
def test_a_copy_alone_in_a_librarys_cache(cache, text, owner):
    (cache.parent / "stack_cache").mkdir()
    (cache.parent / "stack_cache/copied.py").write_text(text)
    ask = "from asrun.recorder.user_code import owner_of; print(owner_of('stack_cache/copied.py').name)"
    assert python(cache.parent, "-c", ask).stdout.strip() == owner
