"""Tells whether a launch is still going, from its processes and the time of its last step."""

import os
import time
from pathlib import Path
from typing import Literal

import msgspec

from asrun.publishing.launches import group
from asrun.recorder.spool import SpoolFolder, spool_folders_for
from asrun.recorder.stamps import is_alive
from asrun_schema.evidence import Stamp
from asrun_schema.manifest import Manifest
from asrun_verify.errors import CannotJudge
from asrun_verify.record.evidence import Process
from asrun_verify.record.launches import read_launches, read_manifest
from asrun_verify.storage.tree import LocalTree
from asrun_verify.values.wording import listed

PATIENCE, SLOW_STEPS = 600.0, 10
"""A launch has stalled after this many seconds with no step, or this many of its slowest steps."""


class Status(msgspec.Struct):
    """The answer of `manifest status`."""

    state: Literal["running", "stalled", "dead", "finished"]
    detail: str
    launch: str | None = None
    step: int | None = None
    idle: float | None = None
    """Seconds since the last step, or since the start when there has been none."""


class _Launch(msgspec.Struct):
    """A launch as far as its status goes, whether it is in a spool or published."""

    id: str
    started: float
    processes: list[Process]
    wrapper: Stamp | None = None
    exit_code: int | None = None

    @property
    def step(self) -> int | None:
        return max((process.steps.numbers[-1] for process in self.processes if process.steps), default=None)

    @property
    def active(self) -> float:
        """The time of its last step, or else of its start."""
        return max([self.started, *(p.stamp.started + p.steps.last_at for p in self.processes)])


def status_of(directory: str, stall: float | None = None) -> Status:
    """Give the status of the directory's latest launch. Raises `CannotJudge` if none is known."""
    found = read_manifest(LocalTree(directory)) if os.path.isdir(directory) else None
    manifest = found[0] if found else None
    launch = _spooled(Path(directory).resolve())
    seal = manifest.seal if manifest else None
    if manifest and manifest.launches:
        newer = manifest.launches[-1].identity.started > launch.active if launch else True
        # A step's time is rounded, so one that ended just before the seal may seem to follow it.
        if newer or (launch and seal and seal.sealed > launch.active - 0.01):
            launch = _published(manifest, directory)
            if seal and not launch.exit_code:
                return Status(
                    "finished", f"sealed {_span(time.time() - seal.sealed)} ago", launch.id, launch.step
                )
    if launch is None:
        raise CannotJudge(
            f"{directory}: no recorded launch writes here; if it was given an ASRUN_SPOOL, set the same one"
        )
    return _state(launch, stall)


def _spooled(directory: Path) -> _Launch | None:
    spool_folders = spool_folders_for(directory)
    groups = group(spool_folders)
    for spool_folder in reversed(spool_folders):
        own = [each for each in groups if spool_folder in each.spool_folders]
        processes = [leader.process for leader in own[-1].leaders] if own else []
        launch = _of_spool_folder(spool_folder, own[-1].id if own else spool_folder.path.name, processes)
        if launch.step or launch.exit_code != 0:  # Else it was `--help`, or an evaluation.
            return launch
    return None


def _of_spool_folder(spool_folder: SpoolFolder, name: str, processes: list[Process]) -> _Launch:
    launcher = spool_folder.launcher
    wrapper = launcher.stamp if launcher.wraps or not processes else None
    return _Launch(name, launcher.identity.started, processes, wrapper, launcher.exit_code)


def _published(manifest: Manifest, directory: str) -> _Launch:
    launch, record = read_launches(manifest, LocalTree(directory)).records[-1]
    ranks = [process for process in record.processes if not process.stamp.worker]
    processes = [process for process in record.processes if process.steps] or ranks
    return _Launch(launch.id, launch.identity.started, processes, exit_code=launch.exit_code)


def _state(launch: _Launch, stall: float | None) -> Status:
    idle = max(0.0, time.time() - launch.active)
    since = f"step {launch.step:,} ended" if launch.step else "no step yet; it started"
    progress = f"{since} {_span(idle)} ago"
    state: Literal["running", "stalled", "dead", "finished"]
    if launch.exit_code is not None:
        state, why = "dead" if launch.exit_code else "finished", f"it ended with status {launch.exit_code}"
    elif why := _death(launch):
        state = "dead"
    else:
        slowest = max((max(process.steps.seconds, default=0) for process in launch.processes), default=0)
        state = "stalled" if idle > (stall or max(PATIENCE, SLOW_STEPS * slowest)) else "running"
        stamps = [*(process.stamp for process in launch.processes), *filter(None, [launch.wrapper])]
        alive = next((stamp for stamp in stamps if is_alive(stamp)), None)
        why = f"process {alive.pid} is alive" if alive else "its processes cannot be seen from this machine"
    return Status(state, f"{why}; {progress}", launch.id, launch.step, round(idle, 2))


def _death(launch: _Launch) -> str:
    """Say how the launch died, or return an empty text if it has not.

    A rank that is gone while others go on has died, unless it said that it was done.
    """
    gone = [process for process in launch.processes if is_alive(process.stamp) is False]
    if len(gone) < len(launch.processes):
        lost = [str(process.stamp.rank) for process in gone if process.ended is None]
        return f"rank {listed(lost)} is gone" if lost else ""
    if launch.wrapper and is_alive(launch.wrapper) is not False:
        return ""
    stamp = gone[0].stamp if gone else launch.wrapper
    return f"process {stamp.pid} is gone, and sealed nothing" if stamp else "it left no evidence"


def _span(seconds: float) -> str:
    size, unit = next(
        ((n, u) for n, u in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= 2 * n), (1, "s")
    )
    return f"{max(0.0, seconds) / size:.0f} {unit}"
