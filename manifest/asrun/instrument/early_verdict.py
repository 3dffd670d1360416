"""Prints the early faults that no later step can clear, and stops the run under `--fail-fast`."""

import os
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path

from asrun.recorder.journal import Journal
from asrun.recorder.spool import STOP, SpoolFolder, spool_folders_for
from asrun_verify.values.scrubbing import publishable

WATCHED_STEPS = 1000
"""For so many steps, a rank looks for the stop file that the first rank's verdict may leave."""


@cache
def load() -> None:
    """Import the checks, which the first step pairs the settings with, and all that judging needs."""
    with suppress(Exception):
        import_module("asrun.instrument.early_faults")
        list(import_module("asrun_verify.checks").built_in())
        publishable("This compiles the patterns for credentials.")


class EarlyVerdict:
    """Judges the first steps of one training."""

    @cached_property
    def _spool_folder(self) -> SpoolFolder | None:
        return SpoolFolder.inherited()

    @property
    def fails_fast(self) -> bool:
        return bool(self._spool_folder and self._spool_folder.launcher.fail_fast)

    def judge(self, log: Journal) -> None:
        """Print the faults. Under `--fail-fast`, leave the stop file for every rank and every launcher."""
        from asrun.instrument.early_faults import print_faults

        own = self._spool_folder
        if own and log.stamp.rank == 0 and print_faults(own) and self.fails_fast:
            directory = own.launcher.directory or next(iter(own.directories().values()), None)
            for spool_folder in spool_folders_for(Path(directory), own) if directory else [own]:
                if spool_folder.launcher.exit_code is None and spool_folder.launcher.fail_fast:
                    (spool_folder.path / STOP).touch()

    def stop_if_told(self) -> None:
        if self._spool_folder and self.fails_fast and os.path.exists(self._spool_folder.path / STOP):
            raise SystemExit("asrun: stopped by --fail-fast")
