"""Each case is a script's end. It observes `lr`, which was configured from a dict that no name gives away."""

import runpy
import textwrap
from itertools import cycle
from pathlib import Path

import pytest

from runs import verdicts

START = """
import argparse, copy, dataclasses, types
import asrun
from asrun import checks, observe as see

knobs = {"lr": 0.1, "depth": 2}
cfg = argparse.Namespace(lr=0.1, scale=1)
def build(lr): return types.SimpleNamespace(groups=[{"lr": lr}], defaults=dict(lr=lr), rate=lambda: lr)
def make(lr): return copy.deepcopy(eval("build(lr)"))
optimizer = make(knobs["lr"])
optimizer.param_groups = optimizer.groups
def log(name, value): asrun.observe(name, value)
def log_all(values):
    for name, value in values.items():
        log(name, value)
def log_named(**values): log_all(values)
def timed(function):
    def wrapper(*args, **kwargs): return function(*args, **kwargs)
    return wrapper
class Module:
    def __init__(self, lr): vars(self).update(lr=lr, config=cfg, kept=cfg)
class Logger:
    @timed
    def scalar(self, name, value, step=0): asrun.observe(name, float(value))
"""
CONFIGURED = {
    "by key": 'run.configure("lr", knobs["lr"], checks.close())',
    "in a loop": "for k, v in knobs.items(): run.configure(k, v, checks.close())",
    "whole": 'run.configure_all(knobs); run.configure("lr", 0.1, checks.close())',
}
READ_BACKS = [
    "for name, value in knobs.items(): asrun.observe(name, value)",
    "for name in knobs: asrun.observe(name, knobs[name])",
    "for pair in sorted(knobs.items()): asrun.observe(*pair)",
    "for name, value in zip(knobs, knobs.values()): see(name, value)",
    "[see(name, value) for name, value in vars(cfg).items()]",
    'first, second = knobs["lr"], optimizer.rate()\nsee("lr", first)',
    'rate, depth = knobs.values()\nsee("lr", rate)',
    'see("lr", knobs.get("lr", 1.0))',
    'see("lr", getattr(cfg, "lr"))',
    'see("lr", cfg.__dict__["lr"])',
    'a = knobs; b = dict(a); c = b["lr"]; d: float = c\nsee("lr", value=d)',
    'see("lr", cfg.lr * cfg.scale)',
    'see("lr", knobs["lr"] or 0.5)',
    'log("lr", knobs["lr"])',
    'Logger().scalar("lr", value=knobs["lr"])',
    'Logger().scalar("lr", knobs["lr"])',
    "log_all(knobs)",
    "log_named(**knobs)",
    'log_named(loss=optimizer.rate(), lr=knobs["lr"])',
    "log_all({name: float(value) for name, value in knobs.items()})",
    'log_all({**knobs, "loss": optimizer.rate()})',
    'row = {}\nrow["lr"] = knobs["lr"]\nlog_all(row)',
    'for name, value in [("loss", optimizer.rate()), ("lr", knobs["lr"])]: see(name, value)',
    'def setting(name): return knobs[name]\nsee("lr", setting("lr"))',
    'rate = knobs["lr"]\ndef step(): see("lr", rate)\nstep()',
    """
    class Loop:
        def __init__(self): self.kept = knobs
        def step(self): see("lr", self.kept["lr"])
    Loop().step()
    """,
    'net = Module(0.1)\nsee("lr", net.config.lr)',
    'net = Module(0.1)\ndef step():\n    args = net.kept\n    see("lr", args.lr)\nstep()',
    'def step():\n    conf = Module(0.1)\n    see("lr", conf.config.lr)\nstep()',
    'def step():\n    opts = eval("cfg")\n    see("lr", opts.lr)\nstep()',
]
OBSERVATIONS = [
    'for group in optimizer.groups: see("lr", group["lr"])',
    'first, second = knobs["lr"], optimizer.rate()\nsee("lr", second)',
    'see("lr", optimizer.groups[0].get("lr", knobs["lr"]))',
    'see("lr", make(knobs["lr"]).rate())',
    'see("lr", cfg.scale * optimizer.rate())',
    'Logger().scalar("lr", optimizer.rate(), knobs["depth"])',
    'log_all({"depth": knobs["depth"], "lr": optimizer.rate()})',
    'log("lr", knobs["lr"])\nlog("lr", optimizer.rate())',
    "log_all(knobs)\nlog_named(lr=optimizer.rate())",
    'row = dict(knobs)\nrow["lr"] = optimizer.rate()\nlog_all(row)',
    "row = dict(knobs)\nrow.update(lr=optimizer.rate())\nlog_all(row)",
    'rate = knobs["lr"]\nfor _ in range(2):\n    see("lr", rate)\n    rate = optimizer.rate()',
    'rate = optimizer.rate()\nif not rate:\n    rate = knobs["lr"]\nsee("lr", rate)',
    'def step():\n    v = optimizer.rate()\n    see("lr", v)\nstep()',
    'def hook(module, args): see("lr", args[0]["lr"])\nhook(None, optimizer.groups)',
    'conf = eval("Module(0.1)")\nsee("lr", conf.lr)',
    'def step():\n    conf = Module(0.1)\n    see("lr", conf.lr)\nstep()',
    'def step(opts): see("lr", opts.param_groups[0]["lr"])\nstep(eval("optimizer"))',
    'for settings in optimizer.param_groups: see("lr", settings["lr"])',
    """
    class Loop:
        def __init__(self): self.conf = Module(0.1)
        def step(self): see("lr", self.conf.lr)
    Loop().step()
    """,
]


def verdict(run, configured, ending):
    script = Path("script.py").resolve()
    script.write_text("\n".join([START, CONFIGURED[configured], textwrap.dedent(ending)]))
    runpy.run_path(str(script), {"run": run})
    return verdicts(run.save())["lr"]


@pytest.mark.parametrize(("configured", "ending"), list(zip(cycle(CONFIGURED), READ_BACKS)))
def test_a_read_back(run, configured, ending):
    assert verdict(run, configured, ending) == "self-comparing"


@pytest.mark.parametrize(("configured", "ending"), list(zip(cycle(CONFIGURED), OBSERVATIONS)))
def test_an_observation(run, configured, ending):
    assert verdict(run, configured, ending) == "confirmed"
