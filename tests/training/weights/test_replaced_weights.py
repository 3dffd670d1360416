"""Weights that a script replaces after its last step count only if they are the training's own."""

import copy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import lab
import small_loop

from runs import errors, verdicts


def changed(state, change):
    return {name: change(values) for name, values in state.items()}


def pruned(values):
    return values * (values.abs() > 0.1)


def average(states):
    return {name: sum(each[name] for each in states) / len(states) for name in states[0]}


def in_place(net, state):
    with torch.no_grad():
        for name, p in net.named_parameters():
            p.copy_(state[name])
    return net.state_dict()


def through_numpy(net, state):
    for name, p in net.named_parameters():
        p.detach().numpy()[:] = state[name].numpy()
    return net.state_dict()


def loaded(net, state):
    net.load_state_dict(state)
    return net.state_dict()


def only_saved(net, state):
    return state


def of_a_higher_rate(states):
    return {name: first + 20 * (states[-1][name] - first) for name, first in states[0].items()}


STATES = {
    "an earlier step's": (lambda states: states[8], "confirmed"),
    "an average": (lambda states: average(states[4:]), "confirmed"),
    "pruned": (lambda states: changed(states[-1], pruned), "unobserved"),
    "zeros": (lambda states: changed(states[-1], torch.zeros_like), "unobserved"),
    "a like run's": (of_a_higher_rate, "unobserved"),
}


def record(put_in, make, rate=0.01):
    def script():
        net, optimizer = small_loop.parts(rate)
        states, small_loop.save = [], lambda _: None
        small_loop.train(net, optimizer, after_step=lambda: states.append(copy.deepcopy(net.state_dict())))
        Path("out").mkdir(exist_ok=True)
        torch.save(put_in(net, make(states)), "out/model.pt")

    return lab.record(script)


def observed(report):
    (field,) = (each for each in report.fields if each.name == "weights")
    return next(pair.observed for pair in field.pairs if pair.check == "saved_is_live")


@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("put_in", [in_place, through_numpy, loaded])
def test_the_values_decide_and_not_how_they_were_put_in(here, put_in, name):
    make, verdict = STATES[name]
    report = record(put_in, make)
    assert (verdicts(report)["weights"], errors(report)) == (verdict, [])
    assert ("an average or earlier state" if verdict == "confirmed" else "neither a state") in observed(
        report
    )


@pytest.mark.parametrize(("name", "verdict"), [("an average", "confirmed"), ("pruned", "unobserved")])
def test_a_copy_is_held_to_the_same_ranges_when_the_training_moved_far(here, name, verdict):
    assert verdicts(record(only_saved, STATES[name][0], rate=0.3))["weights"] == verdict


def test_a_cast_model_is_still_that_of_the_end(here):
    report = record(lambda net, _: net.bfloat16().state_dict(), lambda states: None)
    assert "the weights from the end of the training" in observed(report)


def test_the_best_model_may_be_from_before_a_resume(here):
    def script():
        net, optimizer = small_loop.parts(0.05)
        small_loop.save, checkpoint = lambda _: None, Path("out/checkpoint-12/state.pt")
        if not checkpoint.exists():
            small_loop.train(net, optimizer, epochs=1)
            torch.save(net.state_dict(), "best.pt")
            small_loop.train(net, optimizer, epochs=2)
            checkpoint.parent.mkdir(parents=True)
            torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)
            raise SystemExit(1)
        net.load_state_dict(torch.load(checkpoint)["model"])
        small_loop.train(net, optimizer, epochs=1)
        torch.save(loaded(net, torch.load("best.pt")), "out/model.pt")

    lab.record(script, status=1)
    report = lab.record(script)
    assert len(report.launches) == 2
    assert "an average or earlier state" in observed(report)


def test_a_list_of_state_dicts_is_read(here):
    report = record(lambda net, _: [net.state_dict()], lambda states: None)
    assert verdicts(report)["weights"] == "confirmed"
    assert "file-unreadable" not in [finding.code for finding in report.findings]
