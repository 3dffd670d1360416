import pytest

torch = pytest.importorskip("torch")

import signal
import socket
import sys
import time
from pathlib import Path

import lab

import asrun
from runs import MANIFEST, call, errors, python, repository, start, verdicts

pytestmark = pytest.mark.slow
LOOP = """
import os, shutil, sys, time
import torch

ranks = int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
wrapped = torch.nn.parallel.DistributedDataParallel(net) if ranks > 1 else net
data = torch.utils.data.TensorDataset(torch.randn(64, 4))
sampler = torch.utils.data.DistributedSampler(data) if ranks > 1 else None
optimizer = torch.optim.Adam(net.parameters(), 0.01)
done = 5 * os.path.exists("state.pt")
if done:
    net.load_state_dict(torch.load("state.pt")["model"])
    optimizer.load_state_dict(torch.load("state.pt")["optimizer"])
shutil.rmtree("runs", ignore_errors=True)
for step, (batch,) in enumerate(torch.utils.data.DataLoader(data, 4, sampler=sampler), 1):
    if step <= done:
        continue
    wrapped(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    print("step", step, flush=True)
    if step == 5 and "wait" in sys.argv:
        torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, "state.pt")
        open("pid", "w").write(str(os.getpid()))
        time.sleep(600)
if int(os.environ.get("RANK", 0)) == 0:
    folder = "out" if done else "runs/one"
    os.makedirs(folder, exist_ok=True)
    torch.save(net.state_dict(), f"{folder}/model.pt")
"""
RUN = [*MANIFEST, "run"]
ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def project(here):
    (here / "right.yaml").write_text("lr: 0.01")
    (here / "wrong.yaml").write_text("lr: 0.005")
    repository(here, train=LOOP)
    (here / ".git/info/exclude").write_text("/runs\n/pid\n/state.pt\n")
    return here


def torchrun(*options):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
        *options,
    ]


def test_the_directory_is_learnt_and_sealed_although_the_script_wipes_it(project):
    done = call(project, *RUN, "--config", "right.yaml", "--", sys.executable, "train.py")
    report = asrun.verify("runs/one")
    assert done.stderr.splitlines()[-1].startswith("PASS")
    assert {verdicts(report)[name] for name in ("lr", "weights", "code.commit")} == {"confirmed"}
    assert not (project / ".asrun").exists()


def test_a_fault_is_printed_early_and_once_and_the_command_keeps_its_status(project):
    done = call(project, *RUN, "--config", "wrong.yaml", *torchrun("--nproc_per_node=2"), "train.py", env=ENV)
    assert done.stderr.count("contradicted in the first steps: lr") == 1
    assert errors(asrun.verify("runs/one")) == [("step_rate", "lr")]


def test_two_launchers_are_two_nodes_of_one_launch(project):
    command = torchrun("--nnodes=2", "--nproc_per_node=1")
    nodes = [
        start(project, *RUN, "--dir", "runs/one", *command, f"--node_rank={n}", "train.py", env=ENV)
        for n in (1, 0)
    ]
    assert [(node.communicate(timeout=300), node.returncode)[1] for node in nodes] == [0, 0]
    report = asrun.verify("runs/one")
    assert report.ok
    assert [launch.world_size for launch in report.launches] == [2]
    assert verdicts(report)["world_size"] == "confirmed"


def test_a_node_that_was_not_recorded_is_a_missing_rank(project):
    command = torchrun("--nnodes=2", "--nproc_per_node=1")
    other = start(project, *command, "--node_rank=1", "train.py", env=ENV)
    call(project, *RUN, *command, "--node_rank=0", "train.py", env=ENV)
    other.communicate(timeout=300)
    assert [code for code, _ in errors(asrun.verify("runs/one"))] == ["rank-missing"]


def test_fail_fast_stops_every_rank_of_every_node(project):
    command = [
        *RUN,
        "--dir",
        "out",
        "--fail-fast",
        "--config",
        "wrong.yaml",
        *torchrun("--nnodes=2", "--nproc_per_node=1"),
    ]
    nodes = [start(project, *command, f"--node_rank={n}", "train.py", env=ENV) for n in (1, 0)]
    outputs = [node.communicate(timeout=300)[0] for node in nodes]
    assert all(node.returncode for node in nodes)
    assert all("step 2" in output and "step 6" not in output for output in outputs)
    assert ("step_rate", "lr") in errors(asrun.verify("out"))


def test_fail_fast_lets_a_healthy_run_finish(project):
    assert (
        "step 16"
        in call(project, *RUN, "--fail-fast", "--config", "right.yaml", sys.executable, "train.py").stdout
    )


def waiting(project):
    launcher = start(project, *RUN, "--dir", "out", sys.executable, "train.py", "wait")
    deadline = time.monotonic() + 300
    while not (Path("pid").exists() and Path("pid").read_text()):
        assert launcher.poll() is None and time.monotonic() < deadline
        time.sleep(0.1)
    return launcher, int(Path("pid").read_text())


