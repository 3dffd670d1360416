"""Finds a training whose record has not reached its directory, because it is still running or was killed."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asrun.publishing import set_aside
from asrun.recorder.spool import SpoolFolder, spool_folders_for, within_reach
from asrun_schema.manifest import MANIFEST_PATH
from asrun_verify.storage.tree import LocalTree

_COARSEST_CLOCK = 2.0


def has_unpublished_record(directory: Path) -> bool:
    """Tell whether a resolved directory has no record, while a spool holds the one of what lies there."""
    if not directory.is_dir() or (directory / MANIFEST_PATH).exists():
        return False
    trained = (each for each in spool_folders_for(directory) if each.has_trained())
    return bool(set_aside.place_of(directory)) or any(_wrote_there(each, directory) for each in trained)


def _wrote_there(spool_folder: SpoolFolder, directory: Path) -> bool:
    """Tell whether the directory's files may be this command's.

    They are not if every one is newer than its last row, as after a wipe and an unrecorded run.
    """
    with suppress(OSError):
        ended = max(path.stat().st_mtime for path in spool_folder.path.iterdir()) + _COARSEST_CLOCK
        times = [(directory / path).stat().st_mtime for path in LocalTree(directory).sizes]
        return min(times, default=0) <= ended
    return False


def unpublished_directories(near: Path, own: SpoolFolder) -> Iterator[Path]:
    """List the directories with such a record, among those of other commands that ran near a path."""
    named = (
        name
        for each in within_reach(near)
        if each.path != own.path
        for name in (each.launcher.directory, *each.directories().values(), *(s.folder for s in each.saves()))
    )
    return filter(has_unpublished_record, map(Path, dict.fromkeys(filter(None, named))))
