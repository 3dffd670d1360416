"""A run under Accelerate, Lightning or Trainer is stopped, and resumed with all or a part of its state."""

import pytest

torch = pytest.importorskip("torch")

import functools
import os

import lab
from torch.utils.data import DataLoader, TensorDataset

from runs import errors, verdicts

pytestmark = pytest.mark.slow
CONFIG = {"lr": 0.01, "epochs": 3}


def parts():
    torch.manual_seed(0)
    return TensorDataset(torch.randn(32, 6)), torch.nn.Linear(6, 6)


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 4, (30 - step) / 26))


def with_accelerate(stops, broken):
    import accelerate

    options = accelerate.DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0)
    accelerator, (data, net) = accelerate.Accelerator(cpu=True, dataloader_config=options), parts()
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    net, optimizer, loader, scheduler = accelerator.prepare(
        net, optimizer, DataLoader(data, 4, shuffle=True), schedule(optimizer)
    )
    if not stops:
        accelerator.load_state("out/step-12")
    step = 0 if stops else 12
    for epoch in range(step // 8, 3):
        loader.set_epoch(epoch)
        skipped = 0 if broken or step != 12 else 4
        for (batch,) in accelerator.skip_first_batches(loader, skipped) if skipped else loader:
            accelerator.backward((net(batch) - batch).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if (step := step + 1) == 12:
                accelerator.save_state("out/step-12")
            if stops and step == 14:
                os._exit(1)
    lab.save(net)


def with_lightning(stops, broken):
    import lightning

    data, net = parts()

    class Module(lightning.LightningModule):
        def training_step(self, batch, _index):
            if stops and self.global_step == 18:
                raise RuntimeError("pre-empted")
            return (self.net(batch[0]) - batch[0]).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]

    module, checkpoint = Module(), None if stops else "out/checkpoints/epoch=1-step=16.ckpt"
    module.net = net
    if checkpoint and broken:
        module.load_state_dict(torch.load(checkpoint)["state_dict"])
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=3, default_root_dir="out", accelerator="cpu", **quiet)
    trainer.fit(module, DataLoader(data, 4), ckpt_path=None if broken else checkpoint)


def with_trainer(stops, broken):
    class Preemption(lab.transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if stops and state.global_step == 6:
                raise RuntimeError("pre-empted")

    net = lab.transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-4") if broken else None
    run = lab.trainer(net, parts={"callbacks": [Preemption()]}, save_strategy="steps", save_steps=4)
    lab.finish(run, resume_from_checkpoint=not (stops or broken) or None)


@pytest.mark.parametrize("broken", [False, True], ids=["healthy", "broken"])
@pytest.mark.parametrize(
    ("script", "library", "faults"),
    [
        (with_accelerate, "accelerate", "resume.data"),
        (with_lightning, "lightning", "resume.optimizer resume.schedule epochs max_epochs"),
        (with_trainer, "transformers", "resume.optimizer resume.schedule resume.data max_steps"),
    ],
)
def test_a_resume(bench, script, library, faults, broken):
    pytest.importorskip(library)
    config = None if script is with_trainer else CONFIG
    lab.record(functools.partial(script, True, False), config, status=1)
    report = lab.record(functools.partial(script, False, broken), config)
    assert (len(report.launches), verdicts(report)["resume.weights"]) == (2, "confirmed")
    assert {name for _, name in errors(report)} <= set(faults.split())
    assert report.ok != broken
    assert (verdicts(report).get(faults.split()[0]) == "contradicted") == broken
