"""Each probe in turn is made to raise, in a real training."""

import pytest

pytest.importorskip("torch")

import functools
import os
from pathlib import Path

import lab
import peft
import torch

import asrun
from asrun.instrument.probe import Probe
from asrun.probes.table import PROBES
from runs import errors, verdicts

EVENTS = [name for name in vars(Probe) if name.startswith(("on_", "after_"))]
# The fields of this training that have no other evidence than each probe's.
NEEDED_BY = {
    "WeightProbe": "weights base_model",
    "ChecksumProbe": "weights",
    "TrailProbe": "weights",
    "VocabularyProbe": "tokenizer eos_token pad_token",
    "TokenProbe": "eos_token pad_token loss_mask tokenizer",
    "ExampleProbe": "train_data",
    "LoaderProbe": "dataloader_drop_last dataloader_num_workers dataloader_persistent_workers "
    "per_device_train_batch_size train_data train_sampling_strategy group_by_length",
    "GraphProbe": "attn_implementation bf16",
    "LossProbe": "loss",
    "LossScaleProbe": "label_smoothing_factor",
    "LearningRateProbe": "learning_rate lr_scheduler_type warmup_steps warmup_ratio max_steps "
    "gradient_accumulation_steps",
    "OptimizerProbe": "adam_beta1 adam_beta2 adam_epsilon optim weight_decay",
    "LossScalerProbe": "lr_scheduler_type warmup_steps warmup_ratio",
    "EndingProbe": "max_steps",
    "DropoutProbe": "dropout lora.lora_dropout",
    "LoraProbe": "lora.fan_in_fan_out lora.lora_alpha lora.lora_bias lora.use_rslora",
    "ModelStateProbe": "full_determinism use_cpu",
    "SeedProbe": "seed",
    "TemplateProbe": "chat_template",
}


def train():
    torch.manual_seed(0)
    net = peft.get_peft_model(lab.model(), peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj"]))
    options = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.01, "seed": 1, "max_steps": 6}
    lab.finish(lab.trainer(net, **options))


def outcome(script):
    lab.record(script)
    return Path("out/adapter_model.safetensors").read_bytes(), asrun.verify("out", all=True)


@pytest.fixture(scope="module")
def healthy(base, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("healthy"))
        patch.setenv("ASRUN_SPOOL", os.path.abspath("spool"))
        return outcome(train)


def break_probe(kind, from_step):
    def failing(event):
        @functools.wraps(event)
        def handle(probe, *details):
            if probe.training.steps >= from_step:
                Path("raised").touch()
                raise RuntimeError("broken on purpose")
            event(probe, *details)

        return handle

    for name in EVENTS:
        if getattr(kind, name) is not getattr(Probe, name):
            setattr(kind, name, failing(getattr(kind, name)))


def counts_along(kind):
    return kind.on_report is not Probe.on_report or kind.on_final_weights is not Probe.on_final_weights


@pytest.mark.parametrize(
    ("kind", "from_step"),
    [(kind, 0) for kind in PROBES] + [(kind, 4) for kind in PROBES if counts_along(kind)],
)
def test_a_failing_probe_costs_only_its_own_fields(bench, healthy, kind, from_step):
    def script():
        break_probe(kind, from_step)
        train()

    weights, report = outcome(script)

    before, after = verdicts(healthy[1]), verdicts(report)
    changed = {name for name in before if after.get(name) != before[name]}
    assert Path("raised").exists()
    assert weights == healthy[0]
    assert not errors(report)
    assert "recorder-failed" in [finding.code for finding in report.findings]
    if kind.__name__ != "RequestWriter":  # It writes the fields themselves.
        assert changed or from_step or kind.__name__ not in NEEDED_BY
        assert changed <= set(NEEDED_BY.get(kind.__name__, "").split())
        assert {after[name] for name in changed} <= {"unobserved"}
