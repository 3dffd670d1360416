"""Starts the hosts from the command's side, and hands each one order at a time."""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue

import msgspec

from asrun.ablate.containment import offline, shared_memory
from asrun.ablate.containment.copies import Copies
from asrun.ablate.messages import (
    GUARD_VARIABLE,
    HOST_VARIABLE,
    Containment,
    HostSite,
    Order,
    Start,
    TrialResult,
)
from asrun.ablate.running import host
from asrun.launcher.execute import BOOT
from asrun.recorder.spool import PART_VARIABLE
from asrun_verify.errors import CannotJudge

METHOD_VARIABLE = "ASRUN_CONTAIN"
_SETTLED = {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
_UNLESS_SET = {
    "PYTHONHASHSEED": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


class Host:
    """One host process, which runs one trial at a time."""

    def __init__(self, site: HostSite, command: list[str] | None) -> None:
        self._folder, self._numbers = Path(site.folder), itertools.count()
        self._folder.mkdir(parents=True)
        (self._folder / "site.json").write_bytes(msgspec.json.encode(site))
        environment, cwd = dict(os.environ), site.cwd
        if site.method == "copy":
            copies = Copies(site)
            environment = copies.environment() | {GUARD_VARIABLE: site.folder}
            if command:
                copies.fill()
                command, cwd = [command[0], *map(copies.path, command[1:])], copies.path(cwd)
        paths = [str(BOOT), *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
        environment = {name: value for name, value in environment.items() if not name.endswith(PART_VARIABLE)}
        own = {"PYTHONPATH": os.pathsep.join(paths), HOST_VARIABLE: str(self._folder / "site.json")}
        with open(self._folder / "errors", "wb") as errors:
            self._process = subprocess.Popen(
                command or [sys.executable, "-c", ""],
                cwd=cwd,
                env=_UNLESS_SET | environment | offline.ENVIRONMENT | _SETTLED | own,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                start_new_session=True,
            )

    def run(self, order: Order) -> TrialResult:
        assert self._process.stdin and self._process.stdout
        folder = self._folder / str(next(self._numbers))
        try:
            folder.mkdir()
            order = msgspec.structs.replace(order, folder=str(folder))
            (folder / "order.json").write_bytes(msgspec.json.encode(order))
            self._process.stdin.write(f"{folder.name}\n".encode())
            self._process.stdout.readline()
            return msgspec.json.decode((folder / "result.json").read_bytes(), type=TrialResult)
        except (OSError, ValueError):
            return TrialResult(1, error=f"the trial could not be started: {self._last_words()}")
        finally:
            host.remove(folder)

    def _last_words(self) -> str:
        with suppress(OSError, IndexError):
            return (self._folder / "errors").read_text(errors="replace").strip().splitlines()[-1]
        return "its host has ended"

    def dismiss(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def wait(self) -> None:
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:  # It is still importing.
            self._process.kill()
            self._process.wait()


class Hosts:
    """A pool with as many hosts as there are trials at once."""

    def __init__(self, scratch: Path, roots: list[str]) -> None:
        self.scratch, self._roots = scratch, roots
        self._all: list[Host] = []
        self._idle: SimpleQueue[Host] = SimpleQueue()
        self._numbers = itertools.count()
        self._warm: Start | None = None
        self._is_closed = self._shares_memory = False
        self.method: Containment = "copy" if os.environ.get(METHOD_VARIABLE) == "copy" else "view"

    def choose_method(self) -> None:
        """Fall back on copies if a view fails. It needs user namespaces, which containers may switch off."""
        if self.method == "view" and self.run_cold(Order(["touch", "asrun-trial"], None)).status != 0:
            self.method = "copy"

    def warm_up(self, start: Start | None) -> None:
        """Fork the trials from the command itself from now on, or with no `start`, stop doing so."""
        self._warm, self._idle = start, SimpleQueue()
        for each in self._all:
            each.dismiss()

    def run(self, order: Order) -> TrialResult:
        try:
            chosen = self._idle.get_nowait()
        except Empty:
            chosen = self._start(self._warm)
        result = self._run_on(chosen, order)
        self._idle.put(chosen)
        return result

    def run_cold(self, order: Order) -> TrialResult:
        """Run a trial that starts the command anew."""
        chosen = self._start(None)
        try:
            return self._run_on(chosen, order)
        finally:
            chosen.dismiss()

    def _run_on(self, chosen: Host, order: Order) -> TrialResult:
        """Run a trial, and again with named shared memory if it failed for want of that and may have it."""
        order = msgspec.structs.replace(order, shares_memory=self._shares_memory)
        result = chosen.run(order)
        if (
            self.method == "view"
            or order.shares_memory
            or not (result.status and shared_memory.was_needed(result.output))
        ):
            return result
        if not shared_memory.may_be_let_in(order.command):
            result.error = (
                "it needs named shared memory, and this machine allows no user namespace that would keep it "
                f"from your own files in {shared_memory.FOLDER}"
            )
            return result
        self._shares_memory = True
        return self._run_on(chosen, order)

    def _start(self, warm: Start | None) -> Host:
        if self._is_closed:
            raise CannotJudge("interrupted")
        site = HostSite(
            str(self.scratch / f"host{next(self._numbers):03}"), self.method, os.getcwd(), self._roots
        )
        if warm:
            site.imports, site.environment = warm.imports, warm.environment
        try:
            started = Host(site, warm.interpreter if warm else None)
        except RuntimeError as error:
            raise CannotJudge(str(error)) from None
        self._all.append(started)
        return started

    def close(self) -> None:
        self._is_closed = True
        for each in self._all:
            each.dismiss()
        for each in self._all:
            each.wait()


@contextmanager
def open_hosts(roots: list[str]) -> Iterator[Hosts]:
    scratch = Path(tempfile.mkdtemp(prefix="asrun-trials-")).resolve()
    hosts = Hosts(scratch, roots)
    try:
        hosts.choose_method()
        yield hosts
    finally:
        hosts.close()
        host.remove(scratch)
