"""A step that writes into a recorded folder deletes only what asrun wrote and nothing still needs."""

import shutil
import sys
from pathlib import Path

import pytest

import asrun
from runs import MANIFEST, ROOT, call, errors, warnings

PREPARE = """
import os, sys
raw, name = sys.argv[2], sys.argv[4]
text = open(raw).read()
os.makedirs("prepared", exist_ok=True)
open(f"prepared/{name}", "w").write(text.upper())
open("prepared/meta.json", "w").write(str(len(text)))
"""
CAST = """
import sys
from safetensors.numpy import load_file, save_file
save_file({name: each.astype("float16") for name, each in load_file(sys.argv[1]).items()}, sys.argv[1])
"""


def step(*words, directory):
    return call(Path.cwd(), *MANIFEST, "run", f"--dir={directory}", "--", *words)


def prepare(raw, name, text="rows"):
    Path("prepare.py").write_text(PREPARE)
    if not Path(raw).exists():
        Path(raw).write_text(text)
    step(sys.executable, "prepare.py", "--data", raw, "--name", name, directory="prepared")


def inputs_of_the_chain():
    report = asrun.verify("prepared")
    assert (report.status, warnings(report)[1:]) == ("pass", [])
    return sorted(name for each in report.chain for name in each.inputs if name != "prepared")


def records_under(folder):
    return len(list(Path(folder, "provenance").rglob("manifest.json")))


def test_the_users_own_files_in_provenance_stay(here):
    Path("prepared/provenance/ancestors").mkdir(parents=True)
    own = [Path("prepared/provenance", name) for name in ("licence.txt", "rows.jsonl", "ancestors/tree.txt")]
    for path in own:
        path.write_text("{}")
    assert errors(asrun.verify("prepared")) == []

    prepare("raw.txt", "train.txt")
    prepare("other.txt", "train.txt")
    assert [path.read_text() for path in own] == ["{}"] * 3
    assert inputs_of_the_chain() == ["other.txt"]


@pytest.mark.parametrize("suffix", ["txt", "bin"])
def test_each_split_keeps_its_record_until_it_is_made_again(here, suffix):
    for split in ("train", "val", "test"):
        prepare(f"{split}_raw.txt", f"{split}.{suffix}", split)
    assert inputs_of_the_chain() == ["test_raw.txt", "train_raw.txt", "val_raw.txt"]

    prepare("val_2.txt", f"val.{suffix}", "another text")
    prepare("train_2.txt", f"train.{suffix}", "and yet another")
    assert inputs_of_the_chain() == ["test_raw.txt", "train_2.txt", "val_2.txt"]

    Path(f"prepared/test.{suffix}").write_text("edited")
    assert errors(asrun.verify("prepared")) == [("file-changed", f"test.{suffix}")]


def test_a_split_that_is_filtered_in_place_keeps_its_source(here):
    prepare("raw.txt", "train.txt")
    prepare("prepared/train.txt", "train.txt")
    assert [list(each.inputs) for each in asrun.verify("prepared").chain] == [["raw.txt"], ["prepared"]]


@pytest.fixture
def release(here):
    """A copy of a model whose training failed."""
    for fixture in ("healthy", "fault-template"):
        shutil.copytree(ROOT / "fixtures" / fixture, fixture)
    Path("release").mkdir()
    name = next(Path("healthy").glob("*.safetensors")).name
    step("cp", f"fault-template/{name}", "release/model.safetensors", directory="release")
    assert asrun.verify("release").status == "fail"
    return name


@pytest.mark.parametrize(
    "words",
    [
        [sys.executable, "-c", CAST, "release/model.safetensors"],
        ["sh", "-c", "cd release && cat model.safetensors > copy && mv copy model.safetensors"],
    ],
    ids=["seen", "unseen"],
)
def test_a_model_that_is_rewritten_in_place_keeps_its_ancestors(release, words):
    before = errors(asrun.verify("release"))
    step(*words, directory="release")
    step(*words, directory="release")
    assert errors(asrun.verify("release")) == before


def test_a_model_that_is_made_again_from_another_does_not(release):
    step("cp", f"healthy/{release}", "release/model.safetensors", directory="release")
    assert (asrun.verify("release").status, records_under("release")) == ("pass", 2)


def test_a_result_about_the_replaced_model_keeps_its_record_and_fails_nothing(release):
    step("sh", "-c", "wc -c release/model.safetensors > release/score.txt", directory="release")
    step("cp", f"healthy/{release}", "release/model.safetensors", directory="release")
    assert (asrun.verify("release").status, records_under("release")) == ("pass", 5)


def test_a_folder_that_gets_parquet_files_is_an_output_without_being_named_as_one(here):
    pytest.importorskip("pyarrow")
    script = """
import os, pyarrow, pyarrow.parquet
os.mkdir("data")
pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), "data/train.parquet")
"""
    Path("prepare.py").write_text(script)
    call(here, *MANIFEST, "run", sys.executable, "prepare.py", "--out", "data")
    assert asrun.verify("data").chain[0].kind == "data"


def test_a_later_split_that_another_program_rewrites_unseen_keeps_its_source(here):
    prepare("train_raw.txt", "train.txt")
    prepare("val_raw.txt", "val.txt")
    Path("edits.txt").write_text("s/R/X/")
    step("sed", "-i", "-f", "edits.txt", "--", "prepared/val.txt", directory="prepared")
    assert inputs_of_the_chain() == ["edits.txt", "train_raw.txt", "val_raw.txt"]
