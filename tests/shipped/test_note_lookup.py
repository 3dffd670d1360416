"""Adoptions and measurements, and how notes are found after the artifact changed."""

import shutil

import pytest

import asrun
from asrun import checks
from asrun.api.annotate import retract, write_note
from asrun_schema.manifest import Manifest
from asrun_schema.note import Adoption, Measured
from shipped.saved_runs import codes, field, recorded, sealed, unrecorded, verdicts, weights

CHANGES = {
    "file-changed": lambda out: (out / "model.safetensors").write_bytes(weights(7)),
    "file-missing": lambda out: (out / "tokenizer.json").unlink(),
    "file-added": lambda out: (out / "adapter_config.json").write_text("{}"),
}


def adopt(folder, notes=None):
    return write_note(folder, Adoption(sealed(folder)), notes)


def measure(folder, name="score", asked=3, seen=3, **options):
    manifest = Manifest("asrun-manifest", 1, "tests", [], [field(name, asked, checks.count())])
    return write_note(folder, Measured(manifest, {name: [seen]}), **options)


@pytest.mark.parametrize("code", CHANGES)
@pytest.mark.parametrize("place", ["beside", "shared", "copied"])
def test_a_change_after_adoption_is_found(tmp_path, code, place):
    out, store = unrecorded(tmp_path / "out"), None if place == "beside" else tmp_path / "store"
    adopt(out, store)
    out = shutil.copytree(out, tmp_path / "copy") if place == "copied" else out
    assert codes(asrun.verify(out, notes=store)) == []
    CHANGES[code](out)
    report = asrun.verify(out, notes=store)
    assert (report.mode, report.status) == ("reconstructed", "fail")
    assert code in codes(report)


def test_a_directory_with_everything_replaced_is_still_held_to_its_adoption(tmp_path):
    adopt(out := unrecorded(tmp_path / "out"))
    assert codes(asrun.verify(unrecorded(out, seed=1))) == ["file-changed"] * 2
    adopt(out)
    assert codes(asrun.verify(out)) == []


def test_a_sibling_run_and_a_checkpoint_are_no_changed_copies(tmp_path):
    out, store = unrecorded(tmp_path / "out"), tmp_path / "store"
    (unrecorded(out / "checkpoint-5") / "train_results.json").unlink()
    adopt(out, store)
    assert codes(asrun.verify(out / "checkpoint-5", notes=store)) == []
    asrun.annotate(out, field="rows", wrong="w", not_wrong="n", notes=store)
    report = asrun.verify(unrecorded(tmp_path / "sibling", seed=1), notes=store)
    assert (codes(report), report.notes) == ([], [])


def test_a_rerun_with_the_same_weights_is_no_changed_copy_and_an_edited_record_is(tmp_path):
    (unrecorded(tmp_path / "out") / "training_args.bin").write_text("out")
    adopt(tmp_path / "out", store := tmp_path / "store")
    other = shutil.copytree(tmp_path / "out", tmp_path / "other")
    (other / "train_results.json").write_text('{"train_runtime": 99}')
    assert codes(asrun.verify(other, notes=store)) == ["file-changed"]
    (other / "training_args.bin").write_text("other")
    report = asrun.verify(other, notes=store)
    assert (codes(report), "notes-on-other-content" in codes(report, "warning")) == ([], True)


@pytest.mark.parametrize("code", CHANGES)
def test_a_correction_outlives_a_change_and_can_still_be_retracted(tmp_path, code):
    out, store = unrecorded(tmp_path / "out"), tmp_path / "store"
    note = asrun.annotate(out, field="rows", wrong="w", not_wrong="n", notes=store)
    CHANGES[code](moved := out.rename(tmp_path / "moved"))
    assert "correction" in codes(asrun.verify(moved, notes=store))
    retract(moved, note[:8], "mistaken", store)
    assert "correction" not in codes(asrun.verify(moved, notes=store))


def test_a_new_run_in_the_same_place_is_told_of_the_old_notes_and_passes(tmp_path):
    asrun.annotate(recorded(tmp_path / "out"), field="rows", wrong="w", not_wrong="n")
    report = asrun.verify(recorded(tmp_path / "out", seed=1))
    assert report.ok
    assert "notes-on-other-content" in codes(report, "warning")


def test_a_measurement_is_judged_until_it_is_superseded(tmp_path):
    first = measure(out := recorded(tmp_path / "out"), seen=2)
    assert codes(asrun.verify(out)) == ["count"]
    measure(out, supersedes=[first])
    report = asrun.verify(out)
    assert (report.status, verdicts(report)["score"]) == ("pass", "confirmed")


def test_a_measurement_makes_no_pass(tmp_path):
    (bare := tmp_path / "bare").mkdir()
    (bare / "data.txt").write_text("x")
    measure(bare)
    report = asrun.verify(bare)
    assert (report.status, verdicts(report)["score"]) == ("error", "confirmed")

    measure(failed := recorded(tmp_path / "failed", rows_seen=7), "rows", 8, 8)
    assert verdicts(asrun.verify(failed))["rows"] == "contradicted"

    measure(out := recorded(tmp_path / "out"))
    (tmp_path / "policy.toml").write_text('require = ["score"]')
    assert codes(asrun.verify(out, policy=tmp_path / "policy.toml")) == ["required-field"]
