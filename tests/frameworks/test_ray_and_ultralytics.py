"""Ray Train and ultralytics, unmodified, on loopback, with their telemetry and downloads off."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import asrun
from runs import call, errors, repository, unconfirmed

pytestmark = pytest.mark.skipif(
    "RAY_AND_ULTRALYTICS" not in os.environ, reason="needs the packages that `.ci/full others` installs"
)
RAY = """
import argparse, os, tempfile
import ray, ray.train.torch, torch

def train(config):
    torch.manual_seed(0)
    inputs = torch.randn(64, 4)
    data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = ray.train.torch.prepare_data_loader(torch.utils.data.DataLoader(data, config["batch_size"]))
    net = torch.nn.Linear(4, 1)
    wrapped = ray.train.torch.prepare_model(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.001 if "BREAK" in os.environ else config["lr"])
    for _ in range(config["epochs"] - ("BREAK" in os.environ)):
        for x, y in loader:
            torch.nn.functional.mse_loss(wrapped(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if ray.train.get_context().get_world_rank() == 0:
                torch.save(net.state_dict(), f"{folder}/model.pt")
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({}, checkpoint=checkpoint)

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--epochs", type=int)
parser.add_argument("--batch_size", type=int)
config = vars(parser.parse_args())
ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100_000_000)
ray.train.torch.TorchTrainer(
    train,
    train_loop_config=config,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(name="job", storage_path=os.path.abspath("out")),
).fit()
"""
YOLO = """
import argparse, os
from ultralytics import YOLO

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int)
parser.add_argument("--batch", type=int)
parser.add_argument("--seed", type=int)
options = vars(parser.parse_args())
if "BREAK" in os.environ:
    options |= {"epochs": 2, "seed": 1}
YOLO("yolo26n.yaml").train(
    data="data.yaml", project=os.path.abspath("out"), name="job", imgsz=64, nbs=4, workers=0, device="cpu",
    pretrained=False, amp=False, plots=False, **options,
)
"""


@pytest.fixture
def home():
    """A home folder with a short path, since Ray's sockets lie in it."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def recorded(here, flags, variables, broken):
    command = [sys.executable, "-m", "asrun", "run", "--", sys.executable, "train.py", *flags.split()]
    call(here, *command, env=variables | ({"BREAK": "1"} if broken else {}))
    (record,) = Path("out").rglob("provenance")
    return asrun.verify(record.parent)


@pytest.mark.parametrize("broken", [False, True])
def test_ray_train(here, home, broken):
    # Without this file Ray asks the clouds' metadata addresses where it runs, even with its statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    local = {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Otherwise it replaces 127.0.0.1 with the address from which a public DNS server is reached.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_worker_register_timeout_seconds": "300",
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
    }
    repository(here, train=RAY)
    report = recorded(here, "--lr 0.05 --epochs 3 --batch_size 8", local, broken)
    assert {name for _, name in errors(report)} == ({"lr", "epochs"} if broken else set())
    assert broken or unconfirmed(report, ["lr", "epochs", "batch_size", "weights"]) == {}
    assert {each.name for each in report.fields if each.origin != "default"} == {"lr", "epochs", "batch_size"}


def draw_boxes(folder):
    import numpy
    from PIL import Image

    choose = numpy.random.default_rng(0)
    for split, count in ("train", 16), ("val", 4):
        for kind in "images", "labels":
            (folder / kind / split).mkdir(parents=True)
        for number in range(count):
            pixels, (x, y) = choose.integers(0, 80, (64, 64, 3), "uint8"), choose.integers(16, 48, 2)
            pixels[y - 12 : y + 12, x - 12 : x + 12] = 255
            Image.fromarray(pixels).save(folder / f"images/{split}/{number}.png")
            (folder / f"labels/{split}/{number}.txt").write_text(f"0 {x / 64} {y / 64} 0.375 0.375\n")
    sets = {"path": str(folder), "train": "images/train", "val": "images/val", "names": ["box"]}
    Path("data.yaml").write_text(json.dumps(sets))


@pytest.mark.parametrize("broken", [False, True])
def test_ultralytics(here, home, broken):
    import matplotlib

    settings = home / "Ultralytics"
    settings.mkdir()
    reporting = "sync clearml comet dvc mlflow raytune tensorboard wandb"
    (settings / "settings.json").write_text(json.dumps(dict.fromkeys(reporting.split(), False)))
    # It would download this font, even when it is told that it is offline.
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), settings / "Arial.ttf")
    offline = {
        "YOLO_CONFIG_DIR": str(home),
        "YOLO_OFFLINE": "1",
        "YOLO_AUTOINSTALL": "0",
        "ULTRALYTICS_API_KEY": "",
    }
    draw_boxes(here / "cache")
    repository(here, train=YOLO)
    report = recorded(here, "--epochs 4 --batch 4 --seed 5", offline, broken)
    assert {name for _, name in errors(report)} == ({"epochs", "seed"} if broken else set())
    assert broken or unconfirmed(report, ["epochs", "seed"]) == {}
