"""A full disk, a read-only directory, and files that change under the reader."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import asrun
from asrun_verify.errors import CannotJudge
from asrun_verify.record.seal import take_seal
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.scan import Scanner
from asrun_verify.storage.tree import LocalTree
from asrun_verify.verify import Options, verify, verify_files
from runs import MANIFEST, call, errors, python, verdicts

TRAINING = """
import os, resource, sys
import asrun

def limit(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

def fill():
    with open("ballast", "wb", buffering=0) as file:
        try:
            while file.write(bytes(4096)):
                pass
        except OSError:
            pass

def reach(point):
    for action in sys.argv[1:]:
        if action.startswith(point + ":"):
            eval(action.partition(":")[2])

reach("start")
run = asrun.start("out")
run.configure("lr", 0.1, asrun.checks.close(where="step"))
for step in range(500):
    reach(f"step{step}")
    with run.step():
        asrun.observe("lr", 0.1)
    if step == 250:
        run.checkpoint()
reach("save")
print(run.save().status)
"""
NOTE = ["annotate", "out", "--field", "rows", "--wrong", "doubled", "--not-wrong", "the rest"]


def train(folder, *actions, under=()):
    (folder / "out").mkdir(exist_ok=True)
    return call(folder, *under, sys.executable, "-B", "-c", TRAINING, *actions)


@pytest.fixture
def small_disk(here):
    disk = here / "disk"
    disk.mkdir()
    words = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(words, capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs; the tests with a file size limit stand in")
    yield disk
    subprocess.run(["umount", disk], check=True)


@pytest.fixture
def bound_by_permissions():
    """What to run a command under, so that permission bits hold for it."""
    if os.getuid():
        return []
    words = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", "--inh-caps=-all"]
    if not shutil.which("setpriv") or subprocess.run([*words, "true"], capture_output=True).returncode:
        pytest.skip("root ignores permission bits, and setpriv cannot take that from it here")
    return words


@pytest.mark.parametrize("point", ["start", "step10", "step400", "save"])
def test_the_training_outlives_a_limit_on_file_size(here, point):
    done = train(here, f"{point}:limit(100)")
    assert done.stdout == "error\n"
    assert "Traceback" not in done.stderr
    assert not asrun.verify("out").ok
    assert list(Path("out").rglob("*.asrun")) == []


@pytest.mark.parametrize("point", ["step0", "step10", "step400", "save"])
def test_the_training_outlives_a_full_disk(small_disk, point):
    done = train(small_disk, f"{point}:fill()")
    assert done.stdout == "error\n"
    assert "Traceback" not in done.stderr
    report = asrun.verify(small_disk / "out")
    assert not report.ok
    if point in ("step400", "save"):  # What was published before is still there.
        assert verdicts(report)["lr"] == "confirmed"


def test_rows_that_were_lost_for_a_while_confirm_nothing(here):
    done = train(here, "step300:limit(100)", "step310:limit(resource.RLIM_INFINITY)")
    assert done.stdout == "fail\n"
    assert done.stderr.count("recording stopped, and the training goes on") == 1
    assert errors(asrun.verify("out")) == [("unobserved", "lr")]


def test_rows_that_were_lost_while_the_spool_was_read_only_confirm_nothing(here, bound_by_permissions):
    lock = "step300:limit(100), os.chmod(os.environ['ASRUN_PART'], 0o555)"
    unlock = "step310:limit(resource.RLIM_INFINITY), os.chmod(os.environ['ASRUN_PART'], 0o755)"
    assert train(here, lock, unlock, under=bound_by_permissions).stdout == "fail\n"
    assert errors(asrun.verify("out")) == [("unobserved", "lr")]


def test_a_seal_that_cannot_be_written_again_is_not_half_written(out, here):
    assert train(here, "start:limit(1000)").stdout == "error\n"
    assert verdicts(asrun.verify(out))["rows"] == "confirmed"


def test_the_training_outlives_a_read_only_directory(here, bound_by_permissions):
    (here / "out").mkdir(0o555)
    done = train(here, under=bound_by_permissions)
    assert done.stdout == "error\n"
    assert "Permission denied" in done.stderr
    (here / "out").chmod(0o755)
    call(here, *MANIFEST, "recover", "out")
    assert verdicts(asrun.verify("out"))["lr"] == "confirmed"


def test_a_read_only_working_directory_is_recorded_from_another_spool(
    here, bound_by_permissions, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(here))
    (here / "locked/out").mkdir(parents=True)
    (here / "locked").chmod(0o555)
    assert train(here / "locked", under=bound_by_permissions).stdout == "pass\n"


def test_the_training_outlives_its_working_directory(here):
    (here / "gone").mkdir()
    done = train(here / "gone", "step5:__import__('shutil').rmtree(os.getcwd())")
    assert "Traceback" not in done.stderr


def test_a_read_only_artifact_verifies_and_a_note_says_where_else_to_go(out, here, bound_by_permissions):
    for path in [here, out, *out.rglob("*")]:
        path.chmod(0o555)
    call(here, *bound_by_permissions, *MANIFEST, "verify", "out")
    assert "--notes" in call(here, *bound_by_permissions, *MANIFEST, *NOTE, status=2).stderr


def test_a_file_that_may_not_be_read_is_no_pass(out, here, bound_by_permissions):
    (out / "vocab.txt").chmod(0)
    done = call(here, *bound_by_permissions, *MANIFEST, "verify", "out", status=1)
    assert "vocab.txt cannot be checked: Permission denied" in done.stdout


def test_a_note_that_does_not_fit_leaves_nothing(out, here):
    limited = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (50, 50)); import asrun.__main__"
    assert "File too large" in python(here, "-B", "-c", limited, *NOTE, status=2).stderr
    assert [path for path in (here / "out.notes").rglob("*") if path.is_file()] == []
    assert asrun.verify(out).ok


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_report_that_cannot_be_written_is_not_a_failed_run(out, here, unbuffered):
    with open("/dev/full", "w") as full:
        done = call(
            here, *MANIFEST, "verify", "out", stdout=full, status=2, env={"PYTHONUNBUFFERED": unbuffered}
        )
    assert done.stderr == "error: [Errno 28] No space left on device\n"


def overwrite(path):
    """Bytes that have been hashed already, so that the digest alone would not show it."""
    with open(path, "r+b") as file:
        file.write(b"x")
    os.utime(path, (1, 1))


def append(path):
    with open(path, "ab") as file:
        file.write(b"x")


def replace(path):
    shutil.copy(path, "copy")
    os.replace("copy", path)


CHANGES = [overwrite, append, replace, os.unlink, lambda path: os.truncate(path, 100)]


def once(change, path):
    pending = [path]
    return lambda *_: pending and change(pending.pop())


@pytest.fixture
def large(run):
    save_file({"w": np.ones(1 << 19, "f4")}, "out/model.safetensors")
    run.configure("rows", 3, asrun.checks.count())
    asrun.observe("rows", 3)
    assert run.save().ok
    return "out/model.safetensors"


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_while_it_is_verified(large, change):
    report = verify("out", Options(), once(change, large))
    *damage, last = [finding for finding in report.findings if finding.severity == "error"]
    assert [finding.code for finding in damage] == ["weights_intact"] * (change is overwrite)
    assert (last.code, last.path) == ("file-unreadable", "model.safetensors")
    assert "changed while it was being read" in last.message


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_while_it_is_sealed(large, change):
    with pytest.raises(CannotJudge, match="changed while it was being read"):
        take_seal(Scanner(LocalTree("out"), once(change, large)))


def to_fifo(path):
    os.unlink(path)
    os.mkfifo(path)


@pytest.mark.parametrize("change", [append, to_fifo])
@pytest.mark.parametrize("name", ["model.safetensors", "vocab.txt"])
def test_a_file_that_changes_after_it_is_listed(out, name, change):
    files = Files(LocalTree(out))
    assert name in files
    change(out / name)
    assert errors(verify_files(files, Options())) == [("file-unreadable", name)]


def test_a_count_out_of_range_does_not_spoil_the_evidence(run):
    run.configure("lr", 0.1, asrun.checks.close(where="step"))
    with run.step(tokens=2**70):
        asrun.observe("lr", 0.1)
    assert run.save().ok
