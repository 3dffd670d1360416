"""While a command runs, its own code finds nothing of asrun's among its checkpoints."""

import pytest

pytest.importorskip("trl")

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import lab
import torch
import trainers

import asrun
from runs import MANIFEST, call, errors, manifest, verdicts

pytestmark = pytest.mark.slow
KEEPS_THE_LAST = """
import os, signal, sys, torch

out, stop = sys.argv[1], os.environ.get("STOP", "")
os.makedirs(out, exist_ok=True)
torch.manual_seed(0)
net = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
done = max((int(name.removeprefix("step_").removesuffix(".pt")) for name in os.listdir(out)), default=0)
if done:
    state = torch.load(f"{out}/step_{done}.pt")
    net.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
for step in range(done + 1, done + 21):
    net(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, f"{out}/step_{step}.pt")
        for old in sorted(os.listdir(out))[:-1]:
            os.remove(f"{out}/{old}")
        if stop == "kill":
            os.kill(os.getppid(), signal.SIGKILL)
        if stop:
            os._exit(3)
"""


def saves_often(train):
    """Trains, and writes down all that is in the output folder after each save."""
    seen = []

    def looking(save):
        def save_and_look(*args, **options):
            save(*args, **options)
            seen.append(sorted(str(path) for path in Path("out").rglob("*")))

        return save_and_look

    kind = type(net := lab.model())
    kind.save_pretrained, torch.save = looking(kind.save_pretrained), looking(torch.save)
    if train is trainers.plain_loop:
        lab.loop(net.train(), after_step=lambda: net.save_pretrained("out"))
    elif train is trainers.lightning:
        train(net, lab.tokenizer(), enable_checkpointing=True, max_epochs=2)
    else:
        train(net, lab.tokenizer(), save_strategy="steps", save_steps=1, max_steps=3)
    Path("seen.json").write_text(json.dumps(seen))


@pytest.mark.parametrize(
    "train", [t for t in trainers.ALL if t is not trainers.reward], ids=lambda t: t.__name__
)
def test_each_save_finds_the_same_names_as_without_asrun(bench, train):
    assert lab.forked(saves_often, train) == [0]
    unrecorded = json.loads(Path("seen.json").read_text())
    shutil.rmtree("out")

    assert lab.record(lambda: saves_often(train)).mode == "recorded"
    assert json.loads(Path("seen.json").read_text()) == unrecorded
    assert len(unrecorded) > 2


def launch(*options, stop="", status=0, folder=".", script="train.py", out="out"):
    Path("train.py").write_text(KEEPS_THE_LAST)
    return call(
        folder, *MANIFEST, "run", *options, sys.executable, script, out, env={"STOP": stop}, status=status
    )


@pytest.mark.parametrize("options", [[], ["--dir=out"]], ids=["learnt", "named"])
def test_a_run_is_resumed_after_a_failure_a_kill_and_its_end(here, options):
    launch(*options, stop="exit", status=3)
    assert ("unsealed", "provenance/manifest.json") in errors(asrun.verify("out"))

    launch(*options, stop="kill", status=-signal.SIGKILL)
    assert os.listdir("out") == ["step_20.pt"]
    assert ("unsealed", "provenance/manifest.json") in errors(asrun.verify("out"))

    launch(*options)
    launch(*options)
    report = asrun.verify("out")
    assert sorted(os.listdir("out")) == ["provenance", "step_60.pt"]
    assert (report.status, [each.first_step for each in report.launches]) == ("pass", [0, 10, 20, 40])
    assert not Path(".asrun").exists()


def test_a_killed_run_is_recovered_with_the_record_that_it_had_set_aside(here):
    launch()
    launch(stop="kill", status=-signal.SIGKILL)
    assert manifest("recover", "out").exit_code == 0
    assert [each.first_step for each in asrun.verify("out").launches] == [0, 20]


