"""Losses and layers inside autograd functions and hooks, and backward passes that train nothing."""

import pytest

pytest.importorskip("torch")

import lab
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from twins import twin

from runs import errors, verdicts

FEATURES = {"bf16": "autocast", "gradient_checkpointing": "recomputed", "attention": "attention_kernel"}
ASKED = {"bf16": True, "gradient_checkpointing": True, "attention": "sdpa"}


class Encoder(torch.nn.Module):
    """Has the features in `ASKED`, or none of them. Its head is always float32."""

    def __init__(self, plain=False):
        super().__init__()
        self.plain, self.head = plain, torch.nn.Linear(16, 4)
        self.first, self.inputs = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)

    def attend(self, x):
        x = self.inputs(x)
        return (x @ x.mT).softmax(-1) @ x if self.plain else functional.scaled_dot_product_attention(x, x, x)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=not self.plain):
            x = self.first(x)
            x = self.attend(x) if self.plain else checkpoint(self.attend, x, use_reentrant=False)
        return x.float().mean((1, 2))

    def loss(self, hidden):
        return functional.cross_entropy(self.head(hidden), torch.arange(len(hidden)))


def train(net, differentiate, every=1):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for index, batch in enumerate(torch.utils.data.DataLoader(torch.randn(24, 1, 8, 16), batch_size=4), 1):
        differentiate(batch)
        if index % every == 0:
            optimizer.step()
            optimizer.zero_grad()
    lab.save(net)


def contrastive(rows, temperature=1.0):
    return functional.cross_entropy(rows @ rows.T / temperature, torch.arange(len(rows)))


def headless(plain=False):
    net = Encoder(plain)
    del net.head
    return net


def cached_in_a_hook(net, batch, temperature=1.0):
    def replay(_gradient):
        with torch.enable_grad():
            torch.dot(net(batch).flatten(), rows.grad.flatten()).backward()

    with torch.no_grad():
        rows = net(batch)
    (loss := contrastive(rows.requires_grad_(), temperature)).backward()
    (loss := loss.detach().requires_grad_()).register_hook(replay)
    loss.backward()


@twin(FEATURES | {"temperature": "in_force"}, ASKED | {"temperature": 0.5})
def test_a_model_that_runs_in_a_hook_of_the_loss(broken):
    net = headless(broken)
    train(net, lambda batch: cached_in_a_hook(net, batch, 2.0 if broken else 0.5))


def test_a_hook_that_runs_the_model_is_no_checkpointing(bench):
    net = headless(plain=True)
    script = lambda: train(net, lambda batch: cached_in_a_hook(net, batch))  # noqa: E731
    assert (
        verdicts(lab.record(script, {"gradient_checkpointing": False}))["gradient_checkpointing"]
        == "confirmed"
    )


@twin({"problem_type": "loss_form"}, {"problem_type": "single_label_classification"})
def test_a_cached_loss_is_known_from_its_own_pass(broken):
    def differentiate(batch):
        rows = (hidden := net(batch)).detach().requires_grad_()
        (functional.mse_loss(rows, torch.ones_like(rows)) if broken else contrastive(rows)).backward()
        hidden.backward(rows.grad)

    train(net := headless(), differentiate)


@twin(FEATURES, ASKED)
def test_a_loss_that_is_differentiated_before_the_layers(broken):
    def differentiate(batch):
        cut = (hidden := net(batch)).detach().requires_grad_()
        for chunk in cut.split(2):
            net.loss(chunk).backward()
        hidden.backward(cut.grad)

    train(net := Encoder(broken), differentiate)


class TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, net, hidden):
        cut = hidden.detach().requires_grad_()
        with torch.enable_grad():
            losses = [net.loss(chunk) for chunk in cut.split(2)]
        for loss in losses:
            loss.backward()
        ctx.gradient = cut.grad
        return sum(loss.detach() for loss in losses)

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient * ctx.gradient


@twin(FEATURES | {"grad_accum": "accumulation"}, ASKED | {"grad_accum": 2})
def test_a_fused_loss_that_differentiates_its_own_chunks(broken):
    net = Encoder(broken)
    train(net, lambda batch: TiledLoss.apply(net, net(batch)).backward(), every=1 if broken else 2)


@twin({"grad_accum": "accumulation"}, {"grad_accum": 3})
def test_a_trial_on_scratch_layers_is_no_micro_batch(broken):
    trials = [torch.nn.Linear(2, 2), torch.nn.Tanh()]

    def differentiate(batch):
        while trials:
            trials.pop()(torch.ones(2, requires_grad=True)).sum().backward()
        (net.loss(net(batch)) / 3).backward()

    train(net := Encoder(), differentiate, every=1 if broken else 3)


class FusedLinear(torch.autograd.Function):
    """Returns float32, whatever it computes in."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x @ weight.T).float()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.flatten(0, -2).T @ x.flatten(0, -2)


class DeclaredLinear(FusedLinear):
    forward = staticmethod(torch.amp.custom_fwd(FusedLinear.forward, device_type="cpu"))


def fused_layers(function, autocast):
    def differentiate(x):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            for layer in net.first, net.inputs:
                x = function.apply(x, layer.weight) + layer.bias
        net.loss(x.mean((1, 2))).backward()

    train(net := Encoder(), differentiate)


@twin({"bf16": "autocast"}, {"bf16": True})
def test_fused_layers_that_say_whether_autocast_was_on(broken):
    fused_layers(DeclaredLinear, autocast=not broken)


def test_fused_layers_that_hide_their_precision(bench):
    report = lab.record(lambda: fused_layers(FusedLinear, autocast=True), {"bf16": True})
    assert (errors(report), verdicts(report)["bf16"]) == ([], "unobserved")


class Rotation(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: -x)


@pytest.mark.parametrize(
    ("name", "module", "verdict"),
    [
        ("_LigerRopeFunction", __name__, "confirmed"),
        ("_RopeOnTiles", "liger_kernel.ops.rope", "confirmed"),
        ("_RopeOnTiles", __name__, "contradicted"),
    ],
)
def test_a_kernel_is_known_by_its_name_or_its_package(bench, name, module, verdict):
    kernel, net = type(name, (Rotation,), {"__module__": module}), Encoder()
    script = lambda: train(net, lambda batch: net.loss(kernel.apply(net(batch))).backward())  # noqa: E731
    assert verdicts(lab.record(script, {"use_liger_kernel": True}))["use_liger_kernel"] == verdict
