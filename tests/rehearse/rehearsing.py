"""Runs `manifest rehearse` on one of the scripts, as a user would."""

import json
import shutil
import socket
import sys
from pathlib import Path

from runs import manifest

SCRIPTS = Path(__file__).with_name("scripts")


def command(words, ranks=1):
    script, *arguments = words.split()
    if not Path(script).exists():
        shutil.copy(SCRIPTS / script, ".")
    if ranks == 1:
        return [sys.executable, script, *arguments]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = ["--master_addr=127.0.0.1", f"--master_port={free.getsockname()[1]}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", str(ranks), *address]
    return [*launcher, script, *arguments]


class Rehearsed:
    """A report in JSON, with its tests by outcome."""

    def __init__(self, done):
        self.report, self.said, self.status = json.loads(done.stdout), done.stderr, done.exit_code
        self.tests = {test["check"]: test for test in self.report["rehearsed"]}
        self.verdicts = {field["name"]: field["verdict"] for field in self.report["fields"]}

    def having(self, outcome):
        return {name for name, test in self.tests.items() if test["outcome"] == outcome}

    def require(self, held="", broken="", doubtful=""):
        """Exactly these are errors and warnings, and at least these hold."""
        shown = "\n".join(
            f"{each['outcome']} {name}: {each['observed']}" for name, each in self.tests.items()
        )
        shown += "".join(f"\n{finding['message']}" for finding in self.report["findings"])
        assert (self.having("broken"), self.having("doubtful")) == ({*broken.split()}, {*doubtful.split()}), (
            shown
        )
        assert self.having("held") >= {*held.split()}, shown
        assert "not-rehearsed" not in [finding["code"] for finding in self.report["findings"]], shown
        assert self.status == bool(broken), shown
        return self

    def observed(self, test):
        return self.tests[test]["observed"]


def rehearse(words, ranks=1):
    return Rehearsed(manifest("rehearse", "--dir=out", "--format=json", "--", *command(words, ranks)))
