"""Defines what passes between a training and its trackers: which run it logs to, and what goes there."""

import sys
from pathlib import Path

import msgspec

from asrun.recorder.spool import SpoolFolder
from asrun.recorder.stamps import rank_and_world_size
from asrun_schema.manifest import MANIFEST_PATH
from asrun_verify.record.file_roles import role_of

_TRACKED = "tracked"


class TrackedRun(msgspec.Struct):
    """Names one run of a tracker. It lies in the spool, so it holds no credential."""

    tracker: str
    python: str
    """The interpreter that logged to it, and so has the tracker's client."""
    address: dict[str, str]
    rank: int


class Verdict(msgspec.Struct):
    """Holds a command's verdict in the forms that trackers take."""

    texts: dict[str, str]
    numbers: dict[str, int]
    html: str
    markdown: str


def note(tracker: str, **address: str) -> None:
    """Note in the spool that this process logs to a run."""
    if spool_folder := SpoolFolder.inherited():
        spool_folder.append(_TRACKED, TrackedRun(tracker, sys.executable, address, rank_and_world_size()[0]))


def noted(spool_folder: SpoolFolder) -> list[TrackedRun]:
    """List the runs that a command logged to. Of each tracker's, those of the lowest rank count."""
    runs = [msgspec.json.decode(line, type=TrackedRun) for line in spool_folder.lines(_TRACKED)]
    return [
        run for run in runs if all(run.rank <= other.rank for other in runs if other.tracker == run.tracker)
    ]


def recorded_folders_around(path: Path) -> list[Path]:
    """List the folders with a record that are this path or hold it, the outermost last."""
    return [folder for folder in (path, *path.parents) if (folder / MANIFEST_PATH).exists()]


def require_unsealed(path: Path, only_grows: bool = False) -> None:
    """Raise `ValueError` if writing to this file would fail the folder that it lies in."""
    for folder in recorded_folders_around(path):
        if not only_grows or role_of(path.relative_to(folder).as_posix()) != "log":
            raise ValueError(
                f"{path.name} is sealed with {folder.name}; keep the tracker's files outside that"
            )
