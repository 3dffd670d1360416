import pytest

pytest.importorskip("torch")

import sys
from pathlib import Path

import lab
import torch

from asrun import frameworks
from asrun.instrument.registry import discover
from runs import MANIFEST, call, verdicts

LIBRARY = """
__version__ = "{version}"

class Loop:
    def fit(self, model, optimizer, loader, *, epochs):
        for _ in range(epochs):
            for batch in loader:
                self.train_batch(model, optimizer, batch)

    def train_batch(self, model, optimizer, batch):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""

ADAPTER = '''
"""tinyloop, whose `Loop.fit` runs the training."""

from types import ModuleType
from typing import Any

from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Framework, Hook
from asrun.instrument.session import SESSION
from asrun.recorder.setting_request import request
from asrun_schema.probe_evidence.base import STEPS
from asrun_schema.probe_evidence.training import Ending


def _install(module: ModuleType) -> None:
    wrap(module.Loop, "fit", _fitting, STEPS)


def _fitting(_loop: Any, model: Any, *_: Any, **options: Any) -> Watch:
    training = SESSION.begin("tinyloop")
    training.requests = [request(name, value, "Loop.fit") for name, value in options.items()]
    training.start(model)
    yield  # `fit` runs here. torch's own hooks see its batches and steps.
    training.end(Ending(epochs=training.epoch))


FRAMEWORK = Framework(
    name="tinyloop",
    versions={"tinyloop": ">=1,<2"},
    hooks=[Hook("tinyloop", _install, [STEPS])],
)
'''


def fit_with_tinyloop():
    import tinyloop

    net = lab.model().train()
    tinyloop.Loop().fit(net, torch.optim.AdamW(net.parameters()), lab.loader(), epochs=2)
    net.save_pretrained("out")


@pytest.mark.parametrize(("version", "warnings"), [("1.3.0+cpu", 0), ("2.0.dev0", 1)])
def test_a_new_adapter_is_one_file(bench, monkeypatch, capfd, version, warnings):
    Path("adapters").mkdir()
    Path("adapters/tinyloop.py").write_text(ADAPTER)
    Path("tinyloop.py").write_text(LIBRARY.format(version=version))
    monkeypatch.setattr(frameworks, "__path__", [*frameworks.__path__, str(bench / "adapters")])
    monkeypatch.syspath_prepend(bench)

    report = lab.record(fit_with_tinyloop)

    assert report.ok
    assert verdicts(report)["epochs"] == verdicts(report)["weights"] == "confirmed"
    assert capfd.readouterr().err.count(f"tinyloop {version} is outside the versions") == warnings


def test_an_unknown_version_is_named_once_for_all_processes(here):
    Path("peft.py").write_text('__version__ = "9.0"')
    script = "import peft, subprocess, sys; subprocess.run([sys.executable, '-c', 'import peft'], check=True)"
    stderr = call(here, *MANIFEST, "run", "--", sys.executable, "-c", script).stderr
    assert stderr.count("peft 9.0 is outside the versions that asrun knows") == 1


def test_booting_imports_no_training_library(here):
    script = "import sys; print(*sys.modules)"
    loaded = set(call(here, *MANIFEST, "run", "--", sys.executable, "-c", script).stdout.split())
    libraries = {package for framework in discover(frameworks) for package in framework.versions}
    assert "asrun.frameworks.transformers" in loaded
    assert not loaded & {*libraries, "numpy", "datasets"}
