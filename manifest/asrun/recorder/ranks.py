"""How ranks meet at the end with no collective: through the spool, and never for long."""

import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from asrun.recorder.atomic import write_whole
from asrun.recorder.launches import LaunchGroup
from asrun.recorder.publishing import launches_of
from asrun.recorder.spool import SpoolFolder
from asrun_verify.report import Report, cannot_judge

PATIENCE = 10.0
"""Seconds that rank 0 waits for the other ranks to finish writing."""
_REPORT = "report.json"


def _wait(done: Callable[[], bool], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.02
    while not done() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 2, 1.0)


def gather(directory: Path, spool_folder: SpoolFolder) -> list[LaunchGroup]:
    """The directory's launches, once every rank of the last one has caught up, or time has run out."""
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


def share(report: Report, launch: LaunchGroup) -> None:
    for spool_folder in launch.spool_folders:
        write_whole(spool_folder.path / _REPORT, msgspec.json.encode(report))


def await_report(directory: Path, spool_folder: SpoolFolder, since: float) -> Report:
    """For a rank other than 0. It waits for as long as hashing the directory could take."""
    path = spool_folder.path / _REPORT
    size = sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
    _wait(lambda: path.exists() and path.stat().st_mtime >= since, 3 * PATIENCE + size / 50e6)
    if not path.exists():
        return cannot_judge(str(directory), "rank 0 seals the run, and has not; call save() on rank 0", True)
    return msgspec.json.decode(path.read_bytes(), type=Report)
