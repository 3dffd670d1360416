import pytest

torch = pytest.importorskip("torch")

import argparse
import dataclasses

import lab
import transformers
from twins import twin

from runs import errors, verdicts


@twin(
    {"learning_rate": "step_rate step_rate_curve", "weight_decay": "step_option", "optim": "step_optimizer"}
)
def test_an_optimizer_that_is_built_by_hand(broken):
    net = lab.model()
    optimizer = (
        torch.optim.SGD(net.parameters(), 0.1)
        if broken
        else torch.optim.AdamW(net.parameters(), 1e-3, weight_decay=0.1)
    )
    lab.finish(
        lab.trainer(net, parts={"optimizers": (optimizer, None)}, weight_decay=0.1, optim="adamw_torch")
    )


@twin({"weight_decay": "step_option"}, {"weight_decay": 0.1})
def test_decay_groups_that_are_swapped(broken):
    net = lab.model().train()
    decayed = [p for p in net.parameters() if (p.ndim > 1) != broken]
    spared = [p for p in net.parameters() if (p.ndim > 1) == broken]
    lab.loop(
        net,
        optimizer=torch.optim.AdamW(
            [{"params": decayed}, {"params": spared, "weight_decay": 0}], weight_decay=0.1
        ),
    )


@twin({"optim_args": "step_arguments"})
def test_optimizer_options_that_are_dropped(broken):
    net = lab.model()
    optimizer = torch.optim.SGD(net.parameters(), 1e-3, momentum=0 if broken else 0.9)
    lab.finish(
        lab.trainer(net, parts={"optimizers": (optimizer, None)}, optim="sgd", optim_args="momentum=0.9")
    )


@twin({"lr_scheduler_type": "step_schedule", "warmup_steps": "step_warmup"})
def test_a_scheduler_on_a_discarded_optimizer(broken):
    net = lab.model()
    first = torch.optim.AdamW(net.parameters(), 1e-3)
    scheduler = transformers.get_cosine_schedule_with_warmup(first, 3, 8)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3) if broken else first
    lab.finish(
        lab.trainer(
            net, parts={"optimizers": (optimizer, scheduler)}, lr_scheduler_type="cosine", warmup_steps=3
        )
    )


@twin({"lr_scheduler_type": "scheduler_stepped"})
def test_a_scheduler_that_is_never_stepped(broken):
    net = lab.model().train()
    optimizer = torch.optim.AdamW(net.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    lab.loop(net, optimizer=optimizer, after_step=None if broken else scheduler.step)


@twin({"grad_clip": "clipping"}, {"grad_clip": 0.05})
def test_clipping_after_the_step(broken):
    net = lab.model().train()
    when = "after_step" if broken else "before_step"
    lab.loop(net, **{when: lambda: torch.nn.utils.clip_grad_norm_(net.parameters(), 0.05)})


@twin(
    {"gradient_clip_algorithm": "clipping_kind"},
    {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    also=["gradient_clip_val"],
)
def test_clipping_by_value(broken):
    net = lab.model().train()
    clip = torch.nn.utils.clip_grad_norm_ if broken else torch.nn.utils.clip_grad_value_
    lab.loop(net, before_step=lambda: clip(net.parameters(), 0.01))


def test_a_limit_that_is_never_reached_is_unobserved(bench):
    assert (
        verdicts(lab.record(lambda: lab.finish(lab.trainer(max_grad_norm=1e6))))["max_grad_norm"]
        == "unobserved"
    )


def accumulate(every=2, divisor=2, clear=True):
    net = lab.model().train()
    optimizer = torch.optim.AdamW(net.parameters())
    for index, batch in enumerate(lab.loader(lab.rows(64)), 1):
        (net(**batch).loss / divisor).backward()
        if index % every == 0:
            optimizer.step()
            if clear:
                optimizer.zero_grad()
    lab.save(net)


@twin(
    {"grad_accum": "accumulation", "global_batch_size": "batch_size"},
    {"grad_accum": 2, "global_batch_size": 8},
)
def test_a_step_after_every_micro_batch(broken):
    accumulate(every=1 if broken else 2)


@twin({"grad_accum": "loss_weight"}, {"grad_accum": 2})
def test_an_accumulated_loss_that_is_not_divided(broken):
    accumulate(divisor=1 if broken else 2)


@twin({"grad_accum": "loss_weight"}, {"grad_accum": 2})
def test_gradients_that_are_never_cleared(broken):
    accumulate(clear=not broken)


@twin({"gradient_accumulation_steps": "loss_weight"})
def test_a_loss_of_ones_own_under_trainers_accumulation(broken):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None, **_):
            return model(**inputs, **{} if broken else {"num_items_in_batch": num_items_in_batch}).loss

    lab.finish(lab.trainer(kind=Own, gradient_accumulation_steps=4))


@twin({"epochs": "epoch_count"}, {"epochs": 3})
def test_a_loop_that_is_one_epoch_short(broken):
    lab.loop(epochs=3 - broken)


@twin({"max_steps": "step_count"}, {"max_steps": 16})
def test_a_loop_that_runs_out_of_data(broken):
    lab.loop(epochs=2 - broken)


@twin({"label_smoothing_factor": "in_force"})
def test_label_smoothing_that_a_loss_of_ones_own_bypasses(broken):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            logits, labels = model(inputs["input_ids"]).logits[:, :-1], inputs["labels"][:, 1:]
            return torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), labels.flatten(), label_smoothing=0 if broken else 0.1
            )

    lab.finish(lab.trainer(kind=Own, label_smoothing_factor=0.1))