def test_a_checkpoint_of_a_killed_run_still_has_its_ancestor(here):
    launch(stop="kill", status=-signal.SIGKILL)
    Path("copy").mkdir()
    call(here, *MANIFEST, "run", "--dir=copy", "cp", "out/step_10.pt", "copy/model.pt")

    report = asrun.verify("copy")
    assert [step.kind for step in report.chain] == ["training", "export"]
    assert [code for code, _ in errors(report)] == ["training-died", "unsealed"]
    assert os.listdir("out") == ["step_10.pt"]


def test_a_wiped_folder_is_not_blamed_for_a_killed_run(here):
    launch(stop="kill", status=-signal.SIGKILL)
    later = Path("out/step_10.pt").stat().st_mtime + 60
    os.utime("out/step_10.pt", (later, later))
    assert errors(asrun.verify("out")) == []


def test_the_spool_stays_out_of_a_working_directory_that_holds_only_checkpoints(here):
    Path("runs/first").mkdir(parents=True)
    launch(folder="runs/first", script="../../train.py", out=".")
    assert os.listdir("runs/first") == ["step_20.pt"]
    assert os.listdir("runs") == ["first"]
    call("runs/first", *MANIFEST, "recover", ".")
    assert verdicts(asrun.verify("runs/first"))["weights"] == "confirmed"


def test_the_library_publishes_nothing_until_it_is_asked(run):
    run.configure("rows", 1, asrun.checks.count())
    with run.step():
        asrun.observe("rows", 1)
    assert os.listdir("out") == []
    assert run.save().ok


def test_a_manifest_of_the_users_own_is_left_alone_and_the_record_kept(bench):
    Path("out/provenance").mkdir(parents=True)
    Path("out/provenance/manifest.json").write_text('{"sources": ["vendor"]}')
    lab.record(lab.loop)
    assert os.listdir("out/provenance") == ["manifest.json"]
    assert Path("out/provenance/manifest.json").read_text() == '{"sources": ["vendor"]}'

    os.rename("out/provenance", "out/sources")
    assert manifest("recover", "out").exit_code == 0
    assert asrun.verify("out").ok


def test_a_second_run_that_saves_nothing_does_not_lose_the_first_ones_seal(bench):
    def dies():
        lab.loop(save=False)
        raise MemoryError

    digest = lab.record(lab.loop).manifest_digest
    assert not lab.record(dies, status=1).ok

    (kept,) = Path("out/provenance").glob("manifest.replaced-*.json")
    kept.replace("out/provenance/manifest.json")
    assert asrun.verify("out", expect=digest).ok


def test_a_snapshot_of_the_code_has_no_spool_and_the_spool_no_password(here):
    script = """
import pathlib, shutil
shutil.copytree(".", "out/code", ignore=shutil.ignore_patterns("out"))
print(any(b"swordfish" in path.read_bytes() for path in pathlib.Path(".asrun").rglob("*") if path.is_file()))
"""
    Path("train.py").write_text(script)
    done = call(here, *MANIFEST, "run", "--dir=out", sys.executable, "train.py", "--password", "swordfish")
    assert (os.listdir("out/code"), done.stdout) == (["train.py"], "False\n")


def test_a_record_is_set_aside_from_among_the_users_own_files(here):
    script = KEEPS_THE_LAST.replace("os.listdir(out)", "set(os.listdir(out)) - {'provenance'}".join("()"))
    Path("out/provenance").mkdir(parents=True)
    Path("out/provenance/sources.csv").write_text("vendor")
    Path("resume.py").write_text(script + "print(os.listdir(f'{out}/provenance'))")
    launch(script="resume.py", stop="exit", status=3)

    assert launch(script="resume.py").stdout == "['sources.csv']\n"
    assert [each.first_step for each in asrun.verify("out").launches] == [0, 10]
    assert not Path(".asrun").exists()


def test_the_spool_stays_out_of_a_working_directory_that_a_flag_names_as_the_output(here):
    Path("job").mkdir()
    Path("job/train.py").write_text("import os\nprint(os.listdir())")
    assert (
        call("job", *MANIFEST, "run", sys.executable, "train.py", "--output_dir", ".").stdout
        == "['train.py']\n"
    )


