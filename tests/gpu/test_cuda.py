"""The probes on CUDA. `TEST_DEVICE=cpu` rehearses the tests that a CPU can run."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import asrun
from runs import MANIFEST, call, errors, verdicts, warnings

torch = pytest.importorskip("torch")
DEVICE = os.environ.get("TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU")
only_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def train(here, words, recorded=True, **variables):
    shutil.copy(Path(__file__).with_name("train.py"), here)
    recorder = [*MANIFEST, "run", "--dir=out", "--"] if recorded else []
    call(here, *recorder, sys.executable, "train.py", *words.split(), env={"TEST_DEVICE": DEVICE} | variables)
    return asrun.verify("out") if recorded else None


@pytest.mark.parametrize("broken", [False, True], ids=["healthy", "broken"])
@pytest.mark.parametrize(
    ("field", "words", "fault"),
    [
        ("bf16", "--bf16", "precision"),
        ("fp16", "--fp16 --max_steps=40", "precision"),
        ("optim", "--optim=adamw_torch_fused", "optim"),
        pytest.param("tf32", "--tf32", "tf32", marks=only_cuda),
        pytest.param("attention", "--attention=flex_attention --bf16", "attention", marks=only_cuda),
    ],
)
def test_what_ran_is_told_from_what_was_asked(here, field, words, fault, broken):
    report = train(here, words, FAULT=fault * broken)

    assert verdicts(report)[field] == ("contradicted" if broken else "confirmed")
    assert {name for _, name in errors(report)} == ({field} if broken else set())
    assert verdicts(report)["weights"] == "confirmed"


@pytest.mark.parametrize(
    "kernel",
    [
        "MATH",
        "FLASH_ATTENTION",
        pytest.param("EFFICIENT_ATTENTION", marks=only_cuda),
        pytest.param("CUDNN_ATTENTION", marks=only_cuda),
    ],
)
def test_each_kernel_of_sdpa_is_known(here, kernel):
    report = train(here, "--attention=sdpa --bf16", HOW=kernel)

    assert (report.status, verdicts(report)["attention"]) == ("pass", "confirmed")
    assert any(each.code == "attention_kernel" for each in warnings(report)) == (kernel == "MATH")


@only_cuda
def test_a_step_can_be_captured_in_a_cuda_graph(here):
    assert errors(train(here, "--max_steps=12 --lr=0.001", HOW="graph")) == []


def test_the_cost_of_recording(here, capsys):
    """The time is printed, and not judged."""
    costs = []
    for recorded in (False, True):
        train(here, "--bf16 --max_steps=400", recorded)
        costs.append(json.loads(Path("cost.json").read_text()))
    plain, probed = costs
    with capsys.disabled():
        print(
            f"\nA step takes {plain['seconds'] * 1e3:.2f} ms, and {probed['seconds'] * 1e3:.2f} ms recorded."
        )

    assert probed["peak"] <= 1.03 * plain["peak"]
