"""A plain loop's short steps take a short cut through the hooks. It must change nothing in the record."""

import pytest

torch = pytest.importorskip("torch")

import json
import math
import multiprocessing
import os
import pickle
import shutil
import signal
from pathlib import Path

import lab
import small_loop
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import asrun
from asrun.frameworks.plain import short_steps
from asrun.instrument import training
from asrun.publishing import publish
from asrun.publishing.example_keys import ExampleKey
from asrun.recorder import journal
from runs import errors, verdicts

STEPS, LATE = 260, 230


class Loop:
    """Each subclass departs from it in one way, most of them while the short cut is being taken."""

    def __init__(self):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.1), nn.Linear(8, 3))
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.01)
        self.step = 0

    def loader(self, rows=30_000):
        return DataLoader(TensorDataset(torch.randn(rows, 6), torch.arange(rows) % 3), 256, shuffle=True)

    def batches(self):
        loader = self.loader()
        while True:
            yield from loader

    def loss(self, batch):
        return cross_entropy(self.net(batch[0]), batch[1])

    def backward(self, batches):
        self.loss(next(batches)).backward()

    def update(self):
        self.optimizer.step()

    def between(self):
        pass

    def run(self):
        batches = self.batches()
        while self.step < STEPS:
            self.backward(batches)
            self.update()
            self.net.zero_grad()
            self.step += 1
            self.between()
        small_loop.save(self.net)


class Accumulates(Loop):
    def backward(self, batches):
        for _ in range(2 + self.step // LATE):
            super().backward(batches)


class Schedules(Loop):
    def between(self):
        self.optimizer.param_groups[0]["lr"] *= 0.99


class AddsAGroup(Loop):
    def between(self):
        if self.step == LATE:
            self.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))], "lr": 0.5})


class Evaluates(Loop):
    def between(self):
        if self.step % 23 == 0:
            with torch.no_grad():
                list(map(self.loss, self.loader(600)))


class DrawsFromTwoLoaders(Loop):
    def batches(self):
        first, second = super().batches(), super().batches()
        while True:
            yield (next(second), next(first))[1] if self.step > LATE else next(first)


class ChangesItsLoader(Loop):
    def batches(self):
        first, second = super().batches(), super().batches()
        while True:
            yield next(second if self.step > LATE else first)


class HasNoLoader(Loop):
    def batches(self):
        while True:
            yield torch.randn(4, 6), torch.arange(4) % 3


class HasTokens(Loop):
    def loader(self):
        return DataLoader([{"input_ids": torch.arange(6) + row} for row in range(200)], 4)

    def loss(self, batch):
        return self.net(batch["input_ids"] / 200).square().mean()


class StaysInEvalMode(Loop):
    def between(self):
        self.net.train(self.step < LATE)


class LosesItsLoss(Loop):
    def loss(self, batch):
        return super().loss(batch) + (math.nan if self.step == LATE else 0)


class StepsASecondOptimizer(Loop):
    def __init__(self):
        super().__init__()
        self.second = torch.optim.SGD(self.net[2].parameters(), 0.3)

    def update(self):
        super().update()
        if self.step > LATE:
            self.second.step()


class PassesAClosure(Loop):
    def update(self):
        batch = torch.ones(4, 6), torch.arange(4) % 3
        self.optimizer.step(*[lambda: self.loss(batch).backward()] * (self.step == LATE))


class StepsInsideAStep(Loop):
    def __init__(self):
        super().__init__()
        loop = self

        class Twice(torch.optim.SGD):
            def step(self):
                return super().step() if loop.step >= LATE else None

        self.optimizer = Twice(self.net.parameters(), 0.01)


class FailsInAStep(Loop):
    def update(self):
        group = self.optimizer.param_groups[0]
        group["weight_decay"] = "none" if self.step == LATE else 0
        with pytest.raises(TypeError) if self.step == LATE else torch.no_grad():
            super().update()


class Overflows(Loop):
    def backward(self, batches):
        self.scaler = getattr(self, "scaler", None) or torch.amp.GradScaler("cpu")
        self.scaler.scale(self.loss(next(batches)) * (1e38 if self.step == LATE else 1)).backward()

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()


class Recomputes(Loop):
    def loss(self, batch):
        return cross_entropy(checkpoint(self.net, batch[0].requires_grad_(), use_reentrant=True), batch[1])


class OverwritesItsWeights(Loop):
    def between(self):
        if self.step == LATE:
            small_loop.save(self.net)
            nn.init.ones_(self.net[0].weight)


class MovesItsWeights(Loop):
    def between(self):
        if self.step == LATE:
            self.net[0].weight.data = self.net[0].weight.data * 2


class BeginsTheNextFold(Loop):
    def between(self):
        if self.step == LATE:
            self.net = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3))
            self.optimizer = torch.optim.SGD(self.net.parameters(), 0.02)


