"""A model that shell commands copy file by file is compared as a whole with its source."""

import json
import sys
import time
from pathlib import Path

import pytest

import asrun
from runs import errors, manifest, verdicts

np = pytest.importorskip("numpy")
safetensors = pytest.importorskip("safetensors.numpy")


def save_shard(folder, number, seed):
    name = f"model-0000{number}-of-00002.safetensors"
    values = np.random.default_rng(seed).normal(size=(8, 8)).astype("float32")
    safetensors.save_file({f"layers.{number}.weight": values}, f"{folder}/{name}")
    return name


@pytest.fixture
def source(here):
    for folder in ("source", "out"):
        Path(folder).mkdir()
    index = {f"layers.{number}.weight": save_shard("source", number, number) for number in (1, 2)}
    Path("source/model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    Path("source/config.json").write_text('{"model_type": "llama", "hidden_size": 8}')
    return Path("source")


def run(*words):
    time.sleep(0.05)  # A file of the same clock tick counts as the command's.
    manifest("run", "--", *words)


@pytest.mark.parametrize("line", [None, "cp -n source/*.* out/; true", "cp -n source/{m,c}* out"])
@pytest.mark.parametrize("has_a_stale_shard", [False, True])
def test_a_copy_of_a_sharded_model(source, line, has_a_stale_shard):
    if has_a_stale_shard:
        save_shard("out", 2, seed=7)
    run(*(["bash", "-c", line] if line else ["cp", "-n", "--", *map(str, source.iterdir()), "out/"]))

    report = asrun.verify("out")
    assert verdicts(report)["weights"] == ("contradicted" if has_a_stale_shard else "confirmed")
    assert errors(report) == [("weights_kept", "weights")] * has_a_stale_shard
    arguments = [verdict for name, verdict in verdicts(report).items() if name.startswith("argument ")]
    if not line:  # `cp -n` leaves the stale shard, so nothing shows that its source was read.
        assert arguments.count("confirmed") == 4 - has_a_stale_shard


@pytest.mark.parametrize("prefix", ["out/part", "out/other"])
def test_an_output_that_is_named_by_a_prefix(source, prefix):
    Path("split.sh").write_text("cp source/model-00001-of-00002.safetensors out/part-1.safetensors")
    run("sh", "split.sh", prefix)
    assert Path("out/provenance").exists() == (prefix == "out/part")


@pytest.mark.parametrize(
    "words", [["cp", "-r", "source", "new"], ["sh", "-c", "mkdir -p a && cp -av source new"]]
)
def test_the_switches_of_a_copy_are_no_settings(source, words):
    run(*words)
    found = verdicts(asrun.verify("new"))
    assert found["weights"] == "confirmed"
    assert {name for name in found if not name.startswith("argument ")}.isdisjoint(["r", "p", "av"])


@pytest.mark.parametrize(("dtype", "verdict"), [("fp32", "confirmed"), ("bfloat16", "unobserved")])
def test_the_dtype_that_a_step_is_given(source, dtype, verdict):
    Path("save.sh").write_text("cp source/* out")
    run("sh", "save.sh", "source", "out", "--dtype", dtype)
    assert verdicts(asrun.verify("out"))["dtype"] == verdict


def test_a_dtype_alone_does_not_pass_a_step(here):
    Path("out").mkdir()
    Path("new.py").write_text(
        "import numpy, safetensors.numpy\n"
        "safetensors.numpy.save_file({'weight': numpy.ones((8, 8), 'float32')}, 'out/model.safetensors')"
    )
    run(sys.executable, "new.py", "out", "--dtype", "fp32")
    report = asrun.verify("out")
    assert (verdicts(report)["dtype"], verdicts(report)["weights"]) == ("confirmed", "unobserved")
    assert report.status == "error"
