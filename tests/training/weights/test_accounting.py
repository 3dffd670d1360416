"""Every tensor must be accounted for on both sides, whatever a healthy save does to the model on the way."""

import copy
import os
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import lab
from safetensors.torch import load_file, save_file
from safetensors.torch import save as to_bytes
from torch import nn

from asrun.instrument.checksums import add_on_the_device, checksums
from asrun.instrument.shards import Piece
from asrun_verify.storage.checksum import Checksum, checksum_of
from runs import errors, warnings

ADAPTER = "out/adapter_model.safetensors"


def network():
    return nn.Sequential(nn.Linear(8, 40), nn.BatchNorm1d(40), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 4))


def trained(net=None, each_step=lambda net, step: None, dtype=torch.float32):
    net = (network() if net is None else net).to(dtype)
    optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], lr=0.01)
    for step in range(1, 13):
        inputs = torch.randn(16, 8, dtype=dtype)
        (net(inputs) - inputs[:, :4]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        each_step(net, step)
    return net


def save(content, name="model.pt"):
    torch.save(content, f"out/{name}")


def with_a_frozen_backbone(loaded=False):
    net = nn.Sequential(nn.Sequential(nn.Linear(8, 40), nn.Linear(40, 40)), nn.Linear(40, 4))
    if loaded:
        torch.save(net[0].state_dict(), "backbone.pt")
        net[0].load_state_dict(torch.load("backbone.pt"))
    net[0].requires_grad_(False)
    return net


def on_another_backbone():
    export = with_a_frozen_backbone()
    export[1] = trained(with_a_frozen_backbone())[1]
    save(export.state_dict())


def in_two_files():
    net = trained(with_a_frozen_backbone())
    save(net[0].state_dict(), "backbone.pt")
    save(net[1].state_dict(), "head.pt")


def changed(change, net=None, **options):
    state = copy.deepcopy(trained(net, **options).state_dict())
    change(state)
    save(state)


def changed_in_place():
    net = trained()
    net.state_dict()["2.weight"][3, 5:7] = 0
    save(net.state_dict())


def fused(order):
    names = [f"{part}_proj" for part in ("q", "k", "v")]
    net = nn.Sequential()
    for name in names:
        net.add_module(name, nn.Linear(8, 8, bias=False))
    net.add_module("out", nn.Linear(8, 4))
    state = trained(net).state_dict()
    state["qkv_proj.weight"] = torch.cat([state.pop(f"{part}_proj.weight") for part in order])
    save(state)


def transposed():
    state = trained().state_dict()
    save_file({name: values.t().contiguous() for name, values in state.items()}, "out/weights.safetensors")


def with_an_average(spoil=lambda state: None, alone=False):
    net = network()
    mean = copy.deepcopy(net.state_dict())

    def follow(net, _step):
        for name, values in net.state_dict().items():
            mean[name] = mean[name].lerp(values, 0.3) if values.is_floating_point() else values.clone()

    trained(net, follow)
    spoil(mean)
    save(mean if alone else {"model": net.state_dict(), "ema": mean, "losses": torch.randn(12), "epoch": 1})


def beside_a_damaged_one():
    state = copy.deepcopy(trained().state_dict())
    save(state, "last.pt")
    state["2.weight"][3, 5] = 0
    save(state, "best.pt")


def best_loaded_at_the_end():
    kept = {}
    net = trained(each_step=lambda net, step: step == 7 and kept.update(copy.deepcopy(net.state_dict())))
    net.load_state_dict(kept)
    save(net.state_dict())


def renumbered():
    net = trained(
        nn.Sequential(
            *(layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.Identity())), nn.Linear(8, 4)
        )
    )
    save(nn.Sequential(*net[::2]).state_dict())


def zeroed(name):
    return lambda state: state[name].view(-1)[1:3].zero_()


def with_an_average_of_the_parameters():
    net = trained()
    save(
        {"model": net.state_dict(), "ema": {name: p.detach() * 1.0001 for name, p in net.named_parameters()}}
    )


