"""What the user asked for is neither a fault nor a warning, in whatever way the script does it."""

import pytest

pytest.importorskip("torch")

import os

import lab
import peft
import torch

from runs import errors, verdicts, warnings


def train_only(part, without_gradients=False):
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2)))
    net = torch.nn.ModuleDict({"encoder": layers, "head": torch.nn.Linear(8, 2)})
    optimizer = torch.optim.SGD([p for name, p in net.named_parameters() if name.startswith(part)], lr=0.1)
    for _ in range(3):
        with torch.set_grad_enabled(not without_gradients):
            hidden = net.encoder(torch.randn(4, 8))
        net.head(hidden).square().mean().backward()
        optimizer.step()
        net.zero_grad()
    os.makedirs("out", exist_ok=True)
    torch.save(net.state_dict(), "out/model.pt")


@pytest.mark.parametrize(
    ("config", "part", "verdict"),
    [
        ({"freeze_encoder": True}, "head", "confirmed"),
        ({"linear_probe": True}, "head", "confirmed"),
        ({"train_encoder": False}, "head", "confirmed"),
        ({"freeze_layers": 1}, ("head", "encoder.1"), "confirmed"),
        ({"freeze_stem": True}, "head", "unobserved"),
        ({"freeze_layers": 1}, "head", "contradicted"),
        ({"freeze_encoder": False}, "head", "contradicted"),
        ({"freeze_head": True}, "encoder.0", "contradicted"),
        ({"freeze_bn": True}, "head", "contradicted"),
    ],
)
def test_layers_that_are_left_out_of_the_optimizer(bench, config, part, verdict):
    assert verdicts(lab.record(lambda: train_only(part), config))["weights"] == verdict


def test_a_frozen_part_that_runs_without_gradients(bench):
    report = lab.record(lambda: train_only("", without_gradients=True), {"freeze_encoder": True})
    assert (errors(report), warnings(report), verdicts(report)["weights"]) == ([], [], "confirmed")


@pytest.mark.parametrize("asked", [True, False])
def test_a_frozen_tower_needs_no_adapter(bench, asked):
    def script():
        def tower():
            return torch.nn.ModuleDict(
                {"layers": torch.nn.ModuleList([torch.nn.ModuleDict({"up": torch.nn.Linear(8, 8)})])}
            )

        net = torch.nn.ModuleDict({"vision_tower": tower(), "language_model": tower()})
        adapted = peft.get_peft_model(
            net, peft.LoraConfig(r=2, target_modules=["language_model.layers.0.up"])
        )
        optimizer = torch.optim.SGD(adapted.parameters(), lr=0.1)
        for _ in range(3):
            net.language_model.layers[0].up(net.vision_tower.layers[0].up(torch.randn(4, 8))).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        adapted.save_pretrained("out")

    report = lab.record(script, {"lora_target": "all", "freeze_vision_tower": asked})
    assert any("not adapted" in each.message for each in warnings(report)) != asked
