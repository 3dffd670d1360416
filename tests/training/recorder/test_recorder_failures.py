"""When a part of the recorder fails, the report says so, and the steps that follow are still recorded."""

import pytest

pytest.importorskip("torch")

import sys
import textwrap
from pathlib import Path

import lab
import programs

import asrun
from asrun.capture.command_line.line import CommandLine
from asrun.instrument import file_events
from asrun.recorder.setting_request import SettingRequest
from runs import MANIFEST, call, errors, verdicts, warnings

PARSED = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.parse_args().lr
train()
"""


def broken(*_, **__):
    raise RuntimeError("PRIVATE text of an example")


def failures(report):
    return [finding.message for finding in report.findings if finding.code == "recorder-failed"]


def test_a_healthy_run_has_none(bench):
    assert failures(programs.record(PARSED, "--lr 0.1")) == []


@pytest.mark.parametrize(
    ("owner", "method", "lost"),
    [
        (CommandLine, "parsed", "settings from the command line or a config may be missing"),
        (CommandLine, "user_set", "your settings may be missing"),
        (SettingRequest, "field", "your settings may be missing"),
    ],
)
def test_a_failure_to_read_the_settings_is_named_with_its_cause(bench, monkeypatch, owner, method, lost):
    monkeypatch.setattr(owner, method, broken)
    report = programs.record(PARSED, "--lr 0.1")

    assert any(lost in message and "RuntimeError" in message for message in failures(report))
    assert "recorder-failed" in [finding.code for finding in warnings(report)]
    assert ("recorder-failed", None) in errors(asrun.verify("out", strict=True))
    assert not any("PRIVATE" in path.read_text() for path in Path("out/provenance").rglob("*.json*"))


def test_a_failure_in_watching_files(bench):
    programs.write("train(lambda: Path('note.txt').write_text('a step'))")

    def script():
        file_events.listen(broken, "write")
        programs.as_main("")

    assert ["files that the command read or saved" in each for each in failures(lab.record(script))] == [True]


def test_a_failure_that_hides_every_step_is_given_as_the_reason(here):
    programs.write(
        """
        from asrun.instrument.session import Session
        Session.begin = None
        train()
        Path("out/model.pt").unlink()
        """
    )
    assert "optimizer steps may be missing" in call(here, *MANIFEST, "run", sys.executable, "train.py").stderr


def test_a_failure_that_hides_no_step_is_not_blamed_for_a_script_that_never_trained(here):
    script = """
        import types
        from asrun.instrument.session import SESSION
        from asrun.probes.tokens.templates import TemplateRenderer
        from asrun.instrument.evidence import log
        log()
        SESSION.watcher(TemplateRenderer).hooks()[0]._install(types.ModuleType("with_no_renderer"))
        import not_installed
        """
    Path("train.py").write_text(textwrap.dedent(script))
    said = call(here, *MANIFEST, "run", sys.executable, "train.py", status=1).stderr
    assert "no process took a step with a torch optimizer, and it failed" in said


def test_steps_are_recorded_after_one_that_raised_on_a_shallow_stack(here):
    script = """
        import os, torch

        class Flaky(torch.optim.Optimizer):
            def step(self):
                if turn == 3:
                    raise MemoryError
                for group in self.param_groups:
                    for weight in group["params"]:
                        weight.data -= group["lr"] * weight.grad

        net = torch.nn.Linear(8, 8)
        optimizer = Flaky(net.parameters(), {"lr": 0.01})
        for turn in range(10):
            net(torch.randn(4, 8)).square().mean().backward()
            try:
                optimizer.step()
            except MemoryError:
                pass
            optimizer.zero_grad()
        os.mkdir("out")
        torch.save(net.state_dict(), "out/model.pt")
        """
    Path("train.py").write_text(textwrap.dedent(script))
    call(here, *MANIFEST, "run", sys.executable, "train.py")

    rows = "".join(path.read_text() for path in Path("out/provenance").rglob("*.jsonl"))
    assert (rows.count('["s",'), verdicts(asrun.verify("out"))["weights"]) == (9, "confirmed")
