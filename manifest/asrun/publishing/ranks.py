"""Lets ranks meet at the end with no collective: through the spool, and never for long."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from asrun.publishing.launches import LaunchGroup, read_spool_folder
from asrun.publishing.spooled_launches import launches_of
from asrun.recorder.atomic import write_whole
from asrun.recorder.journal import Journal
from asrun.recorder.spool import SpoolFolder
from asrun.recorder.stamps import is_alive
from asrun_verify.report import Report, cannot_judge
from asrun_verify.storage.tree import LocalTree

PATIENCE = 10.0
"""Seconds that rank 0 waits for the other ranks to finish writing."""
_REPORT = "report.json"
_CLOCK_TICK = 0.02
"""Seconds by which a file's time may lag behind Python's clock."""


def _wait(done: Callable[[], bool], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.02
    while not done() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 2, 1.0)


def gather(directory: Path, spool_folder: SpoolFolder) -> list[LaunchGroup]:
    """List the directory's launches, once every rank of the last one has caught up or time has run out."""
    groups: list[LaunchGroup] = []

    def caught_up() -> bool:
        groups[:] = launches_of(directory, spool_folder)
        return not groups or _is_complete(groups[-1], spool_folder)

    _wait(caught_up, PATIENCE)
    return groups


def _is_complete(launch: LaunchGroup, own: SpoolFolder) -> bool:
    record, steps = launch.record, len(launch.first.process.steps)
    if record.world_size == 1:
        return True
    if own.launcher.exit_code is not None:
        exited = all(
            spool_folder.launcher.exit_code is not None or not spool_folder.launcher.wraps
            for spool_folder in launch.spool_folders
        )
        return bool(own.launcher.exit_code) or (exited and not record.missing_ranks())
    done = (leader.process.ended or 0 < steps <= len(leader.process.steps) for leader in launch.leaders)
    return not record.missing_ranks() and all(done)


def are_others_training(spool_folder: SpoolFolder) -> bool:
    """Tell whether another process of the command has taken steps, and is still alive and recording."""
    others = (
        each.process for each in read_spool_folder(spool_folder) if each.process.stamp.pid != os.getpid()
    )
    return any(each.steps and each.ended is None and is_alive(each.stamp) for each in others)


def wait_for_the_others(spool_folder: SpoolFolder) -> None:
    _wait(lambda: not are_others_training(spool_folder), PATIENCE)


class _Shared(msgspec.Struct):
    """The report of one save, as rank 0 leaves it for the other ranks."""

    report: Report
    steps: dict[str, int]
    """The last step of each process when the run was sealed."""
    id: str


def share(report: Report, launch: LaunchGroup) -> None:
    """Leave the report of a save in the spool folder of every node."""
    steps = {each.process.stamp.id: max(each.process.steps.numbers, default=0) for each in launch.leaders}
    data = msgspec.json.encode(_Shared(report, steps, os.urandom(8).hex()))
    for spool_folder in launch.spool_folders:
        write_whole(spool_folder.path / _REPORT, data)


class ReportsOfRankZero:
    """Gives a rank other than 0 the report of each save."""

    def __init__(self, directory: Path, spool_folder: SpoolFolder) -> None:
        self._directory, self._path = directory, spool_folder.path / _REPORT
        self._returned: str | None = None

    def wait(self, log: Journal, since: float) -> Report:
        """Wait for this save's report, for as long as hashing the directory could take."""
        size = sum(LocalTree(self._directory).sizes.values()) if self._directory.is_dir() else 0
        _wait(lambda: self._of_this_save(log, since) is not None, 3 * PATIENCE + size / 50e6)
        if (shared := self._of_this_save(log, since)) is None:
            reason = "rank 0 seals the run, and has not; call save() on rank 0"
            return cannot_judge(str(self._directory), reason, True)
        self._returned = shared.id
        return shared.report

    def _of_this_save(self, log: Journal, since: float) -> _Shared | None:
        """Return the shared report if it is of this save.

        Rank 0 does not wait for a rank that has taken all of its steps, so it may have sealed already.
        """
        if not self._path.exists():
            return None
        shared = msgspec.json.decode(self._path.read_bytes(), type=_Shared)
        has_all_steps = 0 < log.steps_done == shared.steps.get(log.stamp.id)
        is_current = has_all_steps or self._path.stat().st_mtime >= since - _CLOCK_TICK
        return shared if is_current and shared.id != self._returned else None
