"""A training inherits the faults of the run whose weights it began with, however it read them."""

import pytest

torch = pytest.importorskip("torch")

import ctypes
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import lab
from safetensors.torch import load, load_file, save_file

import asrun
from runs import MANIFEST, ROOT, call, errors

sys.path.append(str(ROOT / "examples/chain"))
import to_gguf

WRONG_RATE = [("step_rate", "lr")]
BAD = "bad/model.safetensors"


def train(folder, start=None, rate=0.01, words="", seed=0, frozen=False):
    """Train at `rate`, under a command that asks for 0.01."""

    def script():
        torch.manual_seed(seed)
        net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8))
        if start:
            net.load_state_dict(start())
        net[0].requires_grad_(not frozen)
        optimizer, rows = torch.optim.SGD(net.parameters(), lr=rate), torch.randn(16, 8)
        for _ in range(12):
            (net(rows) - rows).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        os.makedirs(folder, exist_ok=True)
        save_file(net.state_dict(), f"{folder}/model.safetensors")

    def work():
        sys.orig_argv = ["python", "train.py", *words.split()]
        lab.as_a_script(script, {"directory": folder, "config": "run.yaml"})

    Path("run.yaml").write_text("lr: 0.01\n")
    time.sleep(0.05)
    assert lab.forked(work) == [0]
    return asrun.verify(folder)


def natively(path):
    library, size = ctypes.CDLL(None), os.path.getsize(path)
    data = ctypes.create_string_buffer(size)
    assert library.read(library.open(path.encode(), os.O_RDONLY), data, size) == size
    return load(data.raw)


def through_a_child():
    subprocess.run(["cp", BAD, "scratch.safetensors"], check=True)
    return natively("scratch.safetensors")


def test_every_way_to_read_a_failing_run_inherits_its_fault(bench):
    assert errors(train("bad", rate=0.3)) == WRONG_RATE
    os.symlink(BAD, "link.safetensors")
    shutil.copy(BAD, "copy.safetensors")
    ways = {
        "native": lambda: natively(BAD),
        "child": through_a_child,
        "link": lambda: load(Path("link.safetensors").read_bytes()),
        "copy": lambda: load(Path("copy.safetensors").read_bytes()),
        "cast": lambda: {name: each.bfloat16() for name, each in natively(BAD).items()},
    }
    for name, start in ways.items():
        report = train(name, start, seed=1)
        assert (errors(report), [each.name for each in report.chain]) == (WRONG_RATE, ["bad", name])


def test_a_failing_sibling_that_shares_frozen_weights_and_a_word_is_no_ancestor(bench):
    assert train("good").ok

    def start():
        return natively("good/model.safetensors")

    assert errors(train("bad", start, rate=0.3, seed=1, frozen=True)) == WRONG_RATE
    shutil.move("good/provenance", "elsewhere")
    report = train("out", start, words=f"--name bad --compare {BAD}", seed=2)
    assert (report.status, report.chain) == ("pass", [])


def test_a_run_that_saves_where_it_loaded_inherits_and_one_that_starts_afresh_does_not(bench):
    train("bad", rate=0.3)
    assert errors(train("bad", lambda: load_file(BAD), seed=1)) == WRONG_RATE
    assert train("bad").ok


def test_a_gguf_file_that_a_training_writes_is_a_step_after_it(bench):
    def script():
        lab.finish(lab.trainer())
        to_gguf.convert(Path("out"), Path("gguf/model.gguf"), "f16")

    assert lab.record(script).ok
    report = asrun.verify("gguf")
    assert (report.status, [each.kind for each in report.chain]) == ("pass", ["training", "gguf"])


@pytest.mark.slow
@pytest.mark.parametrize(("merge", "is_an_ancestor"), [("unmerged", False), ("merged", True)])
def test_a_merge_that_lies_near_is_no_ancestor_for_the_tensors_of_its_base(here, merge, is_an_ancestor):
    """The failed merge holds nothing but its base, so a copy of it is one of that base."""
    shutil.copytree(ROOT / "fixtures/format-1-weights" / merge, "earlier")
    script = """
        import torch, transformers
        config = transformers.AutoConfig.from_pretrained("earlier")
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.load_state_dict(torch.load("base.pt"), strict=False)
        optimizer, ids = torch.optim.SGD(model.parameters(), lr=0.1), torch.arange(12)[None]
        for _ in range(3):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
        model.save_pretrained("out")
    """
    torch.save(load_file("earlier/model.safetensors"), "base.pt")
    Path("train.py").write_text(textwrap.dedent(script))
    call(here, *MANIFEST, "run", "--dir=out", "--", sys.executable, "train.py")
    assert bool(asrun.verify("out").chain) == is_an_ancestor
