"""Prints a fault as soon as no later step can clear it, and stops the run under `--fail-fast`."""

import os
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from time import monotonic

from asrun.instrument.evidence import emit
from asrun.recorder.garbage import without_collections
from asrun.recorder.journal import Journal, warn
from asrun.recorder.spool import STOP, SpoolFolder, spool_folders_for
from asrun_schema.probe_evidence.deaths import Stopped
from asrun_verify.values.scrubbing import publishable

_SHARE_OF_THE_TIME = 0.002
"""Judging reads all of the evidence so far, so it happens less often as that grows."""
_MORE_TO_FAIL_FAST = 1.0
"""The seconds that judging may take beyond its share, if a fault would stop the run."""
_GROWTH = 1.2
"""Those seconds are spent only when the training has grown by this factor, so that they last."""
_LONGEST_PAUSE = 20.0
"""The other ranks wait while the first one judges, and must not come near a collective's timeout."""


@cache
def load() -> None:
    """Import the checks, which the first step pairs the settings with, and all that judging needs."""
    with suppress(Exception):
        import_module("asrun.instrument.early_faults")
        list(import_module("asrun_verify.checks").built_in())
        publishable("This compiles the patterns for credentials.")


class EarlyVerdict:
    """Judges one training after its first steps, and again as often as its share of the time allows."""

    def __init__(self, log: Journal) -> None:
        self._log = log
        self._steps_judged = 0
        self._printed: set[tuple[str, str | None]] = set()
        self._began = monotonic()
        self._seconds = 0.0
        """The time that all judging has taken."""
        self._has_given_up = False

    @cached_property
    def _spool_folder(self) -> SpoolFolder | None:
        return SpoolFolder.inherited()

    @property
    def fails_fast(self) -> bool:
        return bool(self._spool_folder and self._spool_folder.launcher.fail_fast)

    def is_due(self, steps: int) -> bool:
        """Tell whether this rank is the one that judges, and has time to. It has for the first steps."""
        if self._has_given_up or self._log.stamp.rank != 0 or not self._spool_folder:
            return False
        has_grown = steps >= _GROWTH * self._steps_judged
        more = _MORE_TO_FAIL_FAST if self.fails_fast and has_grown else 0
        return self._seconds <= _SHARE_OF_THE_TIME * (monotonic() - self._began) + more

    def judge(self, steps: int) -> None:
        """Print each new fault. Under `--fail-fast`, leave the stop file for every rank and launcher."""
        from asrun.instrument.early_faults import final_faults
        from asrun_verify.render import escape_controls

        if not (own := self._spool_folder):
            return
        began, self._has_given_up = monotonic(), True  # If judging raises, it is not tried again.
        with without_collections():
            faults = [each for each in final_faults(own) if (each.code, each.field) not in self._printed]
        seconds = monotonic() - began
        self._seconds, self._has_given_up = self._seconds + seconds, seconds > _LONGEST_PAUSE
        when = f"after step {self._log.steps_done:,}" if self._steps_judged else "in the first steps"
        self._steps_judged = steps
        for fault in faults:
            self._printed.add((fault.code, fault.field))
            warn(escape_controls(f"contradicted {when}: {fault.message} [{fault.code}]"))
        if faults and self.fails_fast:
            emit(Stopped(self._log.steps_done, [fault.code for fault in faults]))
            _tell_all_to_stop(own)
        elif self._has_given_up:
            warn(f"judging took {seconds:.0f} s, so this training is next judged when it has ended")

    def stop_if_told(self) -> None:
        if self._spool_folder and self.fails_fast and os.path.exists(self._spool_folder.path / STOP):
            raise SystemExit("asrun: stopped by --fail-fast")


def _tell_all_to_stop(own: SpoolFolder) -> None:
    directory = own.launcher.directory or next(iter(own.directories().values()), None)
    for spool_folder in spool_folders_for(Path(directory), own) if directory else [own]:
        if spool_folder.launcher.exit_code is None and spool_folder.launcher.fail_fast:
            (spool_folder.path / STOP).touch()
