"""Iterators that outlast an epoch, examples that are mostly zeros, and seeds that a framework replaces."""

import pytest

pytest.importorskip("torch")

import itertools

import lab
import torch
import transformers
from torch.utils.data import DataLoader, RandomSampler, TensorDataset
from twins import twin

from asrun.instrument.batches import Batch, EvaluationBatches, SpecialTokens, digests_of
from runs import errors, verdicts, warnings


class Repeated:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return itertools.chain.from_iterable(itertools.repeat(self.sampler))


class KeptOpen(DataLoader):
    """Builds its one iterator itself, and lends it out for an epoch at a time."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        vars(self)["batch_sampler"] = Repeated(self.batch_sampler)
        self.stream = self._get_iterator()

    def __iter__(self):
        return itertools.islice(self.stream, len(self.batch_sampler.sampler))


def examples():
    return TensorDataset(torch.randn(32, 4))


def fit(batches):
    net = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for (inputs,) in batches:
        net(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    lab.save(net)


@twin({"epochs": "epoch_count"}, {"epochs": 3})
def test_one_iterator_serves_every_epoch(broken):
    loader = KeptOpen(examples(), batch_size=8, shuffle=True)
    fit(batch for _ in range(2 if broken else 3) for batch in loader)


class ResetByItself(DataLoader):
    """Keeps its workers without `DataLoader.__iter__`, as torchdata's `StatefulDataLoader` does."""

    def __iter__(self):
        if self._iterator is None:
            self._iterator = self._get_iterator()
        else:
            self._iterator._reset(self)
        return self._iterator


@twin({"epochs": "epoch_count"}, {"epochs": 3})
def test_a_loader_that_resets_its_own_iterator(broken):
    loader = ResetByItself(examples(), batch_size=8, num_workers=1, persistent_workers=True)
    fit(batch for _ in range(2 if broken else 3) for batch in loader)


class RepeatedWithLength(Repeated):
    def __len__(self):
        return len(self.sampler)


@pytest.mark.parametrize("kind", [Repeated, RepeatedWithLength])
def test_epochs_that_only_the_script_counts_are_unobserved(bench, kind):
    def script():
        data = examples()
        fit(itertools.islice(DataLoader(data, batch_size=8, sampler=kind(RandomSampler(data))), 3 * 5))

    report = lab.record(script, {"epochs": 3})
    assert (errors(report), verdicts(report)["epochs"]) == ([], "unobserved")


def digests(*tensors):
    return digests_of([Batch(list(tensors), 1, SpecialTokens())])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("stored", [torch.Tensor.clone, torch.Tensor.to_sparse])
def test_every_element_counts_in_the_digest_of_an_example(dtype, stored):
    rows, labels = torch.eye(1003).to(dtype), torch.zeros(1003)
    found = digests(stored(rows), labels)
    assert len(set(found)) == 1003
    assert digests(stored(rows[500:503]), labels[:3]) == found[500:503]


def test_every_column_counts_in_the_digest_of_an_example():
    assert len(set(digests(*[torch.zeros(9)] * 20, torch.arange(9)))) == 9


def test_every_listed_tensor_counts_in_the_digest_of_an_example():
    assert len(set(digests([*[torch.zeros(9)] * 40, torch.arange(9)], torch.zeros(9)))) == 9


def test_every_part_of_a_batch_is_read():
    others = {f"feature_{index}": torch.zeros(2) for index in range(70)}
    parts = {f"view_{index}_input_ids": torch.full((2, 3), index) for index in range(12)}
    batch = Batch(others | parts, 1, SpecialTokens())
    assert [part.name for part in batch.parts] == [f"view_{index}" for index in range(12)]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_inputs_that_no_digest_covers_are_not_taken_for_their_labels():
    evaluation = EvaluationBatches("eval", SpecialTokens())
    evaluation.add([torch.eye(4).to_sparse_csr(), torch.zeros(4)], [4])
    assert evaluation.shows_only_labels


class Engine:
    def __init__(self, *_):
        torch.manual_seed(0)


class Reseeds(transformers.TrainerCallback):
    def on_init_end(self, *_, **__):
        torch.manual_seed(0)


@pytest.mark.parametrize(
    ("reseeding", "verdict"),
    [("engine", "unobserved"), ("callback", "contradicted"), ("script", "contradicted")],
)
def test_only_the_framework_may_replace_the_seed(bench, reseeding, verdict):
    def script():
        class Handler(transformers.trainer.CallbackHandler):
            def __init__(self, *args):
                super().__init__(*args)
                Engine()

        if reseeding != "callback":  # The Trainer builds this itself, after it has set the seed.
            transformers.trainer.CallbackHandler = Handler
        run = lab.trainer(seed=42, max_steps=2, parts={"callbacks": [Reseeds()] * (reseeding == "callback")})
        if reseeding == "script":
            torch.manual_seed(7)
        lab.finish(run)

    assert verdicts(lab.record(script))["seed"] == verdict


