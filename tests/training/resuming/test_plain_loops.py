"""A loop of the script's own is stopped and started again, with no flag that says so."""

import pytest

torch = pytest.importorskip("torch")

import functools
import math
import os

import lab
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from runs import errors, verdicts

CONFIG = {"lr": 0.01, "epochs": 4, "batch_size": 4}
STEPS_AN_EPOCH = 8
OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "adagrad": torch.optim.Adagrad,
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "stateless": torch.optim.SGD,
}
SCHEDULES = {
    "warmup": lambda o: lr_scheduler.LambdaLR(o, lambda step: min((step + 1) / 4, (40 - step) / 36)),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 32),
    "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.95),
    "cycles": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 + math.cos(step % 8 / 8 * math.pi)),
}


def crash():
    raise RuntimeError("pre-empted")


def train(stop=None, loses="", kind="adam", schedule=None, epochs=4, every=4, folder="out", leaves=crash):
    """Train until step `stop`, from the checkpoint if there is one. `loses` names what is not restored."""
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(4 * STEPS_AN_EPOCH, 6))
    if "seed" in loses:
        torch.manual_seed(1)
    net = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 6))
    optimizer = OPTIMIZERS[kind](net.parameters(), lr=0.01)
    scheduler = SCHEDULES[schedule](optimizer) if schedule else None
    parts, step = {"weights": net, "optimizer": optimizer} | ({"schedule": scheduler} if schedule else {}), 0
    if os.path.exists("out/last.pt") and loses != "everything":
        saved = torch.load("out/last.pt")
        if "head" in loses:
            saved["weights"]["2.weight"] = net[2].weight
        if "recent" in loses:
            saved["optimizer"] = torch.load("out/first.pt")["optimizer"]
        for name in (name for name in parts if name not in loses):
            parts[name].load_state_dict(saved[name])
        step = 0 if "count" in loses else saved["step"]
    first, done = divmod(step, STEPS_AN_EPOCH)
    os.makedirs(folder, exist_ok=True)
    for epoch in range(first, epochs):
        seed = epoch - first * ("order" in loses) + 100 * ("shuffle" in loses)
        batches = DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(seed))
        for index, (batch,) in enumerate(batches):
            if epoch == first and index < done and "place" not in loses:
                continue
            (net(batch) - batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if scheduler:
                scheduler.step()
            if (step := step + 1) % every == 0:
                state = {name: part.state_dict() for name, part in parts.items()} | {"step": step}
                for name in ["last", "first"][: 1 + (step == every)]:
                    torch.save(state, f"{folder}/{name}.pt")
            if step == stop:
                leaves()
                return
    torch.save(net.state_dict(), f"{folder}/model.pt")


def launch(config=None, status=None, **options):
    status = int("stop" in options) if status is None else status
    return lab.record(functools.partial(train, **options), CONFIG | (config or {}), status=status)


def blamed(report):
    return {name for _, name in errors(report)}


@pytest.mark.parametrize(
    ("stops", "options"),
    [
        ([16], {"schedule": "warmup"}),
        ([14], {"kind": "stateless", "schedule": "warmup"}),
        ([9, 14], {"kind": "momentum", "schedule": "warmup"}),
        ([13], {"kind": "adagrad", "schedule": "cosine"}),
    ],
    ids=["at an epoch's end", "no state", "three launches", "state from the start"],
)
def test_launches_that_go_on_are_one_training(here, stops, options):
    config = {"max_steps": 32} | (
        {"scheduler": "cosine"} if options["schedule"] == "cosine" else {"warmup_steps": 4}
    )
    for stop in stops:
        launch(config, stop=stop, **options)
    report = launch(config, **options)
    assert (report.status, blamed(report)) == ("pass", set())
    assert [each.first_step for each in report.launches] == [0, *(stop - stop % 4 for stop in stops)]
    resumed = [f"resume.{part}" for part in ("weights", "optimizer", "schedule", "data")]
    wanted = dict.fromkeys([*CONFIG, *config, *resumed], "confirmed")
    assert {name: verdicts(report).get(name) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("stop", "loses", "options", "fields"),
    [
        (16, "optimizer", {"kind": "adagrad"}, "resume.optimizer"),
        (16, "recent", {"kind": "momentum"}, "resume.optimizer"),
        (16, "optimizer count", {}, "resume.optimizer epochs"),
        (16, "schedule", {"schedule": "cosine"}, "resume.schedule"),
        (12, "place shuffle", {}, "resume.data"),
        (16, "weights", {}, "resume.weights"),
        (16, "weights seed", {"kind": "stateless"}, "resume.weights"),
        (16, "head", {"kind": "momentum"}, "resume.weights"),
    ],
)
def test_a_resume_that_loses_something(here, stop, loses, options, fields):
    launch(stop=stop, **options)
    assert blamed(launch(loses=loses, **options)) == set(fields.split())


def test_a_whole_epoch_in_an_earlier_order_is_a_warning(here):
    launch(stop=16)
    report = launch(loses="order")
    assert (report.ok, verdicts(report)["resume.data"]) == (True, "unobserved")
    assert any("had the order of epoch 1" in each.message for each in report.findings)


@pytest.mark.parametrize("schedule", ["exponential", "cycles"])
def test_a_new_scheduler_that_gives_the_same_rates_is_no_fault(here, schedule):
    config = {"lr": 0.02} if schedule == "cycles" else {}
    launch(config, stop=16, schedule=schedule)
    assert launch(config, loses="schedule", schedule=schedule).ok


@pytest.mark.parametrize(("leaves", "status"), [(lambda: None, 0), (lambda: os._exit(9), 9)])
@pytest.mark.parametrize("loses", ["", "optimizer count"])
def test_however_the_first_launch_ends(here, leaves, status, loses):
    launch(stop=16, leaves=leaves, status=status)
    report = launch(loses=loses)
    assert (len(report.launches), report.ok) == (2, not loses)


@pytest.mark.parametrize(
    ("epochs", "options", "launches", "fields"),
    [
        (4, {}, 2, set()),
        (4, {"kind": "stateless"}, 2, set()),
        (2, {"loses": "count"}, 2, set()),
        (4, {"loses": "optimizer"}, 2, {"resume.optimizer"}),
        (2, {"loses": "optimizer count"}, 1, set()),
    ],
    ids=["extended", "with no state", "as long again", "lost state", "second stage"],
)
def test_after_a_finished_run(here, epochs, options, launches, fields):
    launch({"epochs": 2}, epochs=2, kind=options.get("kind", "adam"))
    report = launch({"epochs": epochs}, epochs=epochs, **options)
    assert (len(report.launches), blamed(report)) == (launches, fields)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"epochs": 1}, {"loses": "optimizer count", "epochs": 1}),
        ({"reset_optimizer": True}, {"loses": "optimizer count"}),
        ({}, {"loses": "everything"}),
    ],
    ids=["a fine-tune", "told to start afresh", "from scratch"],
)
def test_not_every_launch_after_a_kill_is_a_resume(here, config, options):
    launch(stop=16)
    report = launch(config, **options)
    assert (len(report.launches), report.ok) == (1, True)


