"""DeepSpeed and bitsandbytes, on the CPU. `.ci/full engines` installs them."""

import pytest

pytest.importorskip("torch")

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import lab
import peft
import torch
import transformers
from twins import twin

import asrun
from runs import MANIFEST, call, errors, verdicts

pytestmark = pytest.mark.skipif(
    not (find_spec("deepspeed") and find_spec("bitsandbytes")), reason="needs DeepSpeed and bitsandbytes"
)
AUTO = dict.fromkeys(
    [
        "train_micro_batch_size_per_gpu",
        "train_batch_size",
        "gradient_accumulation_steps",
        "gradient_clipping",
    ],
    "auto",
)
WARMUP = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
ARGUMENTS = {"gradient_accumulation_steps": 2, "warmup_steps": 3, "weight_decay": 0.01, "max_grad_norm": 0.05}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def zero(stage, **more):
    sizes = dict.fromkeys(
        ["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 10_000
    )
    return (
        AUTO
        | {"zero_optimization": {"stage": stage, "gather_16bit_weights_on_model_save": True, **sizes}}
        | more
    )


def under_trainer(config, override=None, adapter=False, **arguments):
    def script():
        import accelerate
        import deepspeed

        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"  # Without a GPU, accelerate finds no backend itself.
        accelerate.PartialState(backend="gloo")
        torch.manual_seed(0)
        given = (
            ARGUMENTS | {"use_cpu": False, "accelerator_config": {"use_configured_state": True}} | arguments
        )
        lora = peft.LoraConfig(r=2, target_modules="all-linear")
        run = lab.trainer(
            peft.get_peft_model(lab.model(), lora) if adapter else None, deepspeed=config, **given
        )
        if override:
            start = deepspeed.initialize
            deepspeed.initialize = lambda **g: start(**g | {"config_params": g["config_params"] | override})
        lab.finish(run)

    return script


RUNS = {
    "stage 1, its own optimizer and schedule": under_trainer(
        zero(
            1,
            optimizer={"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
            scheduler={"type": "WarmupDecayLR", "params": WARMUP | {"total_num_steps": "auto"}},
        ),
        lr_scheduler_type="linear",
    ),
    "stage 2": under_trainer(zero(2), lr_scheduler_type="cosine"),
    "stage 3": under_trainer(zero(3)),
    "stage 3, LoRA": under_trainer(zero(3, scheduler={"type": "WarmupLR", "params": WARMUP}), adapter=True),
    "tensor parallel": under_trainer(zero(1, tensor_parallel={"autotp_size": 2})),
}


@pytest.mark.parametrize("name", RUNS)
def test_deepspeed_is_confirmed_and_unharmed(bench, name):
    assert lab.forked(RUNS[name], ranks=2) == [0, 0]
    (weights,) = Path("out").glob("*.safetensors")
    plain = weights.read_bytes()

    found = verdicts(report := lab.record(RUNS[name], ranks=2, fail_fast=True))

    wanted = {*ARGUMENTS, "learning_rate", "deepspeed", "weights"} - {
        "max_grad_norm" * (name == "tensor parallel")
    }
    wanted |= {"lr_scheduler_type"} if "LoRA" not in name else set()
    assert {name: found[name] for name in wanted} == dict.fromkeys(wanted, "confirmed")
    assert (report.status, weights.read_bytes()) == ("pass", plain)


@pytest.mark.parametrize(
    ("script", "blamed"),
    [
        (under_trainer(zero(2), {"gradient_clipping": 0}), ("clipping", "max_grad_norm")),
        (
            under_trainer(zero(2), {"zero_optimization": zero(1)["zero_optimization"]}),
            ("sharding", "deepspeed"),
        ),
        (
            under_trainer(
                zero(2, scheduler={"type": "WarmupLR", "params": WARMUP}), lr_scheduler_type="cosine"
            ),
            ("engine_schedule", "lr_scheduler_type"),
        ),
    ],
    ids=["clipping", "stage", "schedule"],
)
def test_the_engines_config_overrides_what_was_asked(bench, script, blamed):
    assert errors(lab.record(script, ranks=2)) == [blamed]


PLAIN_LOOP = """
import argparse, deepspeed, torch
parser = argparse.ArgumentParser()
for name, kind in {"--lr": float, "--zero_stage": int, "--max_steps": int, "--local_rank": int}.items():
    parser.add_argument(name, type=kind)
args = parser.parse_args()
deepspeed.init_distributed("gloo")
net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
groups = [{"params": list(layer.parameters())} for layer in net]
zero = {"stage": args.zero_stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
engine, *_ = deepspeed.initialize(model=net, optimizer=torch.optim.Adam(groups, lr=args.lr), config=config)
for _ in range(args.max_steps):
    engine.backward(engine(torch.randn(2, 8)).square().mean())
    engine.step()
engine.save_16bit_model("out")
"""
# As pdsh would on another host, it runs the command with none of the launcher's environment.
PDSH = """#!/bin/bash
while [ "$1" != -w ]; do shift; done
shift 2
command="$*"
exec env -i PATH="$PATH" HOME="$HOME" DS_ACCELERATOR=cpu GLOO_SOCKET_IFNAME=lo bash -c "${command//%n/0}"
"""


def test_recording_reaches_the_ranks_of_a_hostfile(here):
    Path("train.py").write_text(PLAIN_LOOP)
    Path("hosts").write_text("127.0.0.1 slots=2\n")
    Path("bin").mkdir()
    Path("bin/pdsh").write_text(PDSH)
    Path("bin/pdsh").chmod(0o755)
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--hostfile=hosts", "--force_multi"]
    launcher += ["--no_ssh_check", "--master_addr=127.0.0.1", f"--master_port={lab.free_port()}"]
    script = ["train.py", "--lr=0.01", "--zero_stage=2", "--max_steps=5"]

    call(
        here,
        *MANIFEST,
        "run",
        "--dir=out",
        "--",
        *launcher,
        *script,
        env={"PATH": f"{here}/bin:{os.environ['PATH']}"},
    )

    report = asrun.verify("out")
    wanted = ["lr", "zero_stage", "max_steps", "weights"]
    assert (report.launches[0].world_size, report.status) == (2, "pass")
    assert {name: verdicts(report)[name] for name in wanted} == dict.fromkeys(wanted, "confirmed")


@twin({"load_in_4bit": "in_force"}, {"load_in_4bit": True})
def test_a_base_in_four_bits(broken):
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    net = lab.model() if broken else lab.model(quantization_config=bits, device_map={"": "cpu"})
    lab.finish(lab.trainer(peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules="all-linear"))))


