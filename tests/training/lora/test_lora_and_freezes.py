"""LoRA or a freeze that was asked for and did not come, beside runs that only look like that."""

import pytest

torch = pytest.importorskip("torch")

import json
import os
from collections import OrderedDict

import lab
import peft
import small_loop
from safetensors.torch import save_file
from torch import nn

from runs import errors, verdicts


def network(**parts):
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(parts or {"stem": nn.Linear(8, 8), "fc": nn.Linear(8, 2)}))


def train(net, steps=5, before=lambda inputs: inputs, save=True):
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        net(before(torch.randn(4, 8))).square().mean().backward()
        optimizer.step()
    os.makedirs("out", exist_ok=True)
    if save:
        torch.save(net.state_dict(), "out/model.pt")
    return net


def adapted():
    return peft.inject_adapter_in_model(
        peft.LoraConfig(r=2, lora_alpha=16, target_modules=["stem"]), network()
    )


class Thin(nn.Module):
    """LoRA by hand, with no name that gives it away."""

    def __init__(self):
        super().__init__()
        self.full = nn.Linear(8, 8).requires_grad_(False)
        self.a, self.b = nn.Parameter(torch.randn(8, 2)), nn.Parameter(torch.zeros(2, 8))

    def forward(self, inputs):
        return self.full(inputs) + inputs @ self.a @ self.b


MODELS = {"whole": network, "peft": adapted, "by hand": lambda: network(stem=Thin())}


@pytest.mark.parametrize(
    ("model", "config", "blamed", "confirmed"),
    [
        ("whole", {"finetuning_type": "lora", "lora_rank": 2, "lora_alpha": 16}, "finetuning_type", None),
        ("whole", {"lora_alpha": 16, "lora_r": 2, "lora_dropout": 0.1}, "lora_r", None),
        ("whole", {"lora": {"enabled": True, "r": 2}}, "lora.enabled", None),
        ("whole", {"lora_layers": 4}, "lora_layers", None),
        ("whole", {"use_lora": False, "lora_r": 2}, None, "use_lora"),
        ("whole", {"mode": "full", "lora": {"r": 2}}, None, None),
        ("whole", {"lora_rank": 0, "lora_alpha": 16, "lora_path": "merged/before"}, None, None),
        ("peft", {"use_peft": True, "lora_r": 2}, None, "use_peft"),
        ("peft", {"train_type": "full"}, "train_type", None),
        ("by hand", {"use_lora": True, "lora_r": 2}, None, "use_lora"),
    ],
)
def test_lora_is_held_against_what_trained(bench, model, config, blamed, confirmed):
    report = lab.record(lambda: train(MODELS[model]()), config)
    assert [name for _, name in errors(report)] == [blamed] * bool(blamed)
    assert confirmed is None or verdicts(report)[confirmed] == "confirmed"


def test_an_adapter_that_joins_after_a_warm_start(bench):
    def script():
        net = train(network(), save=False)
        train(peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["stem"]), net))

    assert verdicts(lab.record(script, {"use_lora": True}))["use_lora"] == "confirmed"


@pytest.mark.parametrize(
    ("metadata", "alpha", "factor", "verdict"),
    [
        ({}, None, 1, "unobserved"),
        ({"lora_adapter_metadata": json.dumps({"unet.lora_alpha": 16})}, None, 1, "confirmed"),
        ({}, 16, 1, "confirmed"),
        ({}, 2, 1, "contradicted"),
        ({}, 2, 8, "unobserved"),
    ],
)
def test_the_alpha_that_a_bare_file_states(bench, metadata, alpha, factor, verdict):
    def script():
        layer = train(adapted(), save=False).stem
        tensors = {
            "lora_unet_stem.lora_down.weight": layer.lora_A.default.weight.detach(),
            "lora_unet_stem.lora_up.weight": factor * layer.lora_B.default.weight.detach(),
        }
        tensors |= {"lora_unet_stem.alpha": torch.tensor(alpha)} if alpha else {}
        save_file(tensors, "out/style.safetensors", metadata)

    report = lab.record(script, {"lora_alpha": 16})
    assert verdicts(report)["lora_alpha"] == verdict
    assert report.ok == (verdict != "contradicted")


def normed():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, affine=False))


