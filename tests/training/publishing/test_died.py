"""Saves in handlers, and saves by routes that name no directory."""

import pytest

torch = pytest.importorskip("torch")

import io
import os
import pickle
import shlex
import shutil
import tempfile
from pathlib import Path

import lab
import safetensors.torch

import asrun
from runs import errors, manifest

pytestmark = pytest.mark.slow


def train(net, steps=3):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(steps):
        net(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    os.makedirs("out", exist_ok=True)
    return net


def rescued(net):
    try:
        train(net)
        raise MemoryError
    except MemoryError:
        torch.save(net.state_dict(), "out/model.pt")


def rescued_and_trained_on(net):
    rescued(net)
    torch.save(train(net).state_dict(), "out/model.pt")


def saved_at_the_second_try(net):
    train(net)
    try:
        net.save_pretrained("out")
    except AttributeError:
        torch.save(net.state_dict(), "out/model.pt")


@pytest.mark.parametrize("script", [rescued, rescued_and_trained_on, saved_at_the_second_try])
def test_a_save_in_a_handler(bench, script):
    report = lab.record(lambda: script(torch.nn.Linear(4, 2)))
    assert [code for code, _ in errors(report)] == ["training-died"] * (script is rescued)


def by_descriptor(net):
    with os.fdopen(os.open("out/model.pt", os.O_WRONLY | os.O_CREAT), "wb") as file:
        torch.save(net.state_dict(), file)


def by_buffer(net):
    torch.save(net.state_dict(), buffer := io.BytesIO())
    Path("out/model.pt").write_bytes(buffer.getvalue())


def as_bytes(net):
    Path("out/model.safetensors").write_bytes(safetensors.torch.save(net.state_dict()))


def moved(net):
    with tempfile.TemporaryDirectory() as folder:
        torch.save(net.state_dict(), f"{folder}/model.pt")
        shutil.move(f"{folder}/model.pt", "out")


def pickled(net):
    with open("out/model.pkl", "wb") as file:
        pickle.dump(net.state_dict(), file)


def scripted(net):
    torch.jit.save(torch.jit.script(net), "out/model.pt")


@pytest.mark.parametrize("save", [by_descriptor, by_buffer, as_bytes, moved, pickled, scripted])
def test_the_directory_is_found_from_any_save(bench, save):
    report = lab.record(lambda: save(train(torch.nn.Linear(4, 2))), directory=None)
    assert (report.mode, errors(report)) == ("recorded", [])


@pytest.mark.parametrize("as_printed", [True, False])
def test_a_record_with_no_directory_is_kept(bench, capfd, as_printed):
    lab.record(lambda: torch.save(train(torch.nn.Linear(4, 2)).state_dict(), "model.pt"), directory=None)
    words = shlex.split(capfd.readouterr().err.partition("publish it with: manifest")[2].splitlines()[0])
    assert manifest("recover", "absent", *words[2:]).exit_code == 2
    if not as_printed:
        shutil.move("model.pt", "out")
    assert manifest(*(words if as_printed else ["recover", "out"])).exit_code == 0
    assert asrun.verify("." if as_printed else "out").ok
    assert not Path(".asrun").exists()


def test_a_training_that_saves_nothing_is_told_how_to_see_its_report(bench, capfd):
    lab.record(lambda: train(torch.nn.Linear(4, 2)), directory=None)
    command, advice = capfd.readouterr().err.partition("publish it with: manifest")[2].splitlines()[:2]
    assert "make an empty one to see the report" in advice
    Path("empty").mkdir()
    manifest("recover", "empty", *shlex.split(command)[2:])
    report = asrun.verify("empty")
    assert (report.mode, errors(report)) == ("recorded", [("saved_is_live", "weights")])
