"""Loops with no optimizer or no DataLoader, and batches in several parts."""

import pytest

torch = pytest.importorskip("torch")

import copy
from pathlib import Path

import lab
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from twins import twin

import asrun
from runs import errors, pairs, verdicts

RATE = 0.1


def classifier(*between):
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), *between, nn.Linear(32, 4))


def points(count=96):
    torch.manual_seed(0)
    return TensorDataset(torch.randn(count, 16), torch.randint(4, (count,)))


def save(net, path="out/model.pt"):
    Path(path).parent.mkdir(exist_ok=True)
    torch.save(net.state_dict(), path)


def judged(script, config=None):
    lab.record(script, config)
    report = asrun.verify("out", all=True)
    assert not errors(report)
    return verdicts(report)


def by_hand(update, net=None, clip=None, path="out/model.pt", reduction="mean"):
    batches = DataLoader(points(), batch_size=16, shuffle=True)
    net = net or classifier()
    for x, y in batches:
        net.zero_grad()
        cross_entropy(net(x), y, reduction=reduction).backward()
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        with torch.no_grad():
            update(list(net.parameters()))
    save(net, path)
    return net


def through_data(parameters, rate=RATE):
    for p in parameters:
        p.data.add_(p.grad, alpha=-rate)


def with_decay_and_cleared(parameters, rate=RATE):
    for p in parameters:
        p.sub_(rate * (p.grad + 0.01 * p))
        p.grad.zero_()


def all_at_once(parameters, rate=RATE):
    torch._foreach_add_(parameters, [p.grad for p in parameters], alpha=-rate)


@twin({"lr": "applied_rate"}, {"lr": RATE, "max_steps": 6, "max_grad_norm": 0.05})
def test_a_rate_that_a_clipped_update_by_hand_ignores(broken):
    by_hand(lambda parameters: through_data(parameters, 0.01 if broken else RATE), clip=0.05)


@twin({"max_grad_norm": "clipping"}, {"lr": RATE, "max_grad_norm": 0.05})
def test_an_update_by_hand_that_is_not_clipped(broken):
    by_hand(all_at_once, clip=None if broken else 0.05)


@twin({"weights": "saved_is_live"})
def test_a_model_from_before_the_updates_by_hand_is_saved(broken):
    net = classifier()
    untrained = copy.deepcopy(net)
    by_hand(with_decay_and_cleared, net)
    save(untrained if broken else net)


def with_momentum(share):
    speeds = {}

    def update(parameters):
        for p in parameters:
            speeds[p] = 0.9 * speeds.get(p, 0) + share * p.grad
            p.sub_(RATE * speeds[p])

    return update


def clipped_inside(parameters):
    through_data(parameters, RATE * 0.01 / float(sum(p.grad.square().sum() for p in parameters)) ** 0.5)


def scaled_in_place(parameters):
    for p in parameters:
        p.add_(p.grad.mul_(-RATE))


@pytest.mark.parametrize(
    ("update", "verdict"),
    [
        (with_decay_and_cleared, "confirmed"),
        (scaled_in_place, "confirmed"),
        (with_momentum(1), "confirmed"),
        (with_momentum(0.1), "unobserved"),
        (clipped_inside, "unobserved"),
        (lambda parameters: through_data(parameters, RATE / 16), "unobserved"),
    ],
    ids=["decay", "in place", "momentum", "averaged momentum", "hidden clipping", "divided by the batch"],
)
def test_a_healthy_update_by_hand_is_never_contradicted(bench, update, verdict):
    found = judged(lambda: by_hand(update), {"lr": RATE, "max_steps": 6, "epochs": 1, "batch_size": 16})
    assert found["lr"] == verdict
    assert {found[name] for name in ("weights", "max_steps", "epochs", "batch_size")} == {"confirmed"}


def test_each_fold_that_is_updated_by_hand_is_a_training(bench):
    def script():
        for fold in range(2):
            by_hand(through_data, path=f"out/fold{fold}.pt")

    found = judged(script, {"lr": RATE, "max_steps": 6, "epochs": 1})
    assert {found[name] for name in ("lr", "weights", "max_steps", "epochs")} == {"confirmed"}


