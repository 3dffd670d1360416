"""Prints the faults of the first steps that no later step can clear, once, and stops the run under
`--fail-fast`."""

import os
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

from asrun.recorder.journal import Journal
from asrun.recorder.spool import STOP, SpoolFolder, spool_folders_for
from asrun_verify.values.scrubbing import publishable

WATCHED_STEPS = 1000


@cache
def _inherited() -> SpoolFolder | None:
    return SpoolFolder.inherited()


@cache
def load() -> None:
    """Import the checks, which the first step pairs the settings with, and all that `judge` needs."""
    with suppress(Exception):
        import_module("asrun.instrument.early_faults")
        list(import_module("asrun_verify.checks").built_in())
        publishable("This compiles the patterns for credentials.")


def judge(log: Journal) -> None:
    """Under `--fail-fast`, a fault leaves the stop file for every rank and every node's launcher."""
    from asrun.instrument.early_faults import print_faults

    own = _inherited()
    if own and log.stamp.rank == 0 and print_faults(own) and own.launcher.fail_fast:
        directory = own.launcher.directory or next(iter(own.directories().values()), None)
        for spool_folder in spool_folders_for(Path(directory), own) if directory else [own]:
            if spool_folder.launcher.exit_code is None and spool_folder.launcher.fail_fast:
                (spool_folder.path / STOP).touch()


def stop_if_told() -> None:
    own = _inherited()
    if own and own.launcher.fail_fast and os.path.exists(own.path / STOP):
        raise SystemExit("asrun: stopped by --fail-fast")
