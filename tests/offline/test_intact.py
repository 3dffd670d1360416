"""Weights files that were cut short, and their innocent look-alikes."""

import pickle
import shutil

import numpy as np
import pytest

from offline.finished import RUNS, audit, copy, edit_tensors, errors, messages, without_checkpoints
from offline.test_files import POINTER
from offline.test_weights import shard

DAMAGED = ("weights", "weights_intact")
ARCHIVE = (RUNS / "lightning/last.ckpt").read_bytes()
TENSORS = (RUNS / "full/model.safetensors").read_bytes()


@pytest.fixture
def bare(tmp_path):
    """A run with its settings and its log, and no weights yet."""
    run = without_checkpoints(copy("full", tmp_path))
    (run / "model.safetensors").unlink()
    return run


def put(run, name, data):
    (run / name).parent.mkdir(parents=True, exist_ok=True)
    (run / name).write_bytes(data)
    return audit(run)


@pytest.mark.parametrize(
    "name",
    [
        *("model.safetensors", "unet/diffusion_pytorch_model.safetensors", "checkpoint-24/model.safetensors"),
        *("pytorch_model.bin", "adapter_model.bin", "ckpt.pt", "nets/policy.pth", "checkpoints/last.ckpt"),
    ],
)
def test_a_damaged_file_fails_and_a_pointer_does_not(bare, name):
    whole = TENSORS if name.endswith(".safetensors") else ARCHIVE
    for data in (whole[:-40], whole[:5], b"", bytes(len(whole)), b"<html>Not found</html>"):
        report = put(bare, name, data)
        assert errors(report) == {DAMAGED}
        assert name in messages(report, "weights_intact")[0]
        assert not messages(report, "file-unreadable")
    report = put(bare, name, POINTER.encode())
    assert report.ok
    assert report.not_checked["weights"].startswith("no weights were checked")
    assert DAMAGED not in errors(put(bare, name, whole))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("train.bin", bytes(range(200))),
        ("losses.pt", pickle.dumps([0.5, 0.4])),
        ("export.pt", TENSORS),
        ("optimizer.pt", ARCHIVE[:99]),
        ("checkpoint-12/model.safetensors", TENSORS[:999]),
        ("model-00001-of-00003.safetensors", TENSORS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_beside_a_whole_model_are_no_fault(tmp_path, name, data):
    assert put(copy("full", tmp_path), name, data).ok


def test_only_the_newest_checkpoint_stands_in_for_the_model(tmp_path):
    run = copy("lightning", tmp_path)
    (run / "last.ckpt").unlink()
    put(run, "checkpoints/epoch=2-step=30.ckpt", ARCHIVE)
    assert put(run, "checkpoints/epoch=1-step=20.ckpt", ARCHIVE[:999]).ok
    assert errors(put(run, "checkpoints/epoch=10-step=110.ckpt", ARCHIVE[:999])) == {DAMAGED}


def test_a_save_that_died_before_its_last_shard_or_inside_its_index(tmp_path):
    run = without_checkpoints(copy("full", tmp_path))
    _, second = shard(run)
    assert errors(put(run, "model.safetensors.index.json", b'{"weight_map": {"a')) == {DAMAGED}
    (run / "model.safetensors.index.json").unlink()
    assert audit(run).ok
    second.unlink()
    assert "only 1 of the 2 shards" in messages(audit(run), "weights_intact")[0]


@pytest.mark.parametrize(("name", "is_fault"), [("attn.causal_mask", False), ("mask_decoder.weight", True)])
def test_only_a_mask_itself_may_be_infinite(bare, name, is_fault):
    shutil.copy(RUNS / "full/model.safetensors", bare)
    edit_tensors(bare / "model.safetensors", lambda tensors: tensors | {name: np.full(4, -np.inf, "f4")})
    assert errors(audit(bare)) == ({("weights", "finite_weights")} if is_fault else set())