@pytest.mark.parametrize(("rate", "verdict"), [(RATE, "confirmed"), (5 * RATE, "contradicted")])
def test_each_fold_whose_backward_passes_run_inside_the_step_is_a_training(bench, capfd, rate, verdict):
    def fold(rate, path):
        net, (x, y) = classifier(), points(16).tensors
        optimizer = torch.optim.LBFGS(net.parameters(), rate, max_iter=2)

        def closure():
            optimizer.zero_grad()
            (loss := cross_entropy(net(x), y)).backward()
            return loss

        for _ in range(6):
            optimizer.step(closure)
        save(net, path)

    def script():
        fold(RATE, "out/first.pt")
        fold(rate, "out/second.pt")

    report = lab.record(script, {"lr": RATE, "max_steps": 6})
    found = verdicts(report)
    assert (found["lr"], found["max_steps"], found["weights"]) == (verdict, "confirmed", "confirmed")
    assert {field for _, field in errors(report)} <= {"lr"}
    assert "(recorded, 2 launches)" in capfd.readouterr().err


def attack(net):
    """Gradients reach the model, and it is reloaded and pruned between them, but it is not trained."""
    x, y = points(16).tensors
    noise = nn.Parameter(torch.zeros_like(x))
    for turn in range(5):
        cross_entropy(net(x + noise), y).backward()
        noise.data += 0.01 * noise.grad.sign()
        if turn == 1:
            net.load_state_dict(classifier().state_dict())
        if turn == 3:
            net[0].weight.data[:, ::2] = 0


def test_backward_passes_that_train_nothing_are_no_training(bench):
    def script():
        from asrun.instrument.session import SESSION

        attack(net := classifier())
        save(net)
        assert SESSION.latest is None

    assert lab.forked(lab.as_a_script, script, {"directory": "out"}) == [0]


def test_an_attack_before_the_optimizer_is_built_is_no_part_of_the_first_step(bench):
    def script():
        attack(net := classifier())
        net.zero_grad()
        optimizer = torch.optim.SGD(net.parameters(), RATE)
        by_hand(lambda _: optimizer.step(), net)

    found = judged(script, {"lr": RATE, "max_steps": 6})
    assert {found[name] for name in ("lr", "weights", "max_steps")} == {"confirmed"}


class Recurrent(nn.Module):
    """Takes time first."""

    def __init__(self, kind):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(20, 8), kind(8, 8), nn.Linear(8, 20)

    def forward(self, ids):
        return self.head(self.cell(self.embed(ids))[0])


def on_slices(net, shape, loss=None):
    optimizer = torch.optim.AdamW(net.parameters())
    for _ in range(5):
        ids = torch.randint(20, shape)
        (loss(ids) if loss else cross_entropy(net(ids).flatten(0, 1), ids.flatten())).backward()
        optimizer.step()
        optimizer.zero_grad()
    save(net)


@twin({"batch_size": "model_batch", "block_size": "model_length"}, {"batch_size": 4, "block_size": 12})
def test_batches_that_are_cut_by_hand(broken):
    net = lab.model().train()
    on_slices(net, (8, 24) if broken else (4, 12), lambda ids: net(ids, labels=ids).loss)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_time_axis_is_not_taken_for_the_batch(bench, kind):
    report = lab.record(lambda: on_slices(Recurrent(kind), (6, 4)), {"batch_size": 6, "bptt": 6})
    assert (verdicts(report)["batch_size"], verdicts(report)["bptt"]) == ("contradicted", "confirmed")


@pytest.mark.parametrize(
    ("key", "size", "verdict"), [("batch_size", 32, "unobserved"), ("minibatch_size", 8, "confirmed")]
)
def test_a_rollout_that_is_cut_into_minibatches(bench, key, size, verdict):
    def script():
        net = classifier()
        on_slices(net, (8, 16), lambda seen: net(seen.float()).log_softmax(1)[:, 0].exp().mean())

    assert judged(script, {key: size})[key] == verdict


def on_pairs(names, length):
    def collate(rows):
        ids = torch.randint(3, 20, (len(names), len(rows), length))
        mask = torch.arange(length) < torch.arange(length, length - len(rows), -1)[:, None]
        batch = {name.format("attention_mask"): mask for name in names}
        return batch | {name.format("input_ids"): part for name, part in zip(names, ids, strict=True)}

    net = Recurrent(nn.GRU)
    optimizer = torch.optim.AdamW(net.parameters())
    for batch in DataLoader(range(16), batch_size=4, collate_fn=collate):
        first, second = (net(batch[name.format("input_ids")]).mean() for name in names)
        (first - second).sigmoid().backward()
        optimizer.step()
        optimizer.zero_grad()
    save(net)


