"""A folder above a record, or a file beside one, is judged by that record."""

import shutil
from pathlib import Path

import pytest

import asrun
from runs import ROOT, errors, manifest


def copy(fixture, to):
    return Path(shutil.copytree(ROOT / "fixtures" / fixture, to))


def weights_of(folder):
    return next(folder.glob("*.safetensors"))


def damage(path):
    data = path.read_bytes()
    path.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


@pytest.mark.parametrize("inner", ["out/epoch_0", "out/detect/train/weights"])
def test_a_record_in_a_folder_below(here, inner):
    folder = copy("healthy", inner)
    report = asrun.verify("out")
    assert (report.status, report.mode, report.path) == ("pass", "recorded", inner)
    assert f"the one in {inner} was used" in str(report)

    damage(weights_of(folder))
    assert ("file-changed", weights_of(folder).name) in errors(asrun.verify("out"))


@pytest.mark.parametrize(("second", "status"), [("healthy", "pass"), ("fault-template", "fail")])
def test_every_record_below_counts(here, second, status):
    copy("healthy", "out/a")
    copy(second, "out/b")
    copy("healthy", "out/c")
    report = asrun.verify("out")
    assert report.status == status
    assert all(f"out/{name}" in str(report) for name in "abc")


def test_a_record_below_does_not_speak_for_an_unrecorded_model_above_it(here):
    copy("finished/lora", "out")
    copy("healthy", "out/earlier")
    assert (asrun.verify("out").mode, asrun.verify("out").status) == ("reconstructed", "pass")

    copy("fault-template", "out/other")
    assert asrun.verify("out").status == "fail"


@pytest.mark.parametrize(("fixture", "status"), [("healthy", 0), ("fault-template", 1)])
def test_one_file_of_a_recorded_folder(here, fixture, status):
    weights = weights_of(copy(fixture, "out"))
    assert (manifest("verify", weights).exit_code, asrun.verify(weights).mode) == (status, "recorded")


def test_a_file_that_the_record_does_not_list(here):
    shutil.copy(weights_of(copy("healthy", "out")), "out/later.safetensors")
    assert errors(asrun.verify("out/later.safetensors")) == [("file-added", "later.safetensors")]


def test_a_note_on_the_file_itself_still_counts(here):
    weights = weights_of(copy("healthy", "out"))
    words = ["--field", "weights", "--wrong", "another run's", "--not-wrong", "the log", "--author", "tests"]
    assert manifest("annotate", weights, *words, "--notes", "store").exit_code == 0
    report = asrun.verify(weights, notes="store")
    assert (report.status, len(report.notes)) == ("fail", 1)