CASES = {
    "a checkpoint with an average that has no buffers": (with_an_average_of_the_parameters, "confirmed", ""),
    "the whole module, with its buffers": (
        lambda: save(trained()),
        "confirmed",
        "every element of 11 tensors",
    ),
    "widened to float32": (lambda: save(trained(dtype=torch.bfloat16).float().state_dict()), "confirmed", ""),
    "master weights": (
        lambda: changed(
            lambda s: s.update({"2.weight": s["2.weight"].float() * 1.0001}), dtype=torch.bfloat16
        ),
        "confirmed",
        "",
    ),
    "fused": (lambda: fused("qkv"), "confirmed", ""),
    "fused in another order": (lambda: fused("kqv"), "contradicted", "under the names of others"),
    "transposed": (transposed, "confirmed", ""),
    "renumbered": (renumbered, "confirmed", ""),
    "the best state, loaded at the end": (best_loaded_at_the_end, "confirmed", ""),
    "a checkpoint with an average": (with_an_average, "confirmed", "from the end of the training"),
    "an average alone": (lambda: with_an_average(alone=True), "confirmed", "the average or earlier state"),
    "an average with a new layer": (
        lambda: with_an_average(lambda state: state["1.weight"].normal_(), alone=True),
        "unobserved",
        "1.weight",
    ),
    "a head on the backbone that it trained on": (
        lambda: save(trained(with_a_frozen_backbone()).state_dict()),
        "confirmed",
        "",
    ),
    "a head on another backbone": (on_another_backbone, "contradicted", "4 frozen tensors"),
    "two elements of a frozen matrix": (
        lambda: changed(zeroed("0.1.weight"), with_a_frozen_backbone()),
        "contradicted",
        "0.1.weight",
    ),
    "a frozen matrix left out": (
        lambda: changed(lambda state: state.pop("0.1.weight"), with_a_frozen_backbone()),
        "contradicted",
        "0.1.weight",
    ),
    "a backbone in a file of its own": (in_two_files, "confirmed", ""),
    "the head of a loaded backbone": (
        lambda: save(trained(with_a_frozen_backbone(loaded=True))[1].state_dict()),
        "confirmed",
        "",
    ),
    "the head of a backbone that is nowhere": (
        lambda: save(trained(with_a_frozen_backbone())[1].state_dict()),
        "unobserved",
        "lack 4 tensors",
    ),
    "two elements of a trained matrix": (lambda: changed(zeroed("2.weight")), "unobserved", "2.weight"),
    "two elements, in the live model": (changed_in_place, "unobserved", "after the last optimizer step"),
    "other running statistics": (lambda: changed(zeroed("1.running_mean")), "unobserved", "1.running_mean"),
    "no running statistics": (
        lambda: save(dict(trained().named_parameters())),
        "unobserved",
        "1.running_mean",
    ),
    "a damaged file beside a whole one": (beside_a_damaged_one, "unobserved", "best.pt"),
}


def recorded(train):
    def script():
        torch.manual_seed(0)
        Path("out").mkdir(exist_ok=True)
        train()

    report = lab.record(script)
    (weights,) = [field for field in report.fields if field.name == "weights"]
    return (
        report,
        weights.verdict,
        [pair for pair in weights.pairs if pair.check == "saved_is_live"][-1].observed,
    )


@pytest.mark.parametrize("name", CASES)
def test_every_tensor_is_accounted_for(here, name):
    script, wanted, said = CASES[name]
    report, verdict, observed = recorded(script)
    assert verdict == wanted, observed
    assert said in observed
    assert errors(report) == [("saved_is_live", "weights")] * (wanted == "contradicted")


class WithFrozenPart(nn.Module):
    """A head and a loaded, frozen part. `join` says what the one has to do with the other."""

    def __init__(self, join, drifts):
        super().__init__()
        self.frozen = nn.Sequential(nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 8, 3), nn.BatchNorm1d(8), nn.ReLU())
        self.head, self.join = nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 4)), join
        torch.save(self.frozen.state_dict(), "frozen.pt")
        self.frozen.load_state_dict(torch.load("frozen.pt"))
        self.frozen.requires_grad_(False).train(drifts)

    def forward(self, inputs):
        return self.join(self.head, self.frozen(inputs), inputs)


JOINS = {
    "a backbone's view": (lambda head, features, _: head(features[..., 0]), "contradicted"),
    "a pooled backbone": (lambda head, features, _: head(features.mean(2)), "contradicted"),
    "a teacher": (lambda head, features, inputs: head(inputs / 2) - features.mean(2)[:, :4], "unobserved"),
}


@pytest.mark.parametrize("drifts", [False, True])
@pytest.mark.parametrize("part", JOINS)
def test_a_head_needs_the_statistics_of_the_part_that_fed_it(here, part, drifts):
    join, wanted = JOINS[part]

    def script():
        save(trained(WithFrozenPart(join, drifts)).head.state_dict())
        assert not nn.modules.module._global_forward_hooks

    report, verdict, observed = recorded(script)
    assert verdict == (wanted if drifts else "confirmed")
    assert errors(report) == [("saved_is_live", "weights")] * (verdict == "contradicted")
    said = [observed, *(each.message for each in warnings(report))]
    assert any("frozen.2.running_mean" in each for each in said) == drifts


