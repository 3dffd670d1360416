"""A sealed directory lives on: commands that are not Python add to it, and copy from it."""

import json
import shutil
from pathlib import Path

import pytest

import asrun
from runs import ROOT, errors, manifest, verdicts, warnings


@pytest.fixture
def out(here):
    return shutil.copytree(ROOT / "fixtures/healthy", here / "out")


def shell(line, *options):
    assert manifest("run", *options, "--", "sh", "-c", line).exit_code == 0


def test_results_are_sealed_as_a_further_step(out):
    before = asrun.verify("out")
    for score in ("0.5", "0.6"):
        shell(f"echo {score} > out/score.txt")

    after = asrun.verify("out")
    assert (after.findings, after.manifest_digest) == (before.findings, before.manifest_digest)
    assert [(each.name, each.place) for each in after.chain] == [("out", "own"), ("score.txt", "later")]

    Path("out/score.txt").write_text("0.9\n")
    assert errors(asrun.verify("out")) == [("file-changed", "score.txt")]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("echo >> out/config.json", ("file-changed", "config.json")),
        ("echo {} > out/adapter_config.json", ("file-added", "adapter_config.json")),
    ],
)
def test_a_further_step_cannot_change_the_model(out, line, error):
    shell(line, "--dir=out")
    assert error in errors(asrun.verify("out"))


@pytest.mark.parametrize(("fixture", "status"), [("healthy", "pass"), ("fault-template", "fail")])
def test_a_copy_is_no_better_than_what_was_copied(here, fixture, status):
    shutil.copytree(ROOT / "fixtures" / fixture, "out")
    Path("pack.sh").write_text("mkdir packed && cp out/model.safetensors packed")
    assert manifest("run", "--dir=packed", "--input=out", "--", "sh", "pack.sh").exit_code == 0
    shutil.rmtree("out")

    report = asrun.verify("packed")
    assert (report.status, verdicts(report)["weights"]) == (status, "unobserved")  # As its source's were.
    assert ", but those of out were not confirmed" in report.fields[0].pairs[0].observed

    shutil.rmtree("packed/provenance/ancestors")
    assert ("evidence-unreadable", None) in errors(asrun.verify("packed"))


def test_an_evaluation_that_fails_leaves_a_warning_while_its_files_are_there(out):
    assert manifest("run", "--dir=out", "--", "sh", "-c", "echo 1 > out/half.txt; exit 3").exit_code == 3
    report = asrun.verify("out")
    assert (report.status, [each.code for each in warnings(report)]) == ("pass", ["launch-failed"])

    Path("out/half.txt").unlink()
    assert warnings(asrun.verify("out")) == []


def test_a_frameworks_logs_and_plots_may_grow_and_go(run):
    names = ["debug.log", "training_loss.png", "logging.jsonl", "images/train_loss.png"]
    Path("out/images").mkdir()
    for name in [*names, "figure.png"]:
        Path("out", name).write_text("first")
    run.configure("rows", 1, asrun.checks.count())
    asrun.observe("rows", 1)
    run.save()

    for change in (lambda path: path.write_text("first, and more"), Path.unlink):
        for name in [*names, "figure.png"]:
            change(Path("out", name))
        assert [path for _, path in errors(asrun.verify("out"))] == ["figure.png"]


def test_a_reordered_set_is_no_difference(here):
    for name, step in (("a", 1), ("b", -1)):
        config = shutil.copytree(ROOT / "fixtures/finished/lora", here / name) / "adapter_config.json"
        values = json.loads(config.read_text())
        config.write_text(json.dumps(values | {"target_modules": sorted(values["target_modules"])[::step]}))

    found = json.loads(manifest("diff", "a", "b", "--format=json").stdout)
    assert found["asked"] == found["observed"] == found["no_consequence"] == []