@twin({"bnb_4bit_quant_type": "in_force"}, {"bnb_4bit_quant_type": "nf4"})
def test_the_kind_of_four_bits(broken):
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="fp4" if broken else "nf4")
    net = lab.model(quantization_config=bits, device_map={"": "cpu"})
    lab.finish(lab.trainer(peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules="all-linear"))))


@twin({"optim": "step_optimizer"}, {"optim": "adamw_8bit"})
def test_the_width_of_an_optimizers_state(broken):
    import bitsandbytes

    net = torch.nn.Linear(64, 64)
    optimizer = (bitsandbytes.optim.AdamW32bit if broken else bitsandbytes.optim.AdamW8bit)(net.parameters())
    for _ in range(3):
        net(torch.randn(4, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    lab.save(net)


@pytest.mark.parametrize(("dropped", "verdict"), [(False, "unobserved"), (True, "contradicted")])
def test_offloading_is_never_confirmed_on_a_cpu(bench, dropped, verdict):
    config = zero(3)
    config["zero_optimization"]["offload_param"] = {"device": "cpu"}
    override = {"zero_optimization": zero(3)["zero_optimization"]} if dropped else None
    assert verdicts(lab.record(under_trainer(config, override, max_steps=2), ranks=2))["deepspeed"] == verdict