@pytest.mark.parametrize(
    ("config", "part", "frozen", "verdict"),
    [
        ({"freeze_llm": True}, "language_model", "eval", "confirmed"),
        ({"freeze_llm": True}, "language_model", None, "contradicted"),
        ({"freeze_vit": True}, "visual", "train", "unobserved"),
        ({"freeze_backbone": True}, "layer1", "eval", "confirmed"),
        ({"freeze_backbone": True}, "layer1", None, "contradicted"),
        ({"freeze_backbone": True, "unfreeze_epoch": 1}, "backbone", None, "unobserved"),
        ({"freeze_modules": ["trunk"]}, "trunk", None, "contradicted"),
        ({"freeze_tower": True}, "eyes", "eval", "unobserved"),
        ({"freeze_encoder": False}, "encoder", "eval", "contradicted"),
        ({"freeze_bn": True}, "bn", "statistics", "confirmed"),
        ({"freeze_bn": True}, "bn", "train", "contradicted"),
    ],
)
def test_a_freeze_is_held_against_its_part(bench, config, part, frozen, verdict):
    def script():
        net = network(**{part: normed(), "fc": nn.Linear(8, 2)})
        net[0].requires_grad_(frozen in (None, "statistics")).train(frozen in (None, "train"))
        train(net)

    key = next(iter(config))
    report = lab.record(script, config)
    assert verdicts(report)[key] == verdict
    assert [name for _, name in errors(report)] == [key] * (verdict == "contradicted")


def test_a_frozen_encoder_that_is_a_module_of_its_own(bench):
    def script():
        train(network(), before=nn.Linear(8, 8).requires_grad_(False))

    assert verdicts(lab.record(script, {"freeze_encoder": True}))["freeze_encoder"] == "unobserved"


def test_layers_are_counted_in_the_stack_that_has_them_frozen(bench):
    def script():
        stacks = {name: nn.Sequential(nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 8)) for name in "ab"}
        stacks["a"][1].requires_grad_(False)
        train(network(**stacks))

    assert verdicts(lab.record(script, {"freeze_layers": 1}))["freeze_layers"] == "confirmed"


class OwnLora(torch.nn.Linear):
    def __init__(self, rate):
        super().__init__(6, 8)
        self.requires_grad_(False)
        self.lora_A, self.lora_B = map(torch.nn.Parameter, (torch.randn(2, 6), torch.zeros(8, 2)))
        self.lora_dropout = torch.nn.Dropout(rate)

    def forward(self, inputs):
        return super().forward(inputs) + self.lora_dropout(inputs) @ self.lora_A.T @ self.lora_B.T


@pytest.mark.parametrize(("rate", "verdict"), [(0.1, "confirmed"), (0.3, "contradicted")])
def test_the_dropout_of_a_lora_layer_that_is_not_pefts(here, rate, verdict):
    def script():
        net = OwnLora(rate)
        small_loop.train(net, torch.optim.Adam([net.lora_A, net.lora_B], 0.01))

    assert verdicts(lab.record(script, {"lora_dropout": 0.1}))["lora_dropout"] == verdict


@pytest.mark.parametrize(("rank", "blamed"), [(4, []), (8, [("lora_unused", "lora_r")])])
def test_a_rank_that_goes_to_a_low_rank_optimizer(bench, rank, blamed):
    def script():
        net = lab.model().train()
        lab.loop(net, optimizer=torch.optim.AdamW([{"params": list(net.parameters()), "rank": rank}]))

    assert errors(lab.record(script, {"lora_r": 4, "lora_all_modules": True})) == blamed


class WithQueue(nn.Linear):
    """Keeps a buffer of over a million elements, and may write one of them in each pass."""

    def __init__(self, writes):
        super().__init__(8, 8)
        self.writes = writes
        self.register_buffer("queue", torch.zeros((1 << 20) + 1))

    def forward(self, inputs):
        self.queue[1] += self.writes
        return super().forward(inputs)


@pytest.mark.parametrize(
    ("writes", "is_cast", "verdict", "said"),
    [
        (0, False, "confirmed", "stayed"),
        (1, False, "unobserved", "1 buffer changed"),
        (1, True, "unobserved", "1 large buffer could not be compared"),
    ],
)
def test_a_large_buffer_of_a_frozen_part_is_compared_whole(here, writes, is_cast, verdict, said):
    def script():
        net = train(network(encoder=WithQueue(writes).requires_grad_(False), fc=nn.Linear(8, 2)), save=False)
        net[0].queue = net[0].queue.half() if is_cast else net[0].queue
        torch.save(net.state_dict(), "out/model.pt")

    (field,) = [f for f in lab.record(script, {"freeze_encoder": True}).fields if f.name == "freeze_encoder"]
    assert field.verdict == verdict
    assert said in field.pairs[0].observed