@twin({"max_length": "length_limit"}, {"max_length": 10})
def test_a_limit_on_batches_whose_keys_have_a_prefix(broken):
    on_pairs(["chosen_{}", "rejected_{}"], 14 if broken else 10)


@pytest.mark.parametrize(
    ("names", "length", "verdict"),
    [(["{}_j", "{}_k"], 10, "confirmed"), (["prompt_{}", "chosen_{}"], 14, "unobserved")],
)
def test_other_batches_in_parts(bench, names, length, verdict):
    assert judged(lambda: on_pairs(names, length), {"max_length": 10})["max_length"] == verdict


@pytest.mark.parametrize("key", ["save", "checkpoint"])
@pytest.mark.parametrize("written", [True, False])
def test_an_output_that_was_only_read_is_not_confirmed(bench, key, written):
    def script():
        by_hand(through_data, path="out/best.pt" if written else "out/model.pt")
        torch.load("out/best.pt")

    Path("out").mkdir()
    torch.save({}, "out/best.pt")
    assert judged(script, {key: "out/best.pt"})[key] == ("confirmed" if written else "unobserved")


@pytest.mark.parametrize(("read", "verdict"), [("images", "confirmed"), ("others", "unobserved")])
def test_data_is_confirmed_by_reading_it_and_not_by_its_order(bench, read, verdict):
    def script():
        Path(read, "0.txt").read_text()
        lab.loop()

    for folder in map(Path, ("images", "others")):
        folder.mkdir()
        (folder / "0.txt").touch()
    found = judged(script, {"data_dir": "images", "train_data": "images/0.txt"})
    assert (found["data_dir"], found["train_data"]) == (verdict, verdict)


@pytest.mark.parametrize(("used", "verdict"), [("named", "confirmed"), ("others", "unobserved")])
def test_a_folder_is_confirmed_by_a_file_that_is_read_or_written_in_it(bench, used, verdict):
    def script():
        Path(used, "clips/a/0.txt").read_text()
        Path(used, "samples").mkdir()
        Path(used, "samples/0.png").write_bytes(b"")
        Path(used, "models").mkdir()
        torch.save({}, f"{used}/models/0.pt")
        lab.loop()

    for folder in ("named/clips/a", "others/clips/a"):
        Path(folder).mkdir(parents=True)
        Path(folder, "0.txt").touch()
    config = {"wav_dir": "named/clips", "sample_dir": "named/samples", "model_save_dir": "named/models"}
    found = judged(script, config)
    assert [found[key] for key in config] == [verdict] * 3


@pytest.mark.parametrize(("read", "verdict"), [("train.h5", "confirmed"), ("other.h5", "unobserved")])
def test_a_file_that_h5py_opens(bench, read, verdict):
    h5py = pytest.importorskip("h5py")

    def script():
        h5py.File(read).close()
        lab.loop()

    for name in ("train.h5", "other.h5"):
        h5py.File(name, "w").close()
    assert judged(script, {"train_file": "train.h5"})["train_file"] == verdict


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.rand(16), y


