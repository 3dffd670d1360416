"""Dropout is confirmed when it acted on the loss, in whatever way it is written."""

import pytest

torch = pytest.importorskip("torch")

from pathlib import Path

import lab
import small_loop
from torch import nn
from torch.nn import functional
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from runs import errors, verdicts

RATE = 0.3


class Net(nn.Module):
    """It keeps the rate as a layer or as a number, and `middle` says what it does with it."""

    def __init__(self, middle, holder):
        super().__init__()
        self.first, self.last, self.middle, self.dropout = nn.Linear(6, 8), nn.Linear(8, 3), middle, holder

    def forward(self, inputs):
        return self.last(self.middle(self, self.first(inputs), inputs))


class OwnKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        ctx.mask = (torch.rand_like(hidden) > RATE) / (1 - RATE)
        return hidden * ctx.mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.mask


class OwnDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = RATE

    def forward(self, hidden):
        return hidden * (torch.rand_like(hidden) > self.p) / (1 - self.p)


def attend(hidden, rate):
    heads = hidden.view(-1, 1, 4, 2)
    return scaled_dot_product_attention(heads, heads, heads, dropout_p=rate).flatten(1)


def recur(net, hidden, _):
    return net.dropout(hidden[:, None])[0][:, 0]


def layer():
    return nn.Dropout(RATE)


def number():
    return RATE


WAYS = {
    "a layer": (lambda net, h, _: net.dropout(h), layer, "confirmed"),
    "in place, on a view": (
        lambda net, h, _: net.dropout(h.view(-1, 8)).relu_(),
        lambda: nn.Dropout(RATE, inplace=True),
        "confirmed",
    ),
    "a function": (lambda net, h, _: dropout(h, net.dropout), number, "confirmed"),
    "a function, with no rate on a module": (lambda net, h, _: dropout(h, RATE), lambda: None, "confirmed"),
    "inside attention": (lambda net, h, _: attend(h, net.dropout), number, "confirmed"),
    "inside checkpointed attention": (
        lambda net, h, _: checkpoint(attend, h, net.dropout.p, use_reentrant=False),
        layer,
        "confirmed",
    ),
    "under reentrant checkpointing": (
        lambda net, h, _: checkpoint(net.dropout, h, use_reentrant=True),
        layer,
        "confirmed",
    ),
    "between recurrent layers": (recur, lambda: nn.GRU(8, 8, 2, dropout=RATE, batch_first=True), "confirmed"),
    "by hand": (lambda net, h, _: h * (torch.rand_like(h) > RATE) / (1 - RATE), number, "confirmed"),
    "a layer of the script's own": (lambda net, h, _: net.dropout(h), OwnDropout, "confirmed"),
    "a layer of the script's own that is never called": (lambda net, h, _: h, OwnDropout, "contradicted"),
    "after a frozen part": (lambda net, h, _: net.dropout(h.detach()), layer, "confirmed"),
    "a layer that is never called": (lambda net, h, _: h, layer, "contradicted"),
    "a number that is never used": (lambda net, h, _: h, number, "contradicted"),
    "a discarded result": (lambda net, h, _: (net.dropout(h), h)[1], layer, "contradicted"),
    "a function that is not told to train": (
        lambda net, h, _: functional.alpha_dropout(h, net.dropout),
        number,
        "contradicted",
    ),
    "attention that is not given the rate": (lambda net, h, _: attend(h, 0.0), number, "contradicted"),
    "another rate than the stated one": (lambda net, h, _: dropout(h, 0.5), number, "contradicted"),
    "one recurrent layer": (recur, lambda: nn.GRU(8, 8, dropout=RATE, batch_first=True), "contradicted"),
    "a custom autograd function": (lambda net, h, _: OwnKernel.apply(h), layer, "unobserved"),
    "by hand, on the inputs": (
        lambda net, _, inputs: net.first(inputs * (torch.rand_like(inputs) > net.dropout)),
        number,
        "unobserved",
    ),
    "discarded after a frozen part": (lambda net, h, _: (net.dropout(h.detach()), h)[1], layer, "unobserved"),
}


def train(net):
    small_loop.train(net, torch.optim.SGD(net.parameters(), 0.01), epochs=2)


@pytest.mark.parametrize("way", WAYS)
def test_dropout_is_followed_to_the_loss(here, way):
    middle, holder, verdict = WAYS[way]

    report = lab.record(lambda: train(Net(middle, holder())), {"drop_rate": RATE})

    assert verdicts(report)["drop_rate"] == verdict
    assert (("dropout_active", "drop_rate") in errors(report)) == (verdict == "contradicted")


def test_random_augmentation_does_not_hide_dropout_that_never_ran(here):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            inputs, label = super().__getitem__(index)
            return inputs + torch.randn(6), label

    def script():
        small_loop.batches = lambda: DataLoader(Noisy(torch.randn(32, 6), torch.arange(32) % 3), 8)
        train(Net(lambda net, h, _: h, RATE))

    assert errors(lab.record(script, {"drop_rate": RATE})) == [("dropout_active", "drop_rate")]


