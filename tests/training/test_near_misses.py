"""Runs at the edge of a check: the healthy one is unobserved or passes, and its faulty neighbour fails."""

import pytest

torch = pytest.importorskip("torch")

import lab

from runs import errors, pairs, verdicts


def blamed(report):
    return {name for _, name in errors(report)}


@pytest.mark.parametrize(("epochs", "verdict"), [(1, "unobserved"), (3, "contradicted")])
def test_a_flat_rate_under_a_schedule_that_moves_once_an_epoch(bench, epochs, verdict):
    def script():
        net = lab.model().train()
        optimizer = torch.optim.AdamW(net.parameters())
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
        lab.loop(net, optimizer=optimizer, epochs=epochs)
        scheduler.step()

    report = lab.record(script, {"scheduler": "cosine"})
    assert pairs(report, "scheduler")["step_schedule"] == verdict
    assert report.ok == (epochs == 1)


def test_a_flat_rate_in_one_pass_with_no_scheduler_at_all(bench):
    assert blamed(lab.record(lambda: lab.loop(epochs=1), {"scheduler": "cosine"})) == {"scheduler"}


def test_a_scheduler_that_is_forgotten_in_a_run_of_one_pass(bench):
    def script():
        net = lab.model().train()
        optimizer = torch.optim.AdamW(net.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        lab.loop(net, optimizer=optimizer, epochs=1)
        assert scheduler.last_epoch == 0

    assert errors(lab.record(script)) == [("scheduler_stepped", "lr_scheduler_type")]


@pytest.mark.parametrize(("networks", "verdict"), [(1, "contradicted"), (2, "unobserved")])
def test_more_passes_than_were_asked_may_be_another_optimizers_phase(bench, networks, verdict):
    def script():
        net, batches = lab.model().train(), lab.loader(shuffle=True)
        optimizers = [torch.optim.AdamW(net.parameters()) for _ in range(networks)]
        for optimizer in optimizers:
            lab.loop(net, batches, optimizer, epochs=4 // networks)

    assert verdicts(lab.record(script, {"epochs": 2}))["epochs"] == verdict


@pytest.mark.parametrize(("rows", "verdict"), [(32, "contradicted"), (4, "unobserved")])
def test_a_batch_that_is_small_because_the_data_is(bench, rows, verdict):
    report = lab.record(lambda: lab.loop(batches=lab.loader(lab.rows(rows))), {"batch_size": 8})
    assert verdicts(report)["batch_size"] == verdict


@pytest.mark.parametrize(("rows", "verdict"), [(30, "contradicted"), (32, "unobserved"), (3, "unobserved")])
def test_only_data_that_leaves_a_short_batch_shows_whether_it_is_dropped(bench, rows, verdict):
    report = lab.record(lambda: lab.loop(batches=lab.loader(lab.rows(rows))), {"drop_last": True})
    assert verdicts(report)["drop_last"] == verdict


@pytest.mark.parametrize(("built_on", "verdict"), [(1e-3, "unobserved"), (1e-4, "contradicted")])
def test_a_run_that_ends_inside_its_warmup(bench, built_on, verdict):
    def script():
        net = lab.model().train()
        optimizer = torch.optim.AdamW(net.parameters(), built_on)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 100)
        lab.loop(net, optimizer=optimizer, after_step=scheduler.step)

    assert verdicts(lab.record(script, {"lr": 1e-3}))["lr"] == verdict


def test_a_choice_that_is_left_to_the_framework_is_not_held_against_it(bench):
    options = {"use_cpu": False, "dataloader_pin_memory": False}
    report = lab.record(lambda: lab.finish(lab.trainer(**options)))
    assert report.ok
    assert verdicts(report)["use_cpu"] == ("confirmed" if torch.cuda.is_available() else "unobserved")


@pytest.mark.parametrize(("top", "wrong"), [(1e-3, set()), (8e-4, {"learning_rate"})])
def test_layer_wise_decay_whose_first_group_is_the_one_that_is_logged(bench, top, wrong):
    def script():
        net = lab.model()
        groups = [{"params": [p], "lr": top * 0.9**i} for i, p in enumerate(reversed(list(net.parameters())))]
        optimizers = torch.optim.AdamW(groups[::-1]), None
        run = lab.trainer(net, parts={"optimizers": optimizers}, logging_steps=1)
        lab.finish(run)
        run.save_state()

    assert blamed(lab.record(script)) == wrong


def test_a_floor_that_the_run_ends_far_above(bench):
    assert verdicts(lab.record(lab.loop, {"min_lr": 1e-5}))["min_lr"] == "unobserved"


def test_joined_rows_whose_edges_are_marked_by_their_lengths(bench):
    def script():
        options = {"return_position_ids": False, "return_flash_attn_kwargs": True}
        lab.finish(
            lab.trainer(parts={"data_collator": lab.transformers.DataCollatorWithFlattening(**options)})
        )

    assert lab.record(script, {"padding_free": True}).ok


@pytest.mark.parametrize(("side", "verdict"), [("left", "confirmed"), ("right", "unobserved")])
def test_a_padding_side_that_may_be_meant_for_generation(bench, side, verdict):
    def script():
        lab.finish(lab.trainer(tok=lab.tokenizer(padding_side=side)))

    assert verdicts(lab.record(script, {"padding_side": "left"}))["padding_side"] == verdict


def test_layers_that_are_frozen_from_the_other_end(bench):
    def script():
        net = lab.model()
        net.model.layers[-1:].requires_grad_(False)
        lab.finish(lab.trainer(net))

    assert verdicts(lab.record(script, {"freeze_layers": 1}))["freeze_layers"] == "unobserved"


@pytest.mark.parametrize(("rate", "verdict"), [(1e-3, "confirmed"), (0.064, "unobserved")])
def test_a_base_rate_that_is_scaled_by_the_batch_size(bench, rate, verdict):
    assert verdicts(lab.record(lab.loop, {"base_lr": rate}))["base_lr"] == verdict


@pytest.mark.parametrize(("moving", "wrong"), [(3, set()), (2, {"lr_scheduler_type"})])
def test_a_schedule_by_epochs_whose_last_epoch_is_at_0(bench, moving, wrong):
    def script():
        net, batches = lab.model().train(), lab.loader(shuffle=True)
        optimizer = torch.optim.AdamW(net.parameters())
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, moving)
        for _ in range(4):
            lab.loop(net, batches, optimizer, epochs=1, save=False)
            scheduler.step()
        lab.save(net)

    assert blamed(lab.record(script)) == wrong


