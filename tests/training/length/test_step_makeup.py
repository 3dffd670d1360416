"""What goes into one step: its micro-batches, and the clipping of its gradients."""

import pytest

torch = pytest.importorskip("torch")

import lab
from small_loop import batches, parts, save, train
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_
from twins import twin

from runs import errors, pairs, verdicts


def cached_backward(net, inputs, labels, weight=1.0):
    """The loss's gradient is taken on detached outputs, and then sent through the model in chunks."""
    with torch.no_grad():
        outputs = net(inputs)
    (weight * cross_entropy(outputs.requires_grad_(), labels)).backward()
    for chunk, gradient in zip(inputs.split(3), outputs.grad.split(3), strict=True):
        (net(chunk) * gradient).sum().backward()


@pytest.mark.parametrize(("every", "verdict"), [(2, "confirmed"), (1, "unobserved")])
def test_a_loop_whose_loss_caches_its_gradients(here, every, verdict):
    def script():
        net, optimizer = parts()
        for index, batch in enumerate(batches(96), 1):
            cached_backward(net, *batch, weight=1 / every)
            if index % every == 0:
                optimizer.step()
                optimizer.zero_grad()
        save(net)

    report = lab.record(script, {"grad_accum": 2, "global_batch_size": 8 * every})
    assert errors(report) == []
    assert (verdicts(report)["grad_accum"], verdicts(report)["global_batch_size"]) == (verdict, "confirmed")


def test_a_cached_loss_in_a_loop_with_no_loader(here):
    def script():
        net, optimizer = parts()
        for _ in range(6):
            cached_backward(net, torch.randn(8, 6), torch.arange(8) % 3)
            optimizer.step()
            optimizer.zero_grad()
        save(net)

    assert errors(lab.record(script, {"grad_accum": 1})) == []


def test_a_cached_loss_under_trainer(bench):
    class Caches(lab.transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            ids, labels = inputs["input_ids"], inputs["labels"]
            with torch.no_grad():
                logits = model(ids).logits.requires_grad_()
            total = 0
            for row in range(len(ids)):
                loss = cross_entropy(logits[row, :-1], labels[row, 1:]) / len(ids)
                loss.backward()
                total += loss.detach()

            def send(weight):
                with torch.enable_grad():
                    for row in range(len(ids)):
                        ((model(ids[row : row + 1]).logits * logits.grad[row]).sum() * weight).backward()

            total.requires_grad_().register_hook(send)
            return total / 2

    report = lab.record(lambda: lab.finish(lab.trainer(kind=Caches, gradient_accumulation_steps=2)))
    assert errors(report) == []
    assert pairs(report, "gradient_accumulation_steps")["accumulation"] == "confirmed"


def test_a_loop_that_sums_its_losses_before_one_backward_pass(here):
    def script():
        net, optimizer = parts()
        loader = iter(batches(96))
        for _ in range(6):
            sum(cross_entropy(net(x), y) / 2 for x, y in (next(loader), next(loader))).backward()
            optimizer.step()
            optimizer.zero_grad()
        save(net)

    assert errors(lab.record(script, {"grad_accum": 2})) == []


@twin({"gradient_accumulation_steps": "accumulation"})
def test_an_epoch_that_is_shorter_than_a_step(broken):
    lab.finish(lab.trainer(data=lab.rows(12 if broken else 16), gradient_accumulation_steps=4, max_steps=4))


@twin({"clip_grad": "clipping"}, {"clip_grad": 0.01})
def test_each_parameter_is_clipped_by_itself(broken):
    net, optimizer = parts()
    train(
        net,
        optimizer,
        before_step=lambda: [clip_grad_norm_(p, 0.01 * (1 + broken)) for p in net.parameters()],
    )


def test_a_limit_for_one_of_two_optimizers(here):
    def script():
        net, _ = parts()
        clipped, free = (torch.optim.SGD(layer.parameters(), 0.01) for layer in net)
        train(
            net,
            clipped,
            before_step=lambda: clip_grad_norm_(net[0].parameters(), 0.01),
            after_step=lambda: (free.step(), free.zero_grad()),
        )

    assert verdicts(lab.record(script, {"clip_grad": 0.01}))["clip_grad"] == "unobserved"


@pytest.mark.parametrize(
    ("kind", "options"),
    [("Adam", {"weight_decay": 0.1}), ("SGD", {"momentum": 0.9, "nesterov": True, "foreach": True})],
)
@pytest.mark.parametrize("clips", [True, False])
def test_an_optimizer_that_adds_to_the_gradients_that_lightning_clipped(here, kind, options, clips):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.optimizer = parts(kind=getattr(torch.optim, kind), **options)

        def training_step(self, batch, _index):
            return cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return self.optimizer

        def configure_gradient_clipping(self, *args, **kwargs):
            if clips:
                super().configure_gradient_clipping(*args, **kwargs)

    def script():
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        run = lightning.Trainer(accelerator="cpu", max_epochs=2, gradient_clip_val=0.01, **quiet)
        run.fit(Module(), batches())
        run.save_checkpoint("out/last.ckpt")

    assert verdicts(lab.record(script))["gradient_clip_val"] == ("confirmed" if clips else "contradicted")


def test_a_limit_on_steps_that_overrides_the_epochs_in_a_plain_loop(here):
    report = lab.record(lambda: train(*parts(), 3), {"num_train_epochs": 1, "max_train_steps": 12})
    assert errors(report) == []
    assert [field.name for field in report.fields if field.never_reached] == ["num_train_epochs"]