@pytest.mark.parametrize("late", [False, True])
def test_numbers_drawn_before_the_seed_matter_only_for_weights_that_train(bench, late):
    def script():
        early = torch.nn.Linear(4, 2)
        torch.manual_seed(3)
        net = early if late else torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(2):
            net(torch.randn(4)).sum().backward()
            optimizer.step()
        lab.save(net)

    assert [each.field for each in warnings(lab.record(script, {"seed": 3}))].count("seed") == late


TRIALS = {
    "a check of the memory": (1, 0, {}),
    "a check that leaves zeros": (4, 0, {"set_to_none": False}),
    "a whole pass before the training": (4, 0, {}),
    "a whole pass after it": (0, 4, {}),
}


@pytest.mark.parametrize(("epochs", "verdict"), [(3, "confirmed"), (2, "contradicted")])
@pytest.mark.parametrize("trial", TRIALS)
def test_batches_that_reach_no_step_are_no_epoch(here, trial, epochs, verdict):
    before, after, clearing = TRIALS[trial]

    def script():
        net, loader = torch.nn.Linear(4, 2), DataLoader(examples(), batch_size=8, shuffle=True)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for batches, steps in [(before, False), *[(5, True)] * epochs, (after, False)]:
            for (inputs,) in itertools.islice(loader, batches + (batches == 4)) if batches else ():
                net(inputs).square().mean().backward()
                if steps:
                    optimizer.step()
                optimizer.zero_grad(**clearing)
        lab.save(net)

    report = lab.record(script, {"epochs": 3})

    assert verdicts(report)["epochs"] == verdict
    assert errors(report) == [("epoch_count", "epochs")] * (verdict == "contradicted")


LOOKS = {
    "one batch": lambda loader: next(iter(loader)),
    "two batches in turn": lambda loader: (next(iter(loader)), next(iter(loader))),
    "all batches": list,
}


@pytest.mark.parametrize(("epochs", "verdict"), [(3, "confirmed"), (4, "contradicted")])
@pytest.mark.parametrize("when", ["before the backward pass", "after the step"])
@pytest.mark.parametrize("look", LOOKS)
def test_a_look_at_the_loader_in_the_middle_of_an_epoch_is_no_epoch(here, look, when, epochs, verdict):
    def batches(loader):
        for _ in range(epochs):
            for index, batch in enumerate(loader):
                if index in (0, 2) and when == "before the backward pass":
                    LOOKS[look](loader)
                yield batch
                if index in (0, 2) and when == "after the step":
                    LOOKS[look](loader)

    report = lab.record(lambda: fit(batches(DataLoader(examples(), 8, shuffle=True))), {"epochs": 3})

    assert verdicts(report)["epochs"] == verdict
    assert errors(report) == [("epoch_count", "epochs")] * (verdict == "contradicted")


def beside_a_kept_iterator(data):
    loader = DataLoader(data, len(data))
    kept = iter(loader)
    next(kept)
    for _ in range(3):
        yield next(iter(loader))


def in_pairs(data):
    loader = DataLoader(data, 8, shuffle=True)
    return (batch for _ in range(3) for batch, _ in zip(loader, loader, strict=False))


def with_replayed_batches(data):
    loader = DataLoader(data, 8, shuffle=True)
    for batch in (batch for _ in range(3) for batch in loader):
        yield batch
        yield next(iter(loader))


def with_a_replayed_batch_at_each_end(data):
    loader = DataLoader(data, 8, shuffle=True)
    for index, batch in (each for _ in range(3) for each in enumerate(loader, 1)):
        yield batch
        if index == len(loader):
            yield next(iter(loader))


@pytest.mark.parametrize(
    ("batches", "verdict"),
    [
        (beside_a_kept_iterator, "confirmed"),
        (in_pairs, "confirmed"),
        (with_replayed_batches, "unobserved"),
        (with_a_replayed_batch_at_each_end, "unobserved"),
    ],
)
def test_two_iterators_of_one_loader_that_are_open_at_once(here, batches, verdict):
    report = lab.record(lambda: fit(batches(examples())), {"epochs": 3})
    assert (errors(report), verdicts(report)["epochs"]) == ([], verdict)


@twin({"epochs": "epoch_count"}, {"epochs": 3})
def test_an_epoch_whose_gradients_wait_for_a_later_step_counts(broken):
    net, loader = torch.nn.Linear(4, 2), DataLoader(examples(), batch_size=16)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for index, (inputs,) in enumerate((batch for _ in range(4 if broken else 3) for batch in loader), 1):
        net(inputs).square().mean().backward()
        if index % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
    lab.save(net)
