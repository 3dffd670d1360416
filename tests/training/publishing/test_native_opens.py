"""A file that a library opens natively reaches every reader of the file log."""

import pytest

torch = pytest.importorskip("torch")

from pathlib import Path

import lab
from safetensors import torch as tensor_files

from runs import verdicts

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("used", "verdict"), [("named", "confirmed"), ("others", "unobserved")])
def test_a_configured_path_that_only_safetensors_opens(bench, used, verdict):
    def script():
        rows = tensor_files.load_file(f"{used}/rows.safetensors")
        tensor_files.save_file(rows, f"{used}/features/rows.safetensors")
        lab.loop()

    for folder in ("named", "others"):
        Path(folder, "features").mkdir(parents=True)
        tensor_files.save_file({"rows": torch.ones(2)}, f"{folder}/rows.safetensors")
    config = {"train_file": "named/rows.safetensors", "feature_dir": "named/features"}
    found = verdicts(lab.record(script, config))
    assert [found[key] for key in config] == [verdict] * 2