@pytest.mark.parametrize("asked", [2, 3, 5])
def test_a_warmup_in_micro_batches_or_a_little_long(bench, asked):
    def script():
        net = lab.model().train()
        optimizer = torch.optim.AdamW(net.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(step / 3, 3 / (step + 1e-9))
        )
        for index, batch in enumerate(lab.loader(lab.rows(64))):
            (net(**batch).loss / 2).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()

    report = lab.record(script, {"warmup_steps": asked})
    assert pairs(report, "warmup_steps")["warmup_ends"] == "confirmed"


@pytest.mark.parametrize(("done", "verdict"), [(1, "confirmed"), (2, "contradicted")])
def test_trainers_epochs_are_counted_by_the_probes(bench, done, verdict):
    def script():
        run = lab.trainer(max_steps=-1, num_train_epochs=1)
        vars(run.args)["num_train_epochs"] = done
        lab.finish(run)

    assert pairs(lab.record(script), "num_train_epochs")["epoch_count"] == verdict


def test_a_callback_that_stops_trainer_leaves_its_length_unobserved(bench):
    class Stops(lab.transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 5

    report = lab.record(lambda: lab.finish(lab.trainer(parts={"callbacks": [Stops()]})))
    assert (report.ok, verdicts(report)["max_steps"]) == (True, "unobserved")


def test_switches_that_are_set_to_off_are_confirmed(bench):
    options = {"bf16": False, "gradient_checkpointing": False, "torch_compile": False}
    found = verdicts(lab.record(lambda: lab.finish(lab.trainer(**options))))
    assert {name: found[name] for name in options} == dict.fromkeys(options, "confirmed")


def test_checkpointing_that_was_set_to_off_and_ran(bench):
    def script():
        net = lab.model().train()
        net.gradient_checkpointing_enable()
        lab.loop(net)

    assert blamed(lab.record(script, {"gradient_checkpointing": False})) == {"gradient_checkpointing"}


def test_a_dropout_of_0_that_may_be_another_one_than_the_models(bench):
    report = lab.record(lambda: lab.loop(lab.model(attention_dropout=0.1).train()), {"head_dropout": 0.0})
    assert (report.ok, verdicts(report)["head_dropout"]) == (True, "unobserved")
