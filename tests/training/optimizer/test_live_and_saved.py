"""A setting gets the same verdict from what the probes saw as from the optimizer that was saved."""

from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("trl")

import lab

from runs import pairs

FAMILIES = ["RAdam", "NAdam", "Adamax", "Muon", "AdamW", "SGD", "Adafactor", "Adagrad", "Adadelta", "RMSprop"]


def record(config, kind, **options):
    def script():
        net = torch.nn.Linear(4, 4, bias=False)
        optimizer = getattr(torch.optim, kind)(net.parameters(), lr=0.01, **options)
        for _ in range(4):
            net(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        Path("out").mkdir()
        torch.save(net.state_dict(), "out/model.pt")
        torch.save(optimizer.state_dict(), "out/optimizer.pt")

    return lab.record(script, config)


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_is_known_to_both(here, kind):
    if not hasattr(torch.optim, kind):
        pytest.skip("this torch has no such optimizer")
    found = pairs(record({"optimizer": kind.lower()}, kind), "optimizer")
    assert (found["step_optimizer"], found["optimizer_kind"]) == ("confirmed", "confirmed")


@pytest.mark.parametrize(("named", "kind"), [("adamw", "RAdam"), ("radam", "AdamW"), ("muon", "AdamW")])
def test_a_near_relative_is_contradicted_by_both(here, named, kind):
    found = pairs(record({"optimizer": named}, kind), "optimizer")
    assert (found["step_optimizer"], found["optimizer_kind"]) == ("contradicted", "contradicted")


@pytest.mark.parametrize(
    ("name", "value", "verdict"),
    [
        ("momentum", 0.9, "confirmed"),
        ("momentum", 0.8, "contradicted"),
        ("momentum", 0.999, "unobserved"),
        ("optimizer.momentum", 0.999, "contradicted"),
    ],
)
def test_a_moving_averages_momentum_is_excused_by_both(here, name, value, verdict):
    found = pairs(record({name: value}, "SGD", momentum=0.9), name)
    assert (found["step_option"], found["optimizer_group"]) == (verdict, verdict)


@pytest.mark.parametrize(("value", "verdict"), [(0.5, "confirmed"), (0.1, "contradicted")])
def test_dampening(here, value, verdict):
    found = pairs(record({"dampening": value}, "SGD", momentum=0.9, dampening=0.5), "dampening")
    assert (found["step_option"], found["optimizer_group"]) == (verdict, verdict)
