"""Healthy runs whose saved model is not simply the last state of one optimizer's parameters."""

import copy
import gc
import pickle
import weakref
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import lab
from torch.nn.utils import parametrizations, prune

from runs import errors, verdicts


def network(width=16, outputs=4):
    layers = torch.nn.Linear(8, width), torch.nn.Tanh(), torch.nn.Linear(width, outputs)
    return torch.nn.Sequential(*layers)


def fit(net, parameters=None, steps=12, teacher=lambda inputs: inputs[:, :4]):
    optimizer = torch.optim.AdamW(parameters or net.parameters(), lr=0.01)
    for _ in range(steps):
        inputs = torch.randn(16, 8)
        (net(inputs) - teacher(inputs).detach()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return net


def save(content, name="model.pt", **options):
    torch.save(content, f"out/{name}", **options)


def gan(keeps_critic):
    generator, critic = network(outputs=8), network(outputs=1)
    for_critic, for_generator = (torch.optim.Adam(net.parameters(), lr=0.01) for net in (critic, generator))
    for _ in range(12):
        fake = generator(torch.randn(16, 8))
        for_critic.zero_grad()
        (critic(fake.detach()) - critic(torch.randn(16, 8) + 1)).mean().backward()
        for_critic.step()
        for_generator.zero_grad()
        (-critic(fake)).mean().backward()
        for_generator.step()
    save(generator.state_dict(), "generator.pt")
    if keeps_critic:
        save(critic.state_dict(), "critic.pt")


def federated():
    shared = network()
    for _ in range(2):
        states = [fit(copy.deepcopy(shared), steps=5).state_dict() for _ in range(3)]
        shared.load_state_dict({name: sum(each[name] for each in states) / 3 for name in states[0]})
    save(shared.state_dict())


def calibrated_afterwards():
    net = fit(network())
    save(net.state_dict())
    temperature = torch.nn.Parameter(torch.ones(1))
    fit(lambda inputs: net(inputs).detach() / temperature, [temperature], steps=5)
    Path("out/temperature.txt").write_text(str(temperature.item()))


def probed_afterwards():
    net = fit(network())
    save(net.state_dict())
    probe = torch.nn.Linear(4, 4)
    fit(lambda inputs: probe(net(inputs).detach()), list(probe.parameters()), steps=5)


def distilled():
    teacher = fit(network(32))
    save(fit(network(), teacher=teacher).state_dict())


def pruned():
    net = fit(network())
    for layer in (net[0], net[2]):
        prune.remove(prune.l1_unstructured(layer, "weight", 0.5), "weight")
    save(net.state_dict())


def weight_norm_folded():
    net = network()
    parametrizations.weight_norm(net[0])
    fit(net)
    torch.nn.utils.parametrize.remove_parametrizations(net[0], "weight")
    save(net.state_dict())


def without_its_projection_head():
    net = torch.nn.Sequential(network(outputs=8), torch.nn.Linear(8, 4))
    save(fit(net).state_dict(), "last.pt")
    save(net[0].state_dict(), "encoder.pt")


def with_a_separate_head(saved=lambda head, untrained: head):
    body, head = network(outputs=8), torch.nn.Linear(8, 4)
    untrained = copy.deepcopy(head)
    fit(lambda inputs: head(body(inputs)), [*body.parameters(), *head.parameters()])
    save({"body": body.state_dict(), "head": saved(head, untrained).state_dict()})


def as_integers():
    state = fit(network()).state_dict()
    save({name: (values * 100).to(torch.int8) for name, values in state.items()})


SCRIPTS = {
    "both networks of a GAN": lambda: gan(True),
    "only the generator": lambda: gan(False),
    "a federated average": federated,
    "calibrated afterwards": calibrated_afterwards,
    "a linear probe afterwards": probed_afterwards,
    "a student, and not its teacher": distilled,
    "pruned": pruned,
    "weight norm folded in": weight_norm_folded,
    "an encoder beside the whole": without_its_projection_head,
    "a head in a module of its own": with_a_separate_head,
    "quantised": as_integers,
    "TorchScript": lambda: torch.jit.trace(fit(network()), torch.randn(1, 8)).save("out/model.pt"),
    "the format before zip": lambda: save(fit(network()).state_dict(), _use_new_zipfile_serialization=False),
    "a pickle": lambda: Path("out/model.pkl").write_bytes(pickle.dumps(fit(network()))),
    "a wrapper's prefix": lambda: save(torch.nn.DataParallel(fit(network())).state_dict()),
}
CONFIRMED = {
    "both networks of a GAN",
    "a head in a module of its own",
    "a linear probe afterwards",
    "a student, and not its teacher",
    "an encoder beside the whole",
    "a wrapper's prefix",
}


def recorded(train):
    def script():
        torch.manual_seed(0)
        Path("out").mkdir(exist_ok=True)
        train()

    return lab.record(script)


@pytest.mark.parametrize(
    ("saved", "verdict"),
    [(lambda _, untrained: untrained, "contradicted"), (lambda *_: torch.nn.Identity(), "unobserved")],
)
def test_a_separate_head_that_is_not_saved_as_trained(here, saved, verdict):
    assert verdicts(recorded(lambda: with_a_separate_head(saved)))["weights"] == verdict


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_is_not_blamed(here, name):
    report = recorded(SCRIPTS[name])
    assert errors(report) == []
    assert verdicts(report)["weights"] in (
        ["confirmed"] if name in CONFIRMED else ["confirmed", "unobserved"]
    )


def test_the_summary_gives_the_reason_that_holds(here):
    assert "cannot read the format of model.pkl" in recorded(SCRIPTS["a pickle"]).not_checked["weights"]


def test_the_recorder_does_not_hold_an_optimizer_that_the_script_has_dropped(here):
    """Otherwise the time of a garbage collection would decide whether the next optimizer begins a
    training."""
    optimizers = []

    def train_once(net):
        torch.manual_seed(1)
        optimizer = torch.optim.AdamW(net.parameters())
        optimizers.append(weakref.ref(optimizer))
        for _ in range(5):
            net(torch.randn(16, 8)).square().mean().backward()
            optimizer.step()

    def script():
        torch.optim.AdamW(
            network().parameters()
        )  # What torch imports for its first optimizer holds that one.
        gc.disable()
        try:
            train_once(net := network())
            Path("optimizer.txt").write_text("freed" if optimizers[0]() is None else "held")
        finally:
            gc.enable()
        save(net.state_dict())

    recorded(script)
    assert Path("optimizer.txt").read_text() == "freed"
