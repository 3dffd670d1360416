"""Sorts the processes of a spool into launches.

Ranks share no id while they run: agreeing on one would take a lock or a collective. So each launcher
keeps its own spool folder, and the folders are joined here, by the rendezvous that their ranks share.
"""

from dataclasses import dataclass, field
from pathlib import Path

from asrun.recorder.spool import SpoolFolder
from asrun_verify.errors import Unreadable
from asrun_verify.record.evidence import LaunchRecord, Process

CLOCK_SKEW = 120.0
"""Seconds by which the clocks of two nodes may differ."""


@dataclass(eq=False)
class Spooled:
    """One evidence file in a spool."""

    spool_folder: SpoolFolder
    path: Path
    process: Process
    written: float


@dataclass(eq=False)
class LaunchGroup:
    """The processes of one launch. Its leaders are those that trained, one a rank."""

    leaders: list[Spooled]
    others: list[Spooled] = field(default_factory=list)
    id: str = ""

    @property
    def members(self) -> list[Spooled]:
        return self.leaders + self.others

    @property
    def first(self) -> Spooled:
        return min(self.leaders, key=lambda leader: leader.process.stamp.rank)

    @property
    def spool_folders(self) -> list[SpoolFolder]:
        return list({leader.spool_folder.path: leader.spool_folder for leader in self.leaders}.values())

    @property
    def record(self) -> LaunchRecord:
        world_size = max(leader.process.stamp.world_size for leader in self.leaders)
        return LaunchRecord([member.process for member in self.members], world_size)

    @property
    def directory(self) -> str | None:
        return self.first.spool_folder.directories().get(self.first.process.stamp.id)

    def admits(self, candidate: Spooled) -> bool:
        """Tell whether a process that trained is another rank of this launch."""
        stamp, own = candidate.process.stamp, self.leaders[0].process.stamp
        if stamp.rendezvous is None or any(
            leader.process.stamp.rank == stamp.rank for leader in self.leaders
        ):
            return False
        overlaps = stamp.started <= max(leader.written for leader in self.leaders) + CLOCK_SKEW
        same_launcher = candidate.spool_folder in self.spool_folders and stamp.world_size == own.world_size
        return same_launcher or (stamp.rendezvous == own.rendezvous and overlaps)


def read_spool_folder(spool_folder: SpoolFolder) -> list[Spooled]:
    found = []
    for path in spool_folder.journals():
        try:
            with open(path, "rb") as file:
                found.append(Spooled(spool_folder, path, Process(file), path.stat().st_mtime))
        except (Unreadable, OSError):
            continue  # Killed before its header, so it observed nothing.
    return sorted(found, key=_started)


def record_in(spool_folder: SpoolFolder) -> LaunchRecord:
    """Put together the evidence of all of a command's processes, whether or not they trained."""
    return LaunchRecord([each.process for each in read_spool_folder(spool_folder)])


def _started(spooled: Spooled) -> float:
    return spooled.process.stamp.started


def group(spool_folders: list[SpoolFolder]) -> list[LaunchGroup]:
    """Sort processes into launches, oldest first.

    A rank that trains again, restarted or with a second trainer, begins a new launch.
    """
    by_spool_folder = [read_spool_folder(spool_folder) for spool_folder in spool_folders]
    leaders = [leader for found in by_spool_folder for leader in _leaders(found)]
    groups: list[LaunchGroup] = []
    for leader in sorted(leaders, key=_started):
        if joined := next((other for other in reversed(groups) if other.admits(leader)), None):
            joined.leaders.append(leader)
        else:
            groups.append(LaunchGroup([leader]))
    led = set(leaders)
    for spooled in (spooled for found in by_spool_folder for spooled in found if spooled not in led):
        own = [other for other in groups if spooled.spool_folder in other.spool_folders]
        served = (
            other for other in own if max(leader.written for leader in other.leaders) >= _started(spooled)
        )
        next(served, own[-1]).others.append(spooled)
    for index, each in enumerate(groups):
        earlier = sum(other.first.spool_folder is each.first.spool_folder for other in groups[:index])
        each.id = each.first.spool_folder.path.name + (f".{earlier + 1}" if earlier else "")
    return groups


def _leaders(found: list[Spooled]) -> list[Spooled]:
    """Pick the processes that trained, or failing that the first of each rank."""
    if trained := [spooled for spooled in found if spooled.process.steps]:
        return trained
    ranks = {
        spooled.process.stamp.rank: spooled for spooled in reversed(found) if not spooled.process.stamp.worker
    }
    return list(ranks.values()) or found[:1]
