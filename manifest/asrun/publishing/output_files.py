"""Tells the weights files that a launch wrote from those that were there before its command."""

from contextlib import suppress
from pathlib import Path

from asrun.publishing.destination import Destination
from asrun.publishing.launches import LaunchGroup
from asrun.recorder.stamps import opaque
from asrun_schema.probe_evidence.weights import OutputFiles, SaveCall
from asrun_verify.artifacts.saved_models import may_hold_weights
from asrun_verify.record.evidence import LaunchRecord
from asrun_verify.storage.tree import LocalTree
from asrun_verify.values.scrubbing import publishable

_COARSEST_CLOCK = 2.0
"""Seconds by which some file systems round a file's time."""


def place_of(path: Path) -> str:
    """Name a path in a way that can be published, and compared later."""
    return opaque(str(path.resolve()))


def output_files(destination: Destination, launch: LaunchGroup, record: LaunchRecord) -> OutputFiles:
    places = {one.value.get("place") for one in record.seen.get(SaveCall.name, [])}
    began = launch.first.spool_folder.launcher.identity.started - _COARSEST_CLOCK
    directory = destination.directory
    others = [publishable(str(folder)).removeprefix("./") for folder in destination.others]
    found = OutputFiles(other_folders=others, is_a_part=destination.is_a_part)
    paths = LocalTree(directory).sizes if directory.is_dir() else ()
    found.older += filter(may_hold_weights, destination.earlier)
    for path in (each for each in paths if may_hold_weights(each) and each not in destination.earlier):
        with suppress(OSError):  # A checkpoint may be rotated away meanwhile.
            if place_of(directory / path) in places:
                found.written.append(path)
            elif (directory / path).stat().st_mtime < began:
                found.older.append(path)
    return found
