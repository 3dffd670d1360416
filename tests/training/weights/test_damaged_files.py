"""What torch itself writes, whole and damaged, in a directory with no record."""

import os

import pytest

torch = pytest.importorskip("torch")

from offline.finished import audit, errors


def checkpoint():
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
    return {"model": net.state_dict(), "best": torch.full((2,), torch.inf), "step": 3}


@pytest.mark.parametrize("zipped", [True, False])
def test_one_missing_byte_is_found_in_either_format(tmp_path, zipped):
    path = tmp_path / "ckpt.pt"
    torch.save(checkpoint(), path, _use_new_zipfile_serialization=zipped)
    assert errors(audit(tmp_path)) == set()
    os.truncate(path, path.stat().st_size - 1)
    assert errors(audit(tmp_path)) == {("weights", "weights_intact")}


def test_a_nan_is_found_in_a_nested_state(tmp_path):
    saved = checkpoint()
    saved["model"]["0.weight"][1, 1] = torch.nan
    torch.save(saved, tmp_path / "ckpt.pt")
    assert errors(audit(tmp_path)) == {("weights", "finite_weights")}
