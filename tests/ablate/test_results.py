"""Where the results go, how long they hold, and what noise and ranks do to them."""

import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

from trying import ablate, record, verdicts, write

import asrun
from runs import ROOT, errors, manifest, python
from runs import verdicts as verdicts_of

pytestmark = pytest.mark.slow
CACHED = "cached.py --length 8 --mask_first 3"


@pytest.fixture
def cached(here):
    shutil.copy(ROOT / "examples/cached.py", here)
    return here


def test_experiments_before_a_launch_enter_its_record(cached):
    report = ablate(cached, CACHED)
    assert (report["mode"], verdicts(report)) == (
        "experiment",
        {"length": "confirmed", "mask_first": "confirmed"},
    )
    assert "the earlier results stand" in ablate(cached, CACHED)["said"]

    record(cached, CACHED)
    assert asrun.verify("out", strict=True).ok

    # Now there is a cache, which the experiments did not find.
    assert "manifest ablate" in record(cached, CACHED).stderr
    assert errors(asrun.verify("out", strict=True)) == [("unpaired", "length"), ("unpaired", "mask_first")]


@pytest.mark.parametrize("stale", [False, True])
def test_a_cache_hides_a_key_only_if_it_was_there_before_the_run(cached, stale):
    if stale:
        python(cached, "cached.py")
    record(cached, CACHED)
    sealed = Path("out/provenance/manifest.json").read_bytes()

    report = ablate(cached, CACHED, status=int(stale))

    wanted = {"length": "confirmed", "mask_first": "contradicted" if stale else "confirmed"}
    assert verdicts(report) == wanted
    assert wanted.items() <= verdicts_of(asrun.verify("out")).items()
    assert not asrun.verify("out", strict=True).ok, "a note is not sealed, so it cannot satisfy --strict"
    assert "experiments on length, mask_first" in manifest("notes", "out").stdout
    assert Path("out/provenance/manifest.json").read_bytes() == sealed


NOISY = """
import os, sys
given = {name: float(value) for name, value in (word.split("=") for word in sys.argv[1:])}
train(given["strong"] + 1e-9 * given["faint"], noise=lambda: os.urandom(1)[0] * 1e-6)
"""


def test_a_key_must_act_beyond_the_noise(here):
    write(here, NOISY)
    report = ablate(here, "train.py strong=2 faint=1 idle=3")

    assert verdicts(report) == {"strong": "confirmed", "faint": "unobserved", "idle": "unobserved"}
    assert "unchanged runs differ among themselves" in report["said"]


RANKS = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--second_weight", type=float)
parser.add_argument("--idle", type=float)
args = parser.parse_args()
torch.distributed.init_process_group("gloo")
train(args.second_weight if torch.distributed.get_rank() else 1.0)
torch.distributed.barrier()
"""


def test_a_key_that_acts_on_one_rank_under_torchrun(here):
    write(here, RANKS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master_addr=127.0.0.1", f"--master_port={free.getsockname()[1]}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", *meeting]

    keys = ["--key=second_weight", "--key=idle=5"]
    report = ablate(here, "train.py --second_weight 2 --idle 3", *keys, launcher=launcher, status=1)

    assert verdicts(report) == {"second_weight": "confirmed", "idle": "contradicted"}


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("raise RuntimeError('no data')", [], "RuntimeError: no data"),
        ("print('done')", [], "took no optimizer step"),
        ("pass", ["--steps=0"], "give a number above 0"),
        ("pass", ["--config=absent.yaml"], "absent.yaml"),
    ],
)
def test_what_cannot_be_tried_says_why(here, source, options, cause):
    Path("train.py").write_text(source)
    report = ablate(here, "train.py", *options, status=2)
    assert cause in report["findings"][0]["message"]


RACE = """
import itertools, os, sys
given, steps = dict(word.split("=") for word in sys.argv[1:]), itertools.count(1)
def noise():
    race = int.from_bytes(os.urandom(2), "big") * 1e-4 if given["idle"] != "4" else 0
    return (race + float(given["late"])) * (next(steps) == 3)