def taking(seconds, script):
    """The script, with steps of under so many seconds as the short ones. It leaves the count of those."""

    def run():
        short_steps.SHORT, training._SECONDS_BETWEEN_REPORTS = seconds, 0
        end_step, taken = short_steps.ShortSteps.end_step, []
        short_steps.ShortSteps.end_step = lambda *given: taken.append(end_step(*given)) or taken[-1]
        script()
        Path("taken").write_text(str(sum(taken)))

    return run


def rows_of(paths):
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def rows_without_times():
    """Of each training: its steps, and all that the probes wrote, by name."""
    found = []
    for launch in json.loads(Path("out/provenance/manifest.json").read_text())["launches"]:
        rows = rows_of(Path("out", path) for path in launch["evidence"])
        names = {row[1]: row[2] for row in rows if row[0] == "site"}
        seen = [(names[row[1]], *row[2:]) for row in rows if row[0] == "o"]
        found += [(row[1], *row[4:]) for row in rows if row[0] == "s"]
        found += [row for row in rows if row[0] in ("columns", "trouble")]
        found += [row for row in seen if row[0] not in ("probe.memory", "probe.reads")]
    return found


@pytest.mark.parametrize("loop", [Loop, *Loop.__subclasses__()], ids=lambda loop: loop.__name__)
def test_the_record_is_the_same_by_either_way(bench, loop, monkeypatch):
    monkeypatch.setattr(publish, "ExampleKey", lambda _launch: ExampleKey("the same for both"))
    records, taken = [], []
    for seconds in (0, math.inf):
        lab.record(taking(seconds, lambda: loop().run()))
        records.append(rows_without_times())
        taken.append(int(Path("taken").read_text()))
        shutil.rmtree("out")
    assert taken[0] == 0 and taken[1] > 100
    assert records[0] == records[1]
    assert not [row for row in records[0] if row[0] == "trouble"]


def steps_in_the_spool():
    return [row[1] for row in rows_of(Path(".asrun").rglob("*.jsonl")) if row[0] == "s"]


def ends_late(end):
    class Ends(Loop):
        def between(self):
            if self.step == LATE:
                end(self)

    return lambda: Ends().run()


def killed(_loop=None):
    os.kill(os.getpid(), signal.SIGKILL)


def pickled(loop):
    Path("weights").write_bytes(pickle.dumps(loop.net[0].weight.tolist()))


@pytest.mark.parametrize(
    ("seconds", "end", "status", "kept"),
    [
        pytest.param(math.inf, killed, -9, 201, id="short steps, killed"),
        pytest.param(0, killed, -9, LATE, id="long steps, killed"),
        pytest.param(math.inf, lambda _: os._exit(3), 3, LATE, id="os._exit"),
        pytest.param(math.inf, lambda loop: killed(pickled(loop)), -9, LATE, id="a file of its own"),
        pytest.param(math.inf, lambda _: killed(torch.save({}, "state")), -9, LATE, id="torch.save"),
    ],
)
def test_only_a_kill_loses_rows_and_only_of_short_steps_since_the_last_file(
    bench, seconds, end, status, kept
):
    script = taking(seconds, ends_late(end))
    assert lab.forked(lab.as_a_script, script, {"directory": "out"}) == [status]
    assert steps_in_the_spool() == list(range(1, kept + 1))


def test_a_forked_child_does_not_write_its_parents_steps(bench):
    def fork(_loop):
        if not (child := os.fork()):
            journal.write_held()
            os._exit(0)
        os.waitpid(child, 0)

    report = lab.record(taking(math.inf, ends_late(fork)), {"max_steps": STEPS})
    assert [row[0] for row in rows_without_times() if type(row[0]) is int] == list(range(1, STEPS + 1))
    assert (errors(report), verdicts(report)["max_steps"]) == ([], "confirmed")


def task(_):
    Loop().run()


def test_a_pools_worker_holds_no_rows(bench):
    def script():
        small_loop.save = lambda _: None
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(task, [0])
        Path("steps").write_text(json.dumps(steps_in_the_spool()))

    assert lab.forked(lab.as_a_script, taking(math.inf, script), {"directory": "out"}) == [0]
    assert json.loads(Path("steps").read_text()) == list(range(1, STEPS + 1))


def test_a_step_that_is_timed_by_hand_counts_once(bench):
    def script():
        run, loop = asrun.start("out"), Loop()
        batches = loop.batches()
        for step in range(STEPS):
            with run.step() if step >= LATE else torch.enable_grad():
                loop.backward(batches)
                loop.update()
        Path("steps").write_text(json.dumps(steps_in_the_spool()))

    assert lab.forked(lab.as_a_script, taking(math.inf, script), {"directory": "out"}) == [0]
    assert json.loads(Path("steps").read_text()) == list(range(1, STEPS + 1))
