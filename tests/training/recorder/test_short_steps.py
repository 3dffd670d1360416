"""Every kind of loop has all its steps in the record, although the rows of short steps are held back."""

import pytest

torch = pytest.importorskip("torch")

import json
import math
import multiprocessing
import os
import pickle
import signal
from collections import defaultdict
from pathlib import Path

import lab
import small_loop
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import asrun
from asrun.instrument import training
from asrun.recorder import journal
from asrun_schema.evidence import Step
from runs import errors, verdicts

STEPS, LATE = 260, 230


class Loop:
    """Each subclass departs from it in one way, most of them late, between two sampled steps."""

    numbers = range(1, STEPS + 1)
    passes = (1,) * STEPS
    """The backward passes of each step."""
    rates = (0.01,) * STEPS
    """The learning rate of each of the first steps."""
    fed = 258 * 256 + 2 * 48
    """The examples in all. An epoch has 117 batches of 256, and one of 48."""

    @staticmethod
    def check(seen):
        """Assert what else the probes must have written. `seen` has their values by name."""
        assert seen["loader"][-1]["fed_sizes"] == {"256": 258, "48": 2}
        assert seen["ending"] == [{"stopped_early": True, "epochs": 3}]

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
    passes = (2,) * LATE + (3,) * (STEPS - LATE)
    fed = 546 * 256 + 4 * 48

    @staticmethod
    def check(seen):
        assert seen["loader"][-1]["fed_sizes"] == {"256": 546, "48": 4}

    def backward(self, batches):
        for _ in range(2 + self.step // LATE):
            super().backward(batches)


class Schedules(Loop):
    rates = tuple(0.01 * 0.99**step for step in range(STEPS))

    def between(self):
        self.optimizer.param_groups[0]["lr"] *= 0.99


class AddsAGroup(Loop):
    @staticmethod
    def check(seen):
        assert [group[1:] for group in seen["rates"][-1]["groups"]] == [[0.01, 0.01], [0.5, 0.5]]

    def between(self):
        if self.step == LATE:
            self.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))], "lr": 0.5})


class Evaluates(Loop):
    @staticmethod
    def check(seen):
        assert seen["ending"] == [{"stopped_early": True, "epochs": 3, "evaluated": True}]
        assert seen["in_force.test_batch_size"] == [256]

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
    fed = 259 * 256 + 48

    @staticmethod
    def check(seen):
        assert seen["loader"][-1]["sizes"] == {"256": STEPS - LATE - 1}

    def batches(self):
        first, second = super().batches(), super().batches()
        while True:
            yield next(second if self.step > LATE else first)


class HasNoLoader(Loop):
    fed = 0

    @staticmethod
    def check(seen):
        assert (seen["loader"], seen["ending"]) == ([], [{}])

    def batches(self):
        while True:
            yield torch.randn(4, 6), torch.arange(4) % 3


class HasTokens(Loop):
    fed = 4 * STEPS

    @staticmethod
    def check(seen):
        assert seen["ending"] == [{"stopped_early": True, "epochs": 6}]

    def loader(self):
        return DataLoader([{"input_ids": torch.arange(6) + row} for row in range(200)], 4)

    def loss(self, batch):
        return self.net(batch["input_ids"] / 200).square().mean()


class StaysInEvalMode(Loop):
    @staticmethod
    def check(seen):
        assert sum(each["active"] for each in seen["dropout"]) == LATE

    def between(self):
        self.net.train(self.step < LATE)


class LosesItsLoss(Loop):
    @staticmethod
    def check(seen):
        assert sum(each["not_finite"] for each in seen["losses"]) == 1

    def loss(self, batch):
        return super().loss(batch) + (math.nan if self.step == LATE else 0)


class StepsASecondOptimizer(Loop):
    @staticmethod
    def check(seen):
        assert [group[1:] for group in seen["rates"][-1]["groups"]] == [[0.01, 0.01], [0.3, 0.3]]
        assert seen["ending"][0]["optimizers"] == 2

    def __init__(self):
        super().__init__()
        self.second = torch.optim.SGD(self.net[2].parameters(), 0.3)

    def update(self):
        super().update()
        if self.step > LATE:
            self.second.step()