train(noise=noise)
"""


def test_a_difference_that_begins_late_must_come_twice(here):
    write(here, RACE)
    assert verdicts(ablate(here, "train.py idle=4 late=4")) == {"idle": "unobserved", "late": "confirmed"}


SAVES = """
import pickle, sys
given = {name: int(value) for name, value in (word.split("=") for word in sys.argv[1:])}
steps = iter(range(1, 100))
def each_step():
    step = next(steps)
    if step % given["save_every"] == 0:
        torch.save(torch.ones(3), f"step{step}.pt")
    if step == 3:
        open("config.pkl", "wb").write(pickle.dumps((given, 0.5)))
    return 0.0
train(steps=50, noise=each_step)
"""


def test_an_interval_of_saving_acts_and_a_key_that_is_only_saved_does_not(here):
    write(here, SAVES)
    report = ablate(here, "train.py save_every=40 idle=4")
    assert verdicts(report) == {"save_every": "confirmed", "idle": "unobserved"}


STUCK = """
import sys, stuck_at_exit
train({"sum": 1.0, "mean": 0.5}[sys.argv[1].partition("=")[2]])
"""


def test_a_trial_that_fails_and_cannot_exit_is_not_waited_for(here, monkeypatch):
    Path("libraries/stuck_at_exit-1.dist-info").mkdir(parents=True)
    Path("libraries/stuck_at_exit.py").write_text("import atexit, time\natexit.register(time.sleep, 1e5)")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("libraries"), prepend=os.pathsep)
    write(here, STUCK)
    said = ablate(here, "train.py reduction=sum", "--key=reduction=max", status=2)["said"]
    assert "with max instead, the run fails (KeyError)" in said


NEW_FOLDER = """
import os, shutil, sys
os.mkdir("out")
shutil.copy2("notes.txt", "out")
torch.save(train(float(sys.argv[1].partition("=")[2])).state_dict(), "out/model.pt")
"""


def test_a_script_that_wants_a_new_folder_and_copies_an_old_file_into_it(here):
    write(here, NEW_FOLDER)
    Path("notes.txt").touch()
    os.utime("notes.txt", (1e9, 1e9))
    manifest("run", "--", sys.executable, "train.py", "weight=2")
    assert verdicts(ablate(here, "train.py weight=2")) == {"weight": "confirmed"}


JOINS = """
import sys, yaml
config = yaml.safe_load(open(f"configs/{sys.argv[2]}.yaml"))
train(config["weight"] + 0 * config["spare"])
"""


def test_the_keys_of_a_config_whose_path_the_script_puts_together(here):
    write(here, JOINS)
    Path("configs").mkdir()
    Path("configs/small.yaml").write_text("weight: 2\nspare: 1\n")
    report = ablate(here, "train.py --config small", status=1)
    assert verdicts(report) == {"weight": "confirmed", "spare": "contradicted"}


WRITES_CODE = """
import os, sys
folder = sys.argv[1].partition("=")[2]
if not os.path.exists(f"{folder}/metric.py"):
    os.makedirs(folder)
    with open(f"{folder}/metric.py", "w") as file:
        file.write("SCALE = 1")
sys.path.append(folder)
import metric
torch.save(train(metric.SCALE * float(sys.argv[2].partition("=")[2])).state_dict(), "out/model.pt")
"""


@pytest.mark.parametrize(
    ("folder", "edited", "is_noted"),
    [(".cache", False, True), (".cache", True, False), ("lib", False, False)],
)
def test_code_that_the_run_put_in_a_cache_is_no_edit(here, folder, edited, is_noted):
    write(here, WRITES_CODE)
    Path("out").mkdir()
    record(here, words := f"train.py code={folder} weight=2")
    if edited:
        Path(folder, "metric.py").write_text("SCALE = 2.0")
    said = ablate(here, words, "--key=weight")["said"]
    assert ("had other code or keys" not in said) == is_noted
    assert (verdicts_of(asrun.verify("out"))["weight"] == "confirmed") == is_noted
