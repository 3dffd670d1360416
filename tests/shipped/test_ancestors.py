"""An ancestor is where a step's content came from, and what could not be shown of it is passed on."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import asrun
from runs import ROOT, errors, manifest, verdicts, warnings

watched = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what a native program read")


@pytest.fixture
def runs(here):
    """A run that passes and one that fails, with other weights."""
    shutil.copytree(ROOT / "fixtures/healthy", "good")
    shutil.copytree(ROOT / "fixtures/fault-template", "bad")
    assert Path("good/model.safetensors").read_bytes() != Path("bad/model.safetensors").read_bytes()
    return errors(asrun.verify("bad"))


def step(directory, *words, status=0):
    Path(directory).mkdir(exist_ok=True)
    assert manifest("run", f"--dir={directory}", "--", *words).exit_code == status
    return asrun.verify(directory)


def shell(directory, line, *words, **options):
    return step(directory, "sh", "-c", line, *words, **options)


def names(report):
    return [each.name for each in report.chain]


def test_a_copy_that_was_made_without_a_record_keeps_its_ancestor(runs):
    shutil.copy("bad/model.safetensors", "init.safetensors")
    assert errors(step("out", "cp", "init.safetensors", "out/model.safetensors")) == runs


def test_a_chain_that_begins_with_a_model_changed_without_a_record_says_so(runs):
    tensors = load_file("bad/model.safetensors")
    save_file({name: each.round(2) + 1e-3 for name, each in tensors.items()}, "rounded.safetensors")
    step("out", "cp", "rounded.safetensors", "out/model.safetensors")
    report = step("last", "cp", "out/model.safetensors", "last")
    assert "no record of how rounded.safetensors was made" in report.not_checked["history"]
    assert "the chain is not whole" in manifest("verify", "last").stdout

    shutil.copy("good/model.safetensors", "init.safetensors")
    assert "history" not in step("traced", "cp", "init.safetensors", "traced/model.safetensors").not_checked


def test_a_model_is_named_as_an_input_although_a_file_beside_it_is_one_too(runs):
    shell("out", "cp good/*.* out", "sh", "good", "good/chat_template.jinja")
    assert re.search(r"; read .*\bgood\b(?!/)", manifest("verify", "out").stdout)


def test_a_source_that_no_word_names_is_found_by_content(runs):
    assert errors(shell("out", "cp b??/model.safetensors out")) == runs
    assert shell("other", "cp g???/model.safetensors other").ok


@pytest.mark.parametrize("target", ["bad", "bad/model.safetensors"])
def test_a_link_leads_to_the_ancestor(runs, target):
    os.symlink(target, "latest")
    source = "latest/model.safetensors" if target == "bad" else "latest"
    assert errors(step("out", "cp", source, "out/model.safetensors")) == runs


def test_a_folder_that_is_only_a_word_neither_fails_nor_passes_a_step(runs):
    copy = "cp $1/model.safetensors out # $2"
    report = shell("out", copy, "sh", "good", "bad")
    assert (report.status, names(report)) == ("pass", ["good", "out"])

    shutil.rmtree("out")
    assert names(shell("out", copy, "sh", "bad", "good")) == ["bad", "out"]


@watched
@pytest.mark.parametrize(("line", "is_read"), [("echo train >", False), ("cat train/rows.txt >", True)])
def test_a_failed_step_is_an_ancestor_of_what_reads_its_files(here, line, is_read):
    assert errors(shell("train", "echo 1 > train/rows.txt; exit 3", status=3))[0][0] == "launch-failed"
    report = shell("out", f"{line} out/rows.txt")
    assert [code for code, _ in errors(report)] == ["launch-failed"] * is_read


def test_a_step_that_is_run_again_takes_the_place_of_the_one_that_failed(here):
    line = "if [ -f ready ]; then echo 1 > out/rows.txt; else touch out/part.tmp; exit 3; fi"
    assert shell("out", line, status=3).status == "fail"
    Path("ready").touch()
    assert errors(shell("out", line)) == []


def test_a_model_that_could_not_be_judged_keeps_its_copies_from_passing(runs):
    assert shell("export", "head -c 99 good/model.safetensors > export/model.onnx").status == "error"
    step("copy", "cp", "export/model.onnx", "copy")
    report = step("last", "cp", "copy/model.onnx", "last")
    assert (report.status, verdicts(report)["weights"]) == ("error", "unobserved")
    assert "ancestor-unchecked" in [each.code for each in warnings(report)]

    accepted = "[[tool.asrun.acknowledge]]\ncode = 'ancestor-unchecked'\nfield = 'weights'\nreason = 'tried'"
    Path("policy.toml").write_text(accepted)
    assert asrun.verify("last", policy="policy.toml").ok


def save_run(folder, examples, *files):
    run = asrun.start(folder)
    run.configure("examples", 8, asrun.checks.count())
    asrun.observe("examples", examples)
    for name in files:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file({"weight": np.random.default_rng().normal(size=(8, 8))}, Path(folder, name))
        else:
            Path(folder, name).write_text("{}")
    return run.save()


@pytest.mark.parametrize(
    ("name", "status"),
    [("final/config.json", "fail"), ("model.pkl", "fail"), ("trees.npz", "fail"), ("scores.json", "pass")],
)
def test_a_later_step_may_change_results_and_no_model(here, name, status):
    assert save_run("out", 8, "final/model.safetensors", name).ok
    assert shell("out", f"echo >> out/{name}").status == status


def test_a_later_step_may_not_add_to_a_model_in_a_subfolder(here):
    save_run("out", 8, "final/model.safetensors")
    assert ("file-added", "final/vocab.txt") in errors(shell("out", "echo a > out/final/vocab.txt"))


def test_each_model_of_a_shared_folder_is_judged_with_its_own_run(here):
    save_run("out", 1, "a.safetensors")
    os.utime("out/a.safetensors", (0, 0))
    assert errors(save_run("out", 8, "b.safetensors")) == [("count", "examples")]
    assert [asrun.verify(f"out/{name}.safetensors").status for name in "ab"] == ["fail", "pass"]
    copies = (step(name, "cp", f"out/{name}.safetensors", name) for name in "ab")
    assert [each.status for each in copies] == ["fail", "pass"]

    assert save_run("out", 8, "a.safetensors").ok


def test_a_file_of_a_later_step_is_judged_with_that_step(runs):
    for name in ("good", "bad"):
        step("models", "cp", f"{name}/model.safetensors", f"models/{name}.safetensors")
    places = ("models", "models/good.safetensors", "models/bad.safetensors")
    assert [asrun.verify(place).status for place in places] == ["fail", "pass", "fail"]


def test_a_folder_does_not_pass_while_a_record_inside_it_fails(runs):
    shutil.copytree("good", "good/again")
    assert asrun.verify("good").ok
    shutil.copytree("bad", "good/inner")
    assert errors(asrun.verify("good")) == runs


def test_later_steps_share_one_copy_of_their_ancestors(runs):
    shutil.copytree("good", "out")
    for number in range(2):
        report = step("out", "dd", "if=bad/model.safetensors", f"of=out/{number}.txt", "count=1")
    assert errors(report) == runs
    assert len(list(Path("out/provenance").rglob("ancestors/*/manifest.json"))) == 1

    next(Path("out/provenance/ancestors").rglob("*.jsonl")).write_text("")
    assert ("evidence-unreadable", None) in errors(asrun.verify("out"))


def test_a_carried_manifest_has_no_digest_for_each_tensor_and_keeps_its_id(runs):
    report = step("out", "cp", "good/model.safetensors", "out")
    (carried,) = Path("out/provenance/ancestors").glob("*/manifest.json")
    assert "chunks" in Path("good/provenance/manifest.json").read_text()
    assert "chunks" not in carried.read_text()
    assert (report.status, report.chain[0].id) == ("pass", asrun.verify("good").manifest_digest)


def test_a_recorder_that_was_shut_out_says_so(here):
    script = "open('out/model.pt', 'w').close()"
    Path("out").mkdir()
    done = manifest("run", "--dir=out", "--", sys.executable, "-I", "-c", script)
    assert "no Python process loaded the recorder" in done.stderr


def test_every_input_of_a_step_is_recorded(here):
    Path("raw").mkdir()
    for number in range(251):
        Path(f"raw/{number}.txt").write_text(str(number))
    script = "open('out/all.txt', 'w').writelines(open(f'raw/{n}.txt').read() for n in range({}))"
    assert len(step("out", sys.executable, "-c", script.replace("{}", "250")).chain[0].inputs) == 250
    assert list(step("out", sys.executable, "-c", script.replace("{}", "251")).chain[0].inputs) == ["raw"]


@pytest.mark.parametrize("style", ["markdown", "html"])
def test_a_report_leads_with_an_ancestors_error(runs, style):
    for name in ("good", "bad"):
        shell(f"from-{name}", f"cp {name}/*.* from-{name}")
    text = manifest("verify", "from-bad", "--format", style).stdout
    assert text.index("he step bad (training) has") < text.index("attention")
    assert "(training) has" not in manifest("verify", "from-good", "--format", style).stdout


def test_two_derived_models_are_compared_by_their_trainings(runs):
    for name in ("good", "bad"):
        shell(f"from-{name}", f"cp {name}/*.* from-{name}")
    assert (
        "chat_template (training): confirmed → contradicted"
        in manifest("diff", "from-good", "from-bad").stdout
    )


def test_a_failing_chain_does_not_end_on_reassurance(runs):
    shell("out", "cp bad/*.* out")
    assert re.search(r"to fix +the step bad \(training\) has", manifest("verify", "out").stdout)


@pytest.mark.parametrize("name", ["rehearsed-before", "rehearsed-after"])
def test_a_training_has_the_same_rehearsal_in_a_chain_as_alone(here, name):
    frozen = ROOT / "fixtures/format-1-rehearsals"
    shutil.copytree(frozen / name, "run")
    shutil.copytree(frozen / "notes", "run.notes")
    alone, copy = asrun.verify("run", all=True), step("out", "cp", "run/model.pt", "out")

    def tested(fields):
        return {(f.name, p.verdict) for f in fields for p in f.pairs if p.check == "documents_apart"}

    assert tested(copy.chain[0].fields) == tested(alone.fields) != set()
    assert errors(copy) == errors(alone)
