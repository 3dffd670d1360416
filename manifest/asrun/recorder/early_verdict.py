"""Prints the faults of the first steps that no later step can clear, once, and stops the run under
`--fail-fast`."""

import os
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

from asrun.recorder.journal import Journal, warn
from asrun.recorder.spool import STOP, SpoolFolder, spool_folders_for
from asrun_verify.values.scrubbing import publishable

WATCHED_STEPS = 1000
_JUDGING = ("verify", "judging.early", "render")


@cache
def _inherited() -> SpoolFolder | None:
    return SpoolFolder.inherited()


@cache
def load() -> None:
    """Import the checks, which the first step pairs the settings with, and all that `judge` needs."""
    with suppress(Exception):
        for module in ("asrun.recorder.publishing", *(f"asrun_verify.{name}" for name in _JUDGING)):
            import_module(module)
        list(import_module("asrun_verify.checks").built_in())
        publishable("This compiles the patterns for credentials.")


def judge(log: Journal) -> None:
    """Under `--fail-fast`, a fault leaves the stop file for every rank and every node's launcher."""
    own = _inherited()
    if own and log.stamp.rank == 0 and _print_faults(own) and own.launcher.fail_fast:
        directory = own.launcher.directory or next(iter(own.directories().values()), None)
        for spool_folder in spool_folders_for(Path(directory), own) if directory else [own]:
            if spool_folder.launcher.exit_code is None and spool_folder.launcher.fail_fast:
                (spool_folder.path / STOP).touch()


def stop_if_told() -> None:
    own = _inherited()
    if own and own.launcher.fail_fast and os.path.exists(own.path / STOP):
        raise SystemExit("asrun: stopped by --fail-fast")


def _print_faults(spool_folder: SpoolFolder) -> bool:
    from asrun.recorder.launches import group
    from asrun.recorder.publishing import unpublished_launch
    from asrun_verify.judging.early import is_final
    from asrun_verify.render import escape_controls
    from asrun_verify.verify import early_faults

    launcher, launch = spool_folder.launcher, unpublished_launch(group([spool_folder])[-1])
    faults = early_faults(launch, launcher.policy, launcher.directory, launcher.working_directory)
    errors = [fault for fault in faults if is_final(fault, launch)]
    for finding in errors:
        warn(escape_controls(f"contradicted in the first steps: {finding.message} [{finding.code}]"))
    return bool(errors)
