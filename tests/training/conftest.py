import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("twins", "lab")
sys.path.append(str(Path(__file__).parent))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    import lab

    lab.warm_up()
    lab.BASE = tmp_path_factory.mktemp("base")
    assert lab.forked(lab.tiny.make_model, lab.BASE) == [0]
    return lab.BASE


@pytest.fixture
def bench(base, here, monkeypatch):
    """An empty folder to train in, with its own `datasets` cache."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", str(here / "cache"))
    return here
