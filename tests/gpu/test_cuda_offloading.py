"""FSDP's offloading on one GPU. `TEST_DEVICE=cpu` rehearses FSDP 2, whose offloading is then not seen."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import asrun
from runs import MANIFEST, call, errors

torch = pytest.importorskip("torch")
DEVICE = os.environ.get("TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU")
only_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
every_version = pytest.mark.parametrize("version", [pytest.param(1, marks=only_cuda), 2])


def train(here, version, fault=""):
    """Return the report, and its pair for the sharding."""
    options = {"version": version, "cpu_offload": True, "activation_checkpointing_offload": True}
    Path("run.json").write_text(json.dumps({"lr": 0.01, "fsdp_config": options}))
    shutil.copy(Path(__file__).with_name("train_sharded.py"), here)
    command = [*MANIFEST, "run", "--dir=out", "--config=run.json", "--", sys.executable, "train_sharded.py"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    call(here, *command, env={"TEST_DEVICE": DEVICE, "FAULT": fault} | loopback)
    report = asrun.verify("out")
    (field,) = (each for each in report.fields if each.name == "fsdp_config")
    return report, next(pair for pair in field.pairs if pair.check == "sharding")


@every_version
def test_what_is_offloaded_is_seen(here, version):
    report, pair = train(here, version)

    assert errors(report) == []
    if DEVICE == "cuda":
        assert "the parameters offloaded, the optimizer offloaded, the activations offloaded" in pair.observed
        assert pair.never_reached, "one rank shards nothing, and nothing else is left open"
    else:
        assert "could not be seen" in pair.observed


@every_version
@pytest.mark.parametrize("fault", ["parameters", "activations"])
def test_what_stays_on_the_device_is_found(here, version, fault):
    report, pair = train(here, version, fault)

    assert errors(report) == [("sharding", "fsdp_config")]
    assert f"the {fault} not offloaded" in pair.observed