@pytest.mark.parametrize("first", [{"stop": 16}, {"stop": 16, "leaves": lambda: None, "status": 0}])
def test_a_resume_into_another_folder(here, first):
    launch(kind="momentum", **first)
    script = functools.partial(train, kind="momentum", folder="later")
    assert lab.forked(lab.as_a_script, script, {"config": "run.yaml"}) == [0]
    report = lab.asrun.verify("later")
    assert (len(report.launches), blamed(report), verdicts(report)["epochs"]) == (2, set(), "confirmed")


def test_a_resume_of_a_launch_with_no_record_leaves_its_length_open(here):
    assert lab.forked(functools.partial(train, stop=16, kind="momentum")) == [1]
    report = launch(kind="momentum")
    assert (report.ok, verdicts(report)["epochs"]) == (True, "unobserved")


def with_an_average(saves, loads):
    """Stop after step 8 if `loads` is None, and otherwise go on with that part of the checkpoint."""
    torch.manual_seed(0)
    net, inputs = torch.nn.Linear(6, 6), torch.randn(8, 6)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    average = {name: value.clone() for name, value in net.state_dict().items()}
    if loads:
        optimizer.load_state_dict(torch.load("out/last.pt")["optimizer"])
        net.load_state_dict(torch.load("out/last.pt")[loads])
    for _ in range(8):
        (net(inputs) - inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        average = {name: value.lerp(net.state_dict()[name], 0.1) for name, value in average.items()}
    if loads:
        return lab.save(net)
    os.makedirs("out", exist_ok=True)
    parts = {"model": net.state_dict(), "average": average, "optimizer": optimizer.state_dict()}
    torch.save({name: parts[name] for name in [*saves.split(), "optimizer"]}, "out/last.pt")
    return crash()


@pytest.mark.parametrize(
    ("saves", "loads", "verdict"),
    [
        ("model average", "model", "confirmed"),
        ("model average", "average", "contradicted"),
        ("average", "average", "unobserved"),
    ],
)
def test_a_checkpoint_with_averaged_weights(here, saves, loads, verdict):
    lab.record(functools.partial(with_an_average, saves, None), {"lr": 0.01}, status=1)
    report = lab.record(functools.partial(with_an_average, saves, loads), {"lr": 0.01})
    assert verdicts(report)["resume.weights"] == verdict


def test_an_error_is_not_repeated_as_a_warning(here):
    launch(stop=12)
    report = launch(loses="place")
    assert [each.severity for each in report.findings if each.field == "resume.data"] == ["error"]
