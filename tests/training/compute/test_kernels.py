"""Flex attention, compiled regions, loss scalers, other people's autograd functions, and the probes'
memory."""

import pytest

pytest.importorskip("torch")

import resource
import time
from pathlib import Path

import lab
import torch
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel
from twins import twin

import asrun
from runs import errors, pairs, verdicts, warnings


class Attends(torch.nn.Module):
    def __init__(self, attention, checkpoint=None):
        super().__init__()
        torch.manual_seed(0)
        self.attention, self.checkpoint = attention, checkpoint or (lambda layer, x: layer(x))
        self.first, self.inputs, self.head = (torch.nn.Linear(16, 16) for _ in range(3))

    def layer(self, x):
        x = self.inputs(x)
        return self.attention(x, x, x)

    def forward(self, x):
        return self.head(self.checkpoint(self.layer, self.first(x))).float().square().mean()


def train(net, run=None, lengths=(8, 8, 8, 8)):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for batch in torch.utils.data.DataLoader([torch.randn(1, length, 16) for length in lengths]):
        (run or net)(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    lab.save(net)


@pytest.mark.parametrize(
    ("compiled_lengths", "verdict"), [((8, 12), "confirmed"), ((8,), "contradicted"), ((), "contradicted")]
)
def test_flex_attention_must_be_compiled_at_every_length(bench, compiled_lengths, verdict):
    def script():
        flex_attention._validate_device = lambda *_, **__: (
            None
        )  # The reference has a backward pass on the CPU.
        compiled = torch.compile(flex_attention.flex_attention, backend="aot_eager", dynamic=False)
        kernels = dict.fromkeys(compiled_lengths, compiled)
        net = Attends(lambda q, k, v: kernels.get(q.shape[2], flex_attention.flex_attention)(q, k, v))
        train(net, lengths=(8, 8, 12, 8))

    assert verdicts(lab.record(script, {"attention": "flex_attention"}))["attention"] == verdict


sdpa = torch.nn.functional.scaled_dot_product_attention


@twin(
    {"bf16": "autocast", "gradient_checkpointing": "recomputed", "attention": "attention_kernel"},
    {"bf16": True, "gradient_checkpointing": True, "attention": "sdpa"},
)
def test_a_compiled_model_hides_nothing(broken):
    def checkpoint(layer, x):
        return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)

    net = Attends(lambda q, k, v: (q @ k.mT).softmax(-1) @ v) if broken else Attends(sdpa, checkpoint)
    run = torch.autocast("cpu", torch.bfloat16, enabled=not broken)(torch.compile(net, backend="aot_eager"))
    train(net, run)


def test_the_math_kernel_of_sdpa_is_a_warning(bench):
    def script():
        with sdpa_kernel(SDPBackend.MATH):
            train(Attends(sdpa))

    report = lab.record(script, {"attention": "sdpa"})
    assert (report.status, [each.code for each in warnings(report) if each.field == "attention"]) == (
        "pass",
        ["attention_kernel"],
    )


class Parks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach()
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.requires_grad_()
        with torch.enable_grad():
            torch.autograd.backward(ctx.layer(x), gradient)
        return None, x.grad


@twin({"gradient_checkpointing": "recomputed"}, {"gradient_checkpointing": True})
def test_checkpointing_is_known_by_what_it_does(broken):
    train(Attends(sdpa, None if broken else Parks.apply))


class LigerDouble(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@twin({"use_liger_kernel": "function_ran"}, {"use_liger_kernel": True})
def test_a_fused_kernel_ran(broken):
    train(Attends(sdpa, lambda layer, x: 2 * layer(x) if broken else LigerDouble.apply(layer(x))))


def test_a_loss_inside_a_fused_function_is_not_judged(bench):
    net = Attends(sdpa)
    report = lab.record(
        lambda: train(net, lambda x: LigerDouble.apply(net.head(x).sum())), {"loss_type": "sigmoid"}
    )
    assert verdicts(report)["loss_type"] == "unobserved"


def scaled_loop(steps, counts_skipped=True, fused=False):
    net = Attends(sdpa)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, fused=fused)
    scaler, done = torch.amp.GradScaler("cpu", init_scale=2.0**26), 0
    while done < steps:
        with torch.autocast("cpu", torch.float16):
            loss = net(torch.randn(1, 1, 8, 16))
        scale = scaler.get_scale()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        done += counts_skipped or scaler.get_scale() >= scale
    assert scaler.get_scale() < 2.0**25
    lab.save(net)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("steps", "counts_skipped", "verdict"),
    [(20, True, "confirmed"), (20, False, "confirmed"), (15, True, "contradicted")],
)
def test_steps_that_a_scaler_skips(bench, steps, counts_skipped, verdict, fused):
    report = lab.record(lambda: scaled_loop(steps, counts_skipped, fused), {"max_steps": 20})
    assert verdicts(report)["max_steps"] == verdict


