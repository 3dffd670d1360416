"""What the optimizer, the scheduler and the log of a run with no record show."""

from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")

import lab

import asrun
from runs import errors, pairs

SAVES = {"save_strategy": "steps", "save_steps": 4, "logging_steps": 1, "max_grad_norm": 0.1}


def finished(script):
    assert lab.forked(script) == [0]
    return asrun.verify("out", all=True)


def finish(run, **options):
    lab.finish(run, **options)
    run.save_state()


@pytest.mark.parametrize("replaced", [False, True])
def test_few_parameters_have_state_because_the_rest_are_frozen_or_were_replaced(bench, replaced):
    def script():
        net = lab.model()
        optimizer = torch.optim.AdamW(net.parameters(), 1e-3, weight_decay=0)
        for layer in net.model.layers.modules():
            for name, old in list(layer.named_parameters(recurse=False)):
                setattr(layer, name, torch.nn.Parameter(old.data.clone(), requires_grad=replaced))
        finish(lab.trainer(net, parts={"optimizers": (optimizer, None)}, **SAVES))

    assert errors(finished(script)) == [("optimizer_stepped", "weights")] * replaced


@pytest.mark.parametrize("trainable", [True, False])
def test_an_adapter_that_is_loaded_for_inference(bench, trainable):
    def script():
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        peft.get_peft_model(lab.model(), config).save_pretrained("first")
        net = peft.PeftModel.from_pretrained(lab.model(), "first", is_trainable=trainable)
        net.enable_input_require_grads()
        finish(lab.trainer(net, **SAVES))

    found, verdict = pairs(finished(script), "weights"), "confirmed" if trainable else "contradicted"
    assert (found["optimizer_stepped"], found["gradients_flowed"]) == (verdict, verdict)


@pytest.mark.parametrize(
    ("lost", "options"),
    [
        (False, {"warmup_steps": 2}),
        (True, {"warmup_steps": 2, "save_only_model": True}),
        (True, {"lr_scheduler_type": "constant"}),
    ],
    ids=["restored", "seen in the log", "seen in the scheduler"],
)
def test_a_resume_that_finds_no_optimizer(bench, lost, options):
    def script():
        lab.trainer(**SAVES | options, max_steps=4).train()
        if lost:
            Path("out/checkpoint-4/optimizer.pt").unlink(missing_ok=True)
        finish(lab.trainer(**SAVES | options), resume_from_checkpoint=True)

    report = finished(script)
    assert pairs(report, "lr_scheduler_type")["schedule_continues"] == (
        "contradicted" if lost else "confirmed"
    )
    assert report.ok != lost


def test_a_schedule_that_restarts_by_design_at_a_checkpoint(bench):
    options = {"lr_scheduler_type": "cosine_with_restarts", "lr_scheduler_kwargs": {"num_cycles": 2}}
    assert finished(lambda: finish(lab.trainer(**SAVES | options))).ok