def test_dropout_that_begins_late_does_not_stop_the_run(here):
    def script():
        calls = iter(range(1000))
        net = Net(lambda net, h, _: net.dropout(h) if next(calls) > 50 else h, layer())
        small_loop.train(net, torch.optim.SGD(net.parameters(), 0.01), epochs=26)

    assert verdicts(lab.record(script, {"drop_rate": RATE}, fail_fast=True))["drop_rate"] == "confirmed"


def test_a_model_can_be_scripted_and_traced_while_its_dropout_is_watched(here):
    def script():
        net = nn.Sequential(nn.Linear(6, 8), nn.Dropout(RATE), nn.Linear(8, 3))

        def export():
            with Path("exports").open("a") as file:
                scripted, traced = torch.jit.script(net), torch.fx.symbolic_trace(net)
                print("aten::dropout" in str(scripted.inlined_graph), len(traced.graph.nodes), file=file)

        small_loop.train(net, torch.optim.SGD(net.parameters(), 0.01), epochs=1, after_step=export)

    assert verdicts(lab.record(script, {"drop_rate": RATE}))["drop_rate"] == "confirmed"
    assert set(Path("exports").read_text().splitlines()) == {"True 5"}


def advice(report):
    return " ".join(each.next_step for each in report.findings if each.severity == "error")


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("key", ["module_dropout", "rank_dropout"])
def test_an_adapter_that_drops_by_a_draw_of_its_own(bench, key, mode):
    peft = pytest.importorskip("peft")

    def script():
        config = peft.LoKrConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj"], **{key: 0.1})
        lab.loop(peft.get_peft_model(lab.model(), config).train(mode == "train"), epochs=1)

    report = lab.record(script)

    assert verdicts(report)[f"adapter.{key}"] == ("unobserved" if mode == "train" else "contradicted")
    assert ("model.train()" in advice(report)) == (mode == "eval")


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_an_adapter_whose_own_layer_drops_whole_blocks(bench, mode):
    peft = pytest.importorskip("peft")

    def script():
        config = peft.BOFTConfig(boft_block_size=4, target_modules=["q_proj"], boft_dropout=RATE)
        lab.loop(peft.get_peft_model(lab.model(), config).train(mode == "train"), epochs=1)

    report = lab.record(script)

    assert verdicts(report)["adapter.boft_dropout"] == ("unobserved" if mode == "train" else "contradicted")
    assert report.ok == (mode == "train")


def skips_a_layer(net, hidden, _):
    return net.dropout(hidden if torch.rand(()) < RATE else hidden + hidden.tanh())


@pytest.mark.parametrize(
    ("key", "middle", "kept", "verdict"),
    [
        ("drop_rate", skips_a_layer, {"layerdrop": RATE}, "unobserved"),
        ("layer_dropout", skips_a_layer, {}, "unobserved"),
        ("layer_dropout", skips_a_layer, {"layer_dropout": 0.5}, "contradicted"),
        ("layer_dropout", lambda net, h, _: net.dropout(h), {"layer_dropout": RATE}, "contradicted"),
        ("layer_dropout", lambda net, h, _: net.dropout(h), {}, "contradicted"),
        ("dropout", skips_a_layer, {}, "contradicted"),
    ],
    ids=["kept", "in the script", "kept as another", "kept and unused", "unused", "the layers' own rate"],
)
def test_a_rate_that_no_dropout_layer_has(here, key, middle, kept, verdict):
    def script():
        net = Net(middle, nn.Dropout(0.0 if key == "drop_rate" else 0.1))
        vars(net).update(kept)
        train(net)

    report = lab.record(script, {key: RATE})

    assert verdicts(report)[key] == verdict
    assert "model.train()" not in advice(report)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_training_mode_is_advised_only_to_a_model_in_eval_mode(here, mode):
    report = lab.record(
        lambda: train(Net(lambda net, h, _: h, layer()).train(mode == "train")), {"dropout": RATE}
    )

    assert errors(report) == [("dropout_active", "dropout")]
    assert ("model.train()" in advice(report)) == (mode == "eval")


@pytest.mark.parametrize("rate", [RATE, 0.0])
def test_eval_mode_that_a_validation_leaves_on(here, rate):
    def script():
        net = nn.Sequential(nn.Linear(6, 8), nn.Dropout(rate), nn.Linear(8, 3))
        small_loop.train(net, torch.optim.SGD(net.parameters(), 0.01), after_epoch=net.eval)

    report = lab.record(script)

    assert errors(report) == [("dropout_active", "dropout")] * bool(rate)
    assert all(each in advice(report) for each in ("after every validation", "rate to 0")) == bool(rate)