def on_points(net, batches, epochs=1, before_epoch=None, dtype=None):
    optimizer = torch.optim.SGD(net.parameters(), RATE)
    for epoch in range(epochs):
        if before_epoch:
            before_epoch(epoch)
        for x, y in batches:
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = cross_entropy(net(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    save(net)


@twin({"train_data": "reshuffled"})
def test_augmentation_does_not_hide_a_missing_set_epoch(broken):
    data = Augmented(*points().tensors)
    sampler = torch.utils.data.DistributedSampler(data, 1, 0)
    on_points(classifier(), DataLoader(data, 16, sampler=sampler), 2, None if broken else sampler.set_epoch)


@pytest.mark.parametrize("shuffle", [True, False])
def test_augmentation_is_not_taken_for_shuffling(bench, shuffle):
    def script():
        on_points(classifier(), DataLoader(Augmented(*points().tensors), 16), 2)

    assert judged(script, {"shuffle": shuffle})["shuffle"] == "unobserved"


class DropPath(nn.Module):
    def __init__(self, drop_prob):
        super().__init__()
        self.drop_prob = drop_prob

    def forward(self, rows):
        kept = 1 - self.drop_prob
        return rows * rows.new_empty(len(rows), 1).bernoulli_(kept).div_(kept)


SPELLINGS = {"amp": True, "amp_dtype": "bfloat16", "mixed_precision": True, "drop": 0.2, "drop_path": 0.1}


@twin(
    dict.fromkeys(["amp", "amp_dtype", "mixed_precision"], "autocast")
    | dict.fromkeys(["drop", "drop_path"], "dropout_active"),
    SPELLINGS | {"device": "cpu", "workers": 0},
)
def test_the_spellings_of_vision_scripts(broken):
    net = classifier(nn.Dropout(0.0 if broken else 0.2), DropPath(0.0 if broken else 0.1))
    on_points(net, DataLoader(points(), 16), dtype=None if broken else torch.bfloat16)


@pytest.mark.parametrize(
    ("key", "value", "verdict"),
    [
        ("mixed_precision", "fp8", "unobserved"),
        ("mixed_precision", "no", "confirmed"),
        ("amp_dtype", "float16", "unobserved"),
    ],
)
def test_precisions_beside_float32(bench, key, value, verdict):
    lab.record(lambda: on_points(classifier(), DataLoader(points(), 16)), {key: value})
    assert pairs(asrun.verify("out", all=True), key)["autocast"] == verdict


@pytest.mark.parametrize(("size", "verdict"), [(24, "confirmed"), (16, "unobserved")])
def test_the_batch_size_of_a_loader_that_is_not_trained_on(bench, size, verdict):
    def script():
        on_points(classifier(), DataLoader(points(), 16))
        list(DataLoader(points(), 24))

    assert judged(script, {"test_batch_size": size})["test_batch_size"] == verdict


def test_bare_tensors_that_are_trained_by_hand(bench):
    def script():
        x, y = points().tensors
        weight, bias = torch.randn(16, 4, requires_grad=True), torch.zeros(4, requires_grad=True)
        for _ in range(6):
            weight.grad = bias.grad = None
            cross_entropy(x @ weight + bias, y).backward()
            through_data([weight, bias])
        torch.save({"weight": weight, "bias": bias}, "out/model.pt")

    Path("out").mkdir()
    found = judged(script, {"lr": RATE, "max_steps": 6})
    assert (found["lr"], found["max_steps"]) == ("confirmed", "confirmed")


def test_two_networks_that_are_updated_by_hand_in_turn(bench):
    def script():
        maker, critic = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 16)), classifier()
        for x, y in DataLoader(points(), 16):
            for net, sign in ((maker, -1), (critic, 1)):
                net.zero_grad()
                (sign * cross_entropy(critic(maker(x) if net is maker else maker(x).detach()), y)).backward()
                through_data(net.parameters())
        save(maker)

    found = judged(script, {"lr": RATE, "max_steps": 6})
    assert {found[name] for name in ("lr", "weights", "max_steps")} == {"confirmed"}


def test_a_warmup_by_hand_whose_first_step_moves_nothing(bench):
    rates = iter([0, 0.05, RATE, RATE, 0.05, 0.01])
    found = judged(
        lambda: by_hand(lambda each: through_data(each, next(rates))), {"lr": RATE, "max_steps": 6}
    )
    assert (found["lr"], found["max_steps"]) == ("confirmed", "unobserved")


def test_recording_changes_no_update_by_hand(bench):
    def train(path):
        by_hand(through_data, classifier_with_dropout(), clip=0.05, path=path)

    def classifier_with_dropout():
        torch.manual_seed(0)
        return classifier(nn.Dropout(0.2))

    assert lab.forked(train, "bare/model.pt") == [0]
    lab.record(lambda: train("out/model.pt"))
    assert Path("bare/model.pt").read_bytes() == Path("out/model.pt").read_bytes()


@twin({"deterministic": "in_force"}, {"deterministic": True})
def test_determinism_that_is_asked_of_cudnn_alone(broken):
    torch.backends.cudnn.deterministic = not broken
    on_points(classifier(), DataLoader(points(), 16))
