"""Whole scripts, run as `__main__` from a file, for what asrun finds by looking at the user's source."""

import sys
import textwrap
from pathlib import Path
from types import ModuleType

import lab

from asrun.capture.command_line.line import CommandLine
from asrun.instrument.session import SESSION
from runs import ROOT

TRAINING = """
import torch

def train(each_step=lambda: None, batches=None):
    net = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in batches or range(3):
        net(torch.ones(2, 4)).square().mean().backward()
        each_step()
        optimizer.step()
        optimizer.zero_grad()
    Path("out").mkdir(exist_ok=True)
    torch.save(net.state_dict(), "out/model.pt")
"""


def write(source, files=None):
    Path("train.py").write_text("from pathlib import Path\n" + TRAINING + textwrap.dedent(source))
    for name, text in (files or {}).items():
        Path(name).write_text(textwrap.dedent(text))


def as_main(words):
    """For a fork. The tests are no part of the program, so it must not find them among its modules."""
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith((str(ROOT / "tests"), str(ROOT / "examples"))):
            del sys.modules[name]
    sys.path.insert(0, str(Path.cwd()))
    sys.argv = sys.orig_argv[1:] = ["train.py", *words.split()]
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(Path("train.py").resolve())
    SESSION.watcher(CommandLine).begin()
    exec(compile(Path(main.__file__).read_text(), main.__file__, "exec"), vars(main))


def record(source, words="", files=None, **options):
    write(source, files)
    return lab.record(lambda: as_main(words), **options)