class PassesAClosure(Loop):
    passes = (1,) * LATE + (2,) + (1,) * (STEPS - LATE - 1)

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
    numbers = range(1, STEPS)
    passes = (1,) * LATE + (2,) + (1,) * (STEPS - LATE - 2)
    rates = (0.01,) * (STEPS - 1)

    def update(self):
        group = self.optimizer.param_groups[0]
        group["weight_decay"] = "none" if self.step == LATE else 0
        with pytest.raises(TypeError) if self.step == LATE else torch.no_grad():
            super().update()


class Overflows(Loop):
    @staticmethod
    def check(seen):
        assert seen["loss_scaler"][-1] == {"skipped": 1}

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
    @staticmethod
    def check(seen):
        assert seen["overwritten"] == [{"step": LATE}]

    def between(self):
        if self.step == LATE:
            small_loop.save(self.net)
            nn.init.ones_(self.net[0].weight)


class MovesItsWeights(Loop):
    def between(self):
        if self.step == LATE:
            self.net[0].weight.data = self.net[0].weight.data * 2


class BeginsTheNextFold(Loop):
    numbers = (*range(1, LATE + 1), *range(1, STEPS - LATE + 1))
    rates = (0.01,) * LATE + (0.02,) * (STEPS - LATE)

    @staticmethod
    def check(seen):
        assert len(seen["ending"]) == 2

    def between(self):
        if self.step == LATE:
            self.net = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3))
            self.optimizer = torch.optim.SGD(self.net.parameters(), 0.02)


def taking(seconds, script):
    """Return the script, with steps of under so many seconds as the short ones."""

    def run():
        training.SHORT_STEP, training._SECONDS_BETWEEN_REPORTS = seconds, 0
        script()

    return run


def rows_of(paths):
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def recorded():
    """Return the step rows of all trainings, and the values that the probes wrote, by name."""
    steps, seen = [], defaultdict(list)
    for launch in json.loads(Path("out/provenance/manifest.json").read_text())["launches"]:
        rows = rows_of(Path("out", path) for path in launch["evidence"])
        assert not [row for row in rows if row[0] == "trouble"]
        steps += [Step(*row[1:]) for row in rows if row[0] == "s"]
        names = {row[1]: row[2].removeprefix("probe.") for row in rows if row[0] == "site"}
        for row in (row for row in rows if row[0] == "o"):
            seen[names[row[1]]].append(row[2])
    return steps, seen


@pytest.mark.parametrize("loop", [Loop, *Loop.__subclasses__()], ids=lambda loop: loop.__name__)
def test_the_record_has_every_step_pass_and_example(bench, loop):
    lab.record(taking(math.inf, lambda: loop().run()))
    steps, seen = recorded()

    assert [step.number for step in steps] == list(loop.numbers)
    assert tuple(step.figures[0] for step in steps) == loop.passes
    assert [step.figures[1] for step in steps] == pytest.approx(loop.rates)
    assert sum(step.tokens or 0 for step in steps) == 6 * loop.fed
    assert sum(each["count"] for each in seen["losses"]) == sum(loop.passes)
    last, saved = seen["weight_trail"][-1], torch.load("out/model.pt")
    assert last["step"] == loop.numbers[-1]
    assert last["values"]["0.weight"][0] == pytest.approx(saved["0.weight"][0, 0].item())
    loop.check(seen)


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


def test_a_loop_with_two_optimizers_holds_its_rows_too(bench):
    class Ends(StepsASecondOptimizer):
        def between(self):
            if self.step == STEPS:
                killed()

    assert lab.forked(lab.as_a_script, taking(math.inf, lambda: Ends().run()), {"directory": "out"}) == [-9]
    # The second optimizer's first update is reported at once, and that writes the rows before it.
    assert steps_in_the_spool() == list(range(1, LATE + 3))


def test_a_forked_child_does_not_write_its_parents_steps(bench):
    def fork(_loop):
        if not (child := os.fork()):
            journal.write_held()
            os._exit(0)
        os.waitpid(child, 0)

    report = lab.record(taking(math.inf, ends_late(fork)), {"max_steps": STEPS})
    assert [step.number for step in recorded()[0]] == list(range(1, STEPS + 1))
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