def test_a_script_that_deletes_the_spool_keeps_its_record_and_is_told_so(here):
    Path("wipes.py").write_text(
        KEEPS_THE_LAST.replace(
            "        if stop:", "        __import__('shutil').rmtree('.asrun', True)\n        if stop:"
        )
    )
    said = launch("--dir=out", script="wipes.py").stderr
    assert "the spool was deleted" in " ".join(said.split())
    assert (asrun.verify("out").mode, asrun.verify("out").ok) == ("recorded", False)


def test_a_run_that_was_killed_with_only_inner_checkpoints_is_found_by_its_output_folder(here):
    Path("inner.py").write_text(KEEPS_THE_LAST + "torch.save(net.state_dict(), 'out/model.pt')")
    launch(script="inner.py", out="out/steps", stop="kill", status=-signal.SIGKILL)
    assert ("unsealed", "provenance/manifest.json") in errors(asrun.verify("out"))

    launch(script="inner.py", out="out/steps")
    report = asrun.verify("out")
    assert (report.status, [each.first_step for each in report.launches]) == ("pass", [0, 10])
    assert not Path(".asrun").exists()


@pytest.mark.parametrize(
    ("options", "stop"), [([], "exit"), (["--dir=out"], "")], ids=["stopped", "finished"]
)
def test_a_shell_script_that_lists_the_folder_before_it_resumes(here, options, stop):
    Path("train.py").write_text(KEEPS_THE_LAST)
    Path("job.sh").write_text(f"mkdir -p out; ls out; {sys.executable} train.py out")
    call(here, *MANIFEST, "run", *options, "sh", "job.sh", env={"STOP": stop}, status=3 if stop else 0)

    assert call(here, *MANIFEST, "run", *options, "sh", "job.sh").stdout == f"step_{10 if stop else 20}.pt\n"
    assert len(asrun.verify("out").launches) == 2


def test_a_killed_run_that_is_resumed_into_another_folder_can_still_be_recovered(here):
    launch(out="first", stop="kill", status=-signal.SIGKILL)
    reads_the_first = KEEPS_THE_LAST.replace("in os.listdir(out)), d", "in os.listdir('first')), d")
    Path("branch.py").write_text(reads_the_first.replace("{out}/step_{done}", "first/step_{done}"))
    launch(script="branch.py", out="second")

    report = asrun.verify("second")
    assert (report.status, [each.first_step for each in report.launches]) == ("pass", [0, 10])
    assert manifest("recover", "first").exit_code == 0


def test_a_program_that_the_loop_starts_finds_no_earlier_record(here):
    script = KEEPS_THE_LAST.replace(
        "        for old in sorted(os.listdir(out))[:-1]:",
        "        os.system(f'ls {out}')\n        for old in []:",
    )
    Path("starts.py").write_text(script.replace("for name in os.listdir(out)", "for name in []"))
    launch(script="starts.py")
    assert "provenance" not in launch(script="starts.py").stdout


def test_a_notebook_keeps_its_sealed_record_until_it_trains_again(here):
    pytest.importorskip("IPython")
    cells = [
        "import asrun, os; asrun.auto()",
        KEEPS_THE_LAST.replace("sys.argv[1]", "'out'"),
        "print(sorted(os.listdir('out')))",
        "for _ in range(3): net(torch.ones(8)).sum().backward(); optimizer.step()\nprint(os.listdir('out'))",
        "print(sorted(os.listdir('out')))",
    ]
    shell = "from IPython.core.interactiveshell import InteractiveShell as S\nshell = S.instance()\n"
    done = call(
        here,
        sys.executable,
        "-c",
        shell + f"for cell in {cells!r}: shell.run_cell(cell)",
        env={"IPYTHONDIR": ".ipython"},
    )
    sealed = "['provenance', 'step_20.pt']"
    assert done.stdout.splitlines() == [sealed, "['step_20.pt']", sealed]
