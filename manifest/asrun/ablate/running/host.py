"""The process that trials are forked from.

A cold host is asrun's own, and each trial starts the command anew. A warm host is the command itself, held in
`sitecustomize` with its libraries imported: each trial returns from there, and Python runs the script.
"""

import gc
import importlib
import os
import shutil
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from asrun.ablate.containment.copies import Copies
from asrun.ablate.containment.view import View
from asrun.ablate.messages import HOST_VARIABLE, HostSite, Order
from asrun.ablate.running.supervisor import supervise


def serve(prepare: Callable[[str], None]) -> None:
    """Run a trial for each line on stdin, and exit at its end. Returns only in a warm trial's process."""
    site = msgspec.json.decode(Path(os.environ.pop(HOST_VARIABLE)).read_bytes(), type=HostSite)
    orders, answers = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    outside = os.open(os.path.dirname(site.folder), os.O_RDONLY)
    place = View(site) if site.method == "view" else Copies(site)
    if site.imports:
        _import(site, place, prepare)
    while name := os.read(orders, 4096).strip():
        if (supervisor := _fork()) == 0:
            os.close(answers)
            order = supervise(place, Path(site.folder, os.fsdecode(name)), orders, outside)
            if site.imports:
                return
            os.execvp(order.command[0], order.command)
        os.waitpid(supervisor, 0)
        with suppress(OSError):
            os.write(answers, b"\n")
    _clear(site, outside)
    os._exit(0)


def _fork() -> int:
    sys.stdout.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # A library's idle threads.
        return os.fork()


def _import(site: HostSite, place: View | Copies, prepare: Callable[[str], None]) -> None:
    """Import the libraries once for all trials, under the variables that the script will set."""
    folder = Path(site.folder, "imports")
    folder.mkdir()
    if isinstance(place, View):
        place.enter(Order([], None, folder=str(folder)))
    prepare(str(folder))
    before = dict(os.environ)
    os.environ.update(site.environment)
    arguments, sys.argv = sys.argv, sys.argv[:1]
    gc.disable()
    for name in site.imports:
        with suppress(Exception, SystemExit):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    sys.argv = arguments
    for name in site.environment.keys() - before.keys():
        os.environ.pop(name, None)
    os.environ.update({name: before[name] for name in site.environment.keys() & before.keys()})


def _clear(site: HostSite, outside: int) -> None:
    """Remove this host's folder, and the command's if it was the last, in case the command was killed."""
    os.fchdir(outside)
    remove(os.path.basename(site.folder))
    with suppress(OSError):
        if not any(entry.is_dir() for entry in os.scandir(".")):
            for name in os.listdir("."):
                os.remove(name)
            os.rmdir(os.path.join("..", os.path.basename(os.path.dirname(site.folder))))


def remove(folder: str | Path) -> None:
    """Remove a trial's folder, including the one that an overlay leaves and nobody may enter."""
    for inner in Path(folder).glob("**/layers/*.work/work"):
        with suppress(OSError):
            inner.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