def test_a_finished_run_is_taken_up_from_an_earlier_checkpoint(bench):
    def script(**options):
        lab.finish(lab.trainer(save_strategy="steps", save_steps=4), **options)

    lab.record(script)
    report = lab.record(lambda: script(resume_from_checkpoint="out/checkpoint-4"))
    assert (report.status, verdicts(report)["max_steps"]) == ("pass", "confirmed")


@pytest.mark.parametrize(
    ("asked", "trained", "blamed"),
    [(False, "the last norm", False), (True, "the last norm", True), (True, "", False)],
    ids=["not asked for", "asked for, and out of sight", "seen to run"],
)
def test_slow_steps_are_blamed_only_on_a_kernel_that_was_asked_for_and_not_seen(
    bench, asked, trained, blamed
):
    def script():
        net, calls = lab.model(**{"attn_implementation": "sdpa"} if asked else {}), []
        if trained:
            net.requires_grad_(False).model.norm.requires_grad_()
        net.register_forward_hook(lambda *_: time.sleep(0.4 * (calls.append(0) or len(calls) % 2)))
        lab.finish(lab.trainer(net, lab.rows(longest=4), max_steps=12))

    assert errors(lab.record(script)) == [("step_time", "attn_implementation")] * blamed


def test_tf32_is_read_in_either_way_of_setting_it(bench):
    def script():
        torch.cuda.is_available = lambda: True
        if hasattr(torch.backends, "fp32_precision"):
            torch.backends.fp32_precision = "tf32"
        else:
            torch.backends.cuda.matmul.allow_tf32 = True
        train(Attends(sdpa))

    report = lab.record(script, {"tf32": True, "dtype": "float32"})
    assert (verdicts(report)["tf32"], verdicts(report)["dtype"]) == ("confirmed", "confirmed")


def test_nothing_is_read_once_the_loop_is_being_captured(bench):
    """Only a GPU can capture, so torch is told that it does. tests/gpu has the real thing."""

    def script():
        net = Attends(sdpa)

        def refuse(*_):
            Path("waited").touch()

        def capture_from_the_fourth(*_):
            if len(calls := net.__dict__.setdefault("calls", [])) == 3:
                torch.cuda._initialized, torch.cuda.is_current_stream_capturing = True, lambda: True
                torch.Tensor.tolist = torch.Tensor.cpu = refuse
            calls.append(0)

        net.register_forward_pre_hook(capture_from_the_fourth)
        kept = torch.cuda._initialized, torch.Tensor.tolist, torch.Tensor.cpu
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(4):
            net(torch.randn(1, 1, 8, 16)).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda._initialized, torch.Tensor.tolist, torch.Tensor.cpu = kept
        lab.save(net)

    report = lab.record(script, {"max_steps": 100})
    assert not Path("waited").exists()
    assert (errors(report), pairs(report, "max_steps")["step_count"]) == ([], "unobserved")


def test_no_probe_copies_the_logits(bench):
    def script():
        head = torch.nn.Linear(8, 16384).bfloat16()
        optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for _ in range(2):
            (-torch.log_softmax(head(torch.randn(2048, 8).bfloat16()) / 2.0, -1)[:, :4].mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        Path("peak").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
        lab.save(head)

    assert lab.forked(script) == [0]
    plain = int(Path("peak").read_text())
    lab.record(script, {"temperature": 2.0})
    assert verdicts(asrun.verify("out"))["temperature"] == "confirmed"
    assert int(Path("peak").read_text()) < 1.15 * plain
