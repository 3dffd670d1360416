"""Sets a process of a trial up: its arguments, its seeds, and the hooks that count its steps."""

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
from asrun.ablate.trial import keys, seeds, variables
from asrun.ablate.trial.trace import Trace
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


def boot() -> Order:
    """Set this process up, from `sitecustomize`. In a host, it returns only in the process of a trial."""
    if HOST_VARIABLE in os.environ:
        from asrun.ablate.running.host import serve

        serve(prepare)
        stamps.forget_fork()
    pid, _, folder = os.environ[TRIAL_VARIABLE].partition(":")
    order = msgspec.json.decode(Path(folder, "order.json").read_bytes(), type=Order)
    prepare(folder)
    variables.watch(folder)
    if allowed := os.environ.get(GUARD_VARIABLE):
        Guard(allowed).install()
    _change_arguments(order)
    SESSION.watcher(command_line.line.CommandLine).begin()
    if order.config:
        requests.add_config(order.config)
    seeds.plant()
    program, arguments = msgspec.json.decode(os.environ[_PROGRAM_VARIABLE])
    SESSION.watcher(Trace).begin(order, program, arguments, is_first=int(pid) == os.getpid())
    atexit.register(_finish, os.getpid())
    if int(pid) == os.getpid():
        exits.watch()
        atexit.register(_leave_status, os.getpid(), Path(folder, EXITING))
    return order


def prepare(folder: str) -> None:
    """Attach the hooks, which comes before the libraries are imported, and so before a host forks."""
    if not SESSION.frameworks:
        imports.find_modules()
        SESSION.set_up(discover(frameworks), _probes)
        SESSION.attach([*command_line.PARSER_WATCHERS, loaders.Loaders, keys.TrialOptions])
        account.begin(folder)
        offline.install()
        for framework in SESSION.frameworks:
            framework.attach()
    ledger.begin(folder)


def _probes() -> "list[type[Probe]]":
    from asrun.ablate.trial.probe import TrialProbe

    return [TrialProbe]


def _change_arguments(order: Order) -> None:
    """Edit the command line inside the process, whichever launcher or shell script wrote it."""
    if "--multiprocessing-fork" in sys.argv and _PROGRAM_VARIABLE in os.environ:
        return
    arguments = sys.argv[1:]
    before = sys.orig_argv[: len(sys.orig_argv) - len(arguments)]
    program = os.path.basename(before[-1])
    for old, new in order.edits if program == order.program else ():
        places = (at for at in range(len(arguments), -1, -1) if arguments[at : at + len(old)] == old)
        if (at := next(places, None)) is not None:
            arguments[at : at + len(old)] = new
    sys.argv[1:], sys.orig_argv[:] = arguments, [*before, *arguments]
    os.environ[_PROGRAM_VARIABLE] = msgspec.json.encode([program, arguments]).decode()


def _leave_status(pid: int, path: Path) -> None:
    """Tell the supervisor that the program has ended, and whether it failed.

    The exit hooks of MPI, or of a library that was imported before the fork, may wait for ever.
    """
    if os.getpid() == pid:
        with suppress(OSError):
            path.write_text("failed" if exits.failure() else "")


def _finish(pid: int) -> None:
    if os.getpid() == pid and SESSION.latest:
        SESSION.settle()
        SESSION.watcher(Trace).end()
