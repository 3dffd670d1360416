"""Sets a process of a trial up: its words, its seeds, and the hooks that count its steps."""

import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from asrun import frameworks
from asrun.ablate.containment import offline
from asrun.ablate.containment.guard import Guard
from asrun.ablate.messages import EXITING, GUARD_VARIABLE, HOST_VARIABLE, Order
from asrun.ablate.trial import keys, seeds
from asrun.ablate.trial.trace import TRACE
from asrun.capture import command_line, requests
from asrun.capture.reads import account, ledger
from asrun.instrument.registry import discover
from asrun.instrument.session import SESSION
from asrun.probes.data import loaders
from asrun.recorder import exits, imports, stamps
from asrun.recorder.spool import TRIAL_VARIABLE

if TYPE_CHECKING:
    from asrun.instrument.probe import Probe

_PROGRAM_VARIABLE = "ASRUN_TRIAL_PROGRAM"


def boot() -> None:
    """From `sitecustomize`. In a host, it returns only in the process of a trial."""
    if HOST_VARIABLE in os.environ:
        from asrun.ablate.running.host import serve

        serve(prepare)
        stamps.forget_fork()
    pid, _, folder = os.environ[TRIAL_VARIABLE].partition(":")
    order = msgspec.json.decode(Path(folder, "order.json").read_bytes(), type=Order)
    prepare(folder)
    if allowed := os.environ.get(GUARD_VARIABLE):
        Guard(allowed).install()
    _change_words(order)
    command_line.line.LINE.begin()
    if order.config:
        requests.add_config(order.config)
    seeds.plant()
    program, words = msgspec.json.decode(os.environ[_PROGRAM_VARIABLE])
    TRACE.begin(order, program, words, is_first=int(pid) == os.getpid())
    atexit.register(_finish, os.getpid())
    if int(pid) == os.getpid():
        exits.watch()
        atexit.register(_leave_status, os.getpid(), Path(folder, EXITING))


def prepare(folder: str) -> None:
    """All that may come before the libraries are imported, and so before a host forks."""
    if not SESSION.frameworks:
        imports.find_modules()
        SESSION.set_up(discover(frameworks), _probes)
        for hook in (*command_line.PARSERS, *loaders.HOOKS, *keys.HOOKS):
            hook.attach()
        account.begin(folder)
        offline.install()
        for framework in SESSION.frameworks:
            framework.attach()
    ledger.begin(folder)


def _probes() -> "list[type[Probe]]":
    from asrun.ablate.trial.probe import TrialProbe

    return [TrialProbe]


def _change_words(order: Order) -> None:
    """Inside the process, so that it does not matter which launcher or shell script wrote them."""
    if "--multiprocessing-fork" in sys.argv and _PROGRAM_VARIABLE in os.environ:
        return
    words = sys.argv[1:]
    before = sys.orig_argv[: len(sys.orig_argv) - len(words)]
    program = os.path.basename(before[-1])
    for old, new in order.words if program == order.program else ():
        places = (at for at in range(len(words), -1, -1) if words[at : at + len(old)] == old)
        if (at := next(places, None)) is not None:
            words[at : at + len(old)] = new
    sys.argv[1:], sys.orig_argv[:] = words, [*before, *words]
    os.environ[_PROGRAM_VARIABLE] = msgspec.json.encode([program, words]).decode()


def _leave_status(pid: int, path: Path) -> None:
    """The exit hooks of MPI, or of a library that was imported before the fork, may wait for ever."""
    if os.getpid() == pid:
        with suppress(OSError):
            path.write_text("failed" if exits.failure() else "")


def _finish(pid: int) -> None:
    if os.getpid() == pid and SESSION.latest:
        SESSION.settle()
        TRACE.end()