@twin({"eval_steps": "cadence"})
def test_an_evaluation_interval_that_is_overridden(broken):
    class Overrides(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            state.eval_steps = 8 if broken else state.eval_steps

    parts = {"eval_dataset": lab.rows(8, seed=1), "callbacks": [Overrides()]}
    lab.finish(lab.trainer(parts=parts, eval_strategy="steps", eval_steps=2))


def test_trainers_other_arguments_are_confirmed(bench):
    options = {
        "adam_beta2": 0.95,
        "adam_epsilon": 1e-6,
        "lr_scheduler_type": "polynomial",
        "lr_scheduler_kwargs": {"power": 2.0},
        "neftune_noise_alpha": 5.0,
        "logging_steps": 3,
        "logging_first_step": True,
        "include_num_input_tokens_seen": "all",
        "eval_strategy": "steps",
        "eval_delay": 3,
        "eval_on_start": True,
        "per_device_eval_batch_size": 3,
        "eval_do_concat_batches": False,
        "include_for_metrics": ["inputs"],
        "full_determinism": True,
        "label_names": ["labels"],
        "do_train": True,
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
    }
    parts = {"compute_metrics": lambda _: {"constant": 1}}
    report = lab.record(
        lambda: lab.finish(lab.trainer(parts=parts | {"eval_dataset": lab.rows(8, seed=1)}, **options))
    )
    assert report.ok
    assert {name: verdicts(report)[name] for name in options} == dict.fromkeys(options, "confirmed")


def captured(report):
    return {field.name: field.asked for field in report.fields if field.origin == "captured"}


@dataclasses.dataclass
class Arguments(transformers.TrainingArguments):
    own_knob: int = 1


def test_only_what_was_typed_is_captured_through_a_parser_a_subclass_and_a_copy(bench):
    def script():
        words = (
            "--output_dir out --max_steps 3 --use_cpu --report_to none --save_strategy no "
            "--own_knob 2 --seed 42"
        )
        (args,) = transformers.HfArgumentParser(Arguments).parse_args_into_dataclasses(words.split())
        args = dataclasses.replace(args, learning_rate=3e-4)
        args.weight_decay = 0.2
        tok = lab.tokenizer()
        lab.finish(
            transformers.Trainer(lab.model(), args, transformers.DataCollatorForSeq2Seq(tok), lab.rows())
        )

    report = lab.record(script)
    typed = {"output_dir", "max_steps", "use_cpu", "report_to", "save_strategy", "own_knob", "seed"}
    assert captured(report).keys() == typed | {"learning_rate", "weight_decay"}
    (gathered,) = (finding for finding in report.findings if finding.code == "unpaired")
    assert '"own_knob" = ' in gathered.next_step


def test_the_command_line_outranks_the_config_and_an_ambiguous_key_is_not_guessed(bench):
    def script():
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float)
        parser.add_argument("--unused", default=3)
        net = lab.model().train()
        lab.loop(net, optimizer=torch.optim.AdamW(net.parameters(), parser.parse_args(["--lr=0.002"]).lr))

    report = lab.record(script, {"learning_rate": 0.5, "critic": {"weight_decay": 0.3}})
    assert report.ok
    assert {name: verdicts(report)[name] for name in captured(report)} == {
        "lr": "confirmed",
        "learning_rate": "waived",
        "critic.weight_decay": "unpaired",
    }