@pytest.mark.parametrize("killed", ["launcher by SIGTERM", "both by SIGKILL"])
def test_a_pre_empted_run_is_continued(project, killed):
    launcher, child = waiting(project)
    if killed == "both by SIGKILL":
        launcher.kill()
        lab.os.kill(child, signal.SIGKILL)
        launcher.communicate(timeout=60)
    else:
        launcher.terminate()
        launcher.communicate(timeout=60)
        assert launcher.returncode == 128 + signal.SIGTERM
        assert {"unsealed", "launch-failed"} <= {code for code, _ in errors(asrun.verify("out"))}
    call(project, *RUN, "--dir", "out", sys.executable, "train.py")
    report = asrun.verify("out")
    assert report.ok
    assert [(launch.first_step, launch.continues) for launch in report.launches] == [
        (0, None),
        (5, report.launches[0].id),
    ]


def test_accelerate_launch(project):
    words = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes=1", "train.py"]
    call(project, *RUN, "--config", "right.yaml", sys.executable, *words)
    assert asrun.verify("runs/one").ok


def test_auto_at_the_top_of_a_script(project):
    (project / "auto.py").write_text("import asrun\nasrun.auto(config='right.yaml')\nimport train\n")
    assert "FAIL" in python(project, "auto.py").stderr
    assert errors(asrun.verify("runs/one")) == [("imported_code", "code.commit")]


def test_auto_in_a_notebook_seals_after_the_cell(project):
    pytest.importorskip("IPython")
    session = f"""
from IPython.core.interactiveshell import InteractiveShell
import asrun
shell = InteractiveShell.instance()
shell.run_cell("import asrun; asrun.auto(config='right.yaml')")
for cell in ["1 / 0", {LOOP!r}, "open('runs/one/more.txt', 'w').close()"]:
    shell.run_cell(cell)
report = asrun.verify("runs/one")
print("verdict", report.status, report.findings)
"""
    assert (
        "verdict pass []"
        in python(project, "-c", session, env={"IPYTHONDIR": str(project / "out.ipython")}).stdout
    )


def test_checkpoints_rotate_and_the_record_travels_with_them(bench):
    class Look(lab.transformers.TrainerCallback):
        def on_train_end(self, args, state, control, **_):
            Path("during").write_text(" ".join(code for code, _ in errors(asrun.verify("out"))))

    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    assert lab.record(
        lambda: lab.finish(lab.trainer(parts={"callbacks": [Look()]}, **saving)), directory=None
    ).ok
    assert Path("during").read_text() == "unsealed"
    lab.os.rename("out/checkpoint-8", "pruned")
    assert asrun.verify("out").ok


def test_a_second_trainer_in_one_process_is_a_launch_of_its_own(bench):
    def script():
        lab.finish(lab.trainer(output_dir="first", learning_rate=1e-2))
        lab.finish(lab.trainer(learning_rate=1e-4, max_steps=5))

    assert lab.record(script, directory=None).ok
    assert asrun.verify("first").ok
    assert [field.asked for field in asrun.verify("first").fields if field.name == "learning_rate"] == [1e-2]


def test_a_template_fault_in_spawned_workers(bench):
    script = """
import sys
import datasets, multiprocess, transformers

def encode(row):
    tok = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
    ids = tok.apply_chat_template(row["messages"], return_dict=True)["input_ids"]
    return {"input_ids": ids, "labels": ids}

if __name__ == "__main__":
    multiprocess.set_start_method("spawn", force=True)
    chats = datasets.Dataset.from_list([{"messages": [{"role": "user", "content": "one"}]}] * 8)
    tok = transformers.AutoTokenizer.from_pretrained(sys.argv[1], chat_template="{{ messages[0].content }}")
    args = transformers.TrainingArguments("out", max_steps=2, use_cpu=True, report_to="none")
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
    rows = chats.map(encode, num_proc=2)
    transformers.Trainer(model, args, train_dataset=rows, processing_class=tok).train()
"""
    Path("train.py").write_text(script)
    call(bench, *RUN, sys.executable, "train.py", lab.BASE)
    assert errors(asrun.verify("out")) == [("template_rendered", "chat_template")]


def test_pairs_by_hand_and_the_probes_record_one_launch(bench):
    def script():
        run = asrun.start("out")
        run.configure("batches", 8, asrun.checks.count(where="step"))
        run.configure("lr", 1e-3, asrun.checks.close())
        run.resume(10)
        net = lab.model().train()
        optimizer = torch.optim.AdamW(net.parameters())
        for batch in lab.loader():
            with run.step():
                asrun.observe("batches", 1)
                asrun.observe("lr", optimizer.param_groups[0]["lr"])
                net(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        net.save_pretrained("out")
        assert run.save().ok

    report = lab.record(script, {"max_steps": 18})
    assert [launch.first_step for launch in report.launches] == [10]
    assert {verdicts(report)[name] for name in ("batches", "lr", "max_steps", "weights")} == {"confirmed"}
    assert [field.origin for field in report.fields if field.name == "lr"] == ["declared"]


@pytest.mark.parametrize(("flag", "sealed"), [("--save_dir", "out"), ("--data", "resume")])
def test_of_two_folders_that_are_saved_to_the_one_that_was_asked_for_is_sealed(project, flag, sealed):
    saves = "for folder in ('out', 'resume'):\n    os.mkdir(folder)\n"
    saves += "    torch.save(net.state_dict(), f'{folder}/model.pt')\n"
    Path("twice.py").write_text(LOOP.partition('if int(os.environ.get("RANK"')[0] + saves)
    call(project, *RUN, "--", sys.executable, "twice.py", flag, "out")
    assert verdicts(asrun.verify(sealed))["weights"] == "confirmed"
