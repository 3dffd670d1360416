"""The weights are read once, in bounded memory, whatever their format."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import asrun
from asrun_verify.artifacts import weights
from asrun_verify.readers.tensors.torch_files import read_state
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree
from hardening.parsers import streamed
from runs import ROOT, errors, pairs, python

PICKLED = ROOT / "fixtures/finished/lightning/last.ckpt"


def seal(run):
    run.configure("rows", 3, asrun.checks.count())
    asrun.observe("rows", 3)
    assert run.save().ok


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="the kernel does not count a process's reads")
def test_weights_are_read_once_in_little_memory(run):
    size = 80 << 20
    save_file({"w": np.ones(size // 4, "f4")}, "out/model.safetensors")
    seal(run)
    before = bytes_read()
    tracemalloc.start()
    report = asrun.verify("out", all=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert pairs(report, "weights")["finite_weights"] == "confirmed"
    assert size <= bytes_read() - before < 1.05 * size
    assert peak < size / 10


def test_a_small_run_is_verified_without_numpy():
    code = "import asrun, sys; assert asrun.verify('fixtures/healthy').ok and 'numpy' not in sys.modules"
    python(ROOT, "-c", code)


def test_pickled_weights_share_the_pass_and_get_the_same_facts(here, monkeypatch):
    for name in ("pytorch_model.bin", "apart.ckpt"):
        shutil.copy(PICKLED, here / name)
    files = Files(LocalTree(here))
    apart = weights.scanned(files, ["apart.ckpt"])
    monkeypatch.delattr(weights, "_scan_pickled")
    shared = weights.scanned(files, ["pytorch_model.bin"])
    facts = [{name: (s.digest, s.finite, s.zero) for name, s in scans.items()} for scans in (apart, shared)]
    assert facts[0] == facts[1] != {}


def test_damage_to_pickled_weights_is_located_down_to_the_tensor(run):
    path, data = Path("out/pytorch_model.bin"), PICKLED.read_bytes()
    path.write_bytes(data)
    seal(run)
    tensor = streamed(read_state)(data)[1]
    for at, place in [(tensor.start, f"tensor {tensor.name}"), (tensor.end, f"bytes {tensor.end:,} to")]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        report = asrun.verify("out")
        assert errors(report) == [("file-changed", path.name)]
        assert f"in {place}" in report.findings[0].message