def test_a_key_that_never_reached_the_trainer(bench):
    report = lab.record(lambda: lab.finish(lab.trainer()), {"training": {"eval_use_gather_object": True}})
    assert errors(report) == [("resolved_value", "training.eval_use_gather_object")]


def test_two_networks_whose_optimizers_take_turns(bench):
    def script():
        maker, critic = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
        optimizers = [torch.optim.Adam(net.parameters(), 1e-2) for net in (critic, maker)]
        for _ in range(6):
            for optimizer, sign in zip(optimizers, (1, -1), strict=True):
                optimizer.zero_grad()
                (sign * critic(maker(torch.randn(4, 2))).mean()).backward()
                optimizer.step()
        lab.save(maker, critic)

    report = lab.record(script, {"lr": 1e-2, "steps": 6})
    assert report.ok
    assert (verdicts(report)["lr"], verdicts(report)["steps"]) == ("confirmed", "confirmed")


@twin({"warmup_steps": "warmup_ends"}, {"warmup_steps": 4})
def test_a_warmup_that_is_stepped_once_an_epoch(broken):
    net = lab.model().train()
    optimizer = torch.optim.AdamW(net.parameters())
    scheduler = transformers.get_constant_schedule_with_warmup(optimizer, 4)
    for _ in range(3):
        lab.loop(
            net, optimizer=optimizer, epochs=1, after_step=None if broken else scheduler.step, save=False
        )
        scheduler.step()
    lab.save(net)


@twin({"grad_accum": "loss_weight"}, {"grad_accum": 2})
def test_gradients_that_are_cleared_before_every_micro_batch(broken):
    net = lab.model().train()
    optimizer = torch.optim.AdamW(net.parameters())
    for index, batch in enumerate(lab.loader()):
        if broken or index % 2 == 0:
            optimizer.zero_grad()
        (net(**batch).loss / 2).backward()
        if index % 2:
            optimizer.step()
    lab.save(net)


@twin({"head_lr": "step_rate"}, {"lr": 1e-4, "head_lr": "5e-3"})
def test_a_warmup_that_writes_one_rate_into_every_group(broken):
    net = lab.model().train()
    head, *rest = reversed(list(net.parameters()))
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": [head], "lr": 5e-3}], 1e-4)

    def warm():
        for group in optimizer.param_groups if broken else ():
            group["lr"] = 1e-4

    lab.loop(net, optimizer=optimizer, before_step=warm)


@twin({"min_lr": "rate_floor"}, {"min_lr": 1e-4})
def test_a_least_rate_that_the_scheduler_never_got(broken):
    net = lab.model().train()
    optimizer = torch.optim.AdamW(net.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16, 0 if broken else 1e-4)
    lab.loop(net, optimizer=optimizer, after_step=scheduler.step)


@twin({"dampening": "step_option"}, {"dampening": 0.5})
def test_a_key_that_is_an_option_of_the_optimizer(broken):
    net = lab.model().train()
    lab.loop(net, optimizer=torch.optim.SGD(net.parameters(), 0.1, 0.9, dampening=0 if broken else 0.5))


@twin({"warmup_steps": "warmup_ends", "lr_scheduler_type": "rate_lasts"}, {"warmup_steps": 6})
def test_a_schedule_that_is_stepped_twice_a_step(broken):
    net = lab.model().train()
    optimizer = torch.optim.AdamW(net.parameters())
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 6, 16)
    lab.loop(net, optimizer=optimizer, after_step=lambda: [scheduler.step() for _ in range(1 + broken)])
