"""Finds the launches in the spools that a directory's record is to be made of."""

from pathlib import Path

from asrun.publishing.launches import LaunchGroup, group
from asrun.publishing.resumes import may_continue
from asrun.recorder import file_records
from asrun.recorder.file_records import OpenedFile
from asrun.recorder.spool import SpoolFolder, spool_folders_for, within_reach
from asrun.recorder.stamps import is_alive


def launches_of(directory: Path, spool_folder: SpoolFolder | None) -> list[LaunchGroup]:
    """List the spooled launches about a directory, up to the last one that `spool_folder` led."""
    folders = spool_folders_for(directory, spool_folder)
    groups = [each for each in group(folders) if _matters(each)]
    here = [each for each in groups if Path(each.directory or directory).is_relative_to(directory)]
    # A launcher that was given this directory counts even if its trainings all wrote elsewhere.
    served = [each.first.spool_folder for each in here]
    groups = [each for each in groups if each in here or each.first.spool_folder not in served]
    while spool_folder and groups and spool_folder not in groups[-1].spool_folders:
        groups.pop()
    return _with_the_resumed(groups, directory)


def _with_the_resumed(groups: list[LaunchGroup], directory: Path) -> list[LaunchGroup]:
    """Add each stopped launch whose checkpoint one of these read and resumed from, wherever that lay."""
    for resumed in groups:  # The list grows, since such a launch may have resumed another.
        opened = file_records.read(OpenedFile, resumed.first.spool_folder)
        read = {Path(each.path).resolve().parent for each in opened if not each.written}
        known = {folder.path for each in groups for folder in each.spool_folders}
        for other in within_reach(directory) if read else ():
            is_earlier = other.launcher.identity.started < resumed.first.process.stamp.started
            if other.path in known or not is_earlier:
                continue
            has_stopped = other.launcher.exit_code or not is_alive(other.launcher.stamp)
            if has_stopped and not read.isdisjoint(Path(save.folder) for save in other.saves()):
                nodes = spool_folders_for(Path(next(iter(other.directories().values()), directory)), other)
                own = [each for each in group(nodes) if other in each.spool_folders and _matters(each)]
                groups += own if any(may_continue(resumed, each) for each in own) else []
    return sorted(groups, key=lambda each: each.first.process.stamp.started)


def _matters(each: LaunchGroup) -> bool:
    """Tell whether a launch may have made weights. A wrapped one with no step, as for --help, made none."""
    return not each.first.spool_folder.launcher.wraps or bool(each.first.process.steps)