@pytest.mark.parametrize("drifts", [False, True])
def test_an_adapter_needs_the_statistics_that_it_trained_with(here, drifts):
    peft = pytest.importorskip("peft")

    def script():
        net = peft.get_peft_model(network(), peft.LoraConfig(r=2, target_modules=["0", "2"]))
        trained(net.train(drifts)).save_pretrained("out")

    _, verdict, observed = recorded(script)
    assert (verdict, "1.running_mean" in observed) == ("contradicted" if drifts else "confirmed", drifts)


@pytest.mark.parametrize("options", [{}, {"trainable_token_indices": [1, 2]}], ids=["plain", "tokens"])
@pytest.mark.parametrize("is_altered", [False, True])
def test_frozen_embeddings_that_peft_saves_beside_an_adapter(here, options, is_altered):
    peft = pytest.importorskip("peft")
    import transformers

    def script():
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
        net = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
        net.resize_token_embeddings(34, mean_resizing=False)
        net = peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["q_proj"], **options))
        optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], lr=0.01)
        for _ in range(6):
            tokens = torch.randint(4, (4, 8))
            net(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        net.save_pretrained("out", save_embedding_layers=True)
        if is_altered:
            tensors = {name: each.clone() for name, each in load_file(ADAPTER).items()}
            next(each for name, each in tensors.items() if "embed" in name and len(each) == 34)[33, 1] += 1
            Path(ADAPTER).write_bytes(to_bytes(tensors))

    _, verdict, observed = recorded(script)
    assert verdict == ("contradicted" if is_altered else "confirmed"), observed


@pytest.mark.parametrize("kind", ["model", "imatrix", "older"])
def test_a_gguf_model_that_the_training_writes_beside_its_weights_is_a_gap(here, kind):
    gguf = pytest.importorskip("gguf")

    def convert():
        writer = gguf.GGUFWriter("out/model.gguf", "llama")
        writer.add_type("imatrix" if kind == "imatrix" else "model")
        writer.add_tensor("output.weight", torch.ones(4, 8).numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def script():
        save(trained().state_dict())
        if kind != "older":
            convert()

    if kind == "older":
        Path("out").mkdir()
        assert lab.forked(convert) == [0]
        os.utime("out/model.gguf", (0, 0))
    _, verdict, observed = recorded(script)
    wanted = ("unobserved", True) if kind == "model" else ("confirmed", False)
    assert (verdict, "model.gguf was not compared" in observed) == wanted


@pytest.mark.parametrize(
    ("saves_each", "bad", "verdict"),
    [
        (True, None, "confirmed"),
        (True, 2, "contradicted"),
        (False, None, "unobserved"),
        (False, 2, "unobserved"),
    ],
)
def test_a_member_after_many_trainings_is_not_passed_over(here, monkeypatch, saves_each, bad, verdict):
    monkeypatch.setattr("asrun.frameworks.plain.trainings._MANY_TRAININGS", 2)

    def script():
        states = []
        for member in range(4):
            net = network()
            first = copy.deepcopy(net.state_dict())
            states.append(trained(net).state_dict() if member != bad else (trained(net), first)[1])
            if saves_each:
                save(states[-1], f"member{member}.pt")
        for member, state in enumerate(() if saves_each else states):
            save(state, f"member{member}.pt")

    assert recorded(script)[1] == verdict


def test_the_shards_of_any_axis_add_up_and_a_device_folds_as_the_host_does(here):
    def work():
        whole = torch.randn(5, 70, 91)
        wanted = checksum_of(whole.half().numpy().tobytes())
        for axis in range(3):
            total, start = 0, [0, 0, 0]
            for part in whole.chunk(2, axis):
                piece = Piece(
                    None, whole.shape, lambda part=part: part, whole.shape, tuple(start), part.shape
                )
                total ^= checksums(piece, ["F16"])["F16"]
                start[axis] += part.shape[axis]
            assert total == wanted
        checksum, data = Checksum(), whole.half().view(torch.uint8).reshape(-1)
        add_on_the_device(checksum, data[:102], 0)
        add_on_the_device(checksum, data[102:], 102)
        assert checksum.value == wanted

    assert lab.forked(work) == [0]
