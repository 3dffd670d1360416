"""Keeps an earlier launch's record out of the output folder while the next launch runs.

A script that resumes from the last name in its folder, or that prunes the folder, would otherwise find
`provenance/` among its checkpoints. The record is renamed into a spool on the same file system, so a kill
at any moment leaves all of it in one place or the other.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from asrun.recorder.atomic import write_whole
from asrun.recorder.own_files import is_wholly_asruns, manifest_in
from asrun.recorder.spool import SpoolFolder, remove_if_empty, spools_near, spools_to_write
from asrun.recorder.stamps import opaque
from asrun_schema.manifest import MANIFEST_PATH, PROVENANCE

_ASIDE = "aside"


def _name(directory: Path) -> str:
    return f"{_ASIDE}-{opaque(str(directory))}"


def set_aside(directory: Path, spool_folder: SpoolFolder) -> None:
    """Move the record out of a resolved directory, unless the user keeps files in `provenance/` too."""
    provenance = directory / PROVENANCE
    if provenance.is_symlink() or not is_wholly_asruns(provenance) or place_of(directory):
        return
    spool_folder.append(_ASIDE, str(directory))
    for spool in spools_to_write(str(directory)):
        place = spool / _name(directory)
        try:
            write_whole(place / ".gitignore", b"*\n")
            os.rename(provenance, place / PROVENANCE)
        except OSError:  # It is on another file system, or another rank has moved the record.
            _tidy(place)
        else:
            return


def set_aside_if_unsealed(directory: Path, spool_folder: SpoolFolder) -> None:
    """Move the record of a launch that failed or was stopped, which the next one is about to resume."""
    with suppress(OSError):
        if (manifest := manifest_in(directory / PROVENANCE)) and manifest.seal is None:
            set_aside(directory, spool_folder)


def place_of(directory: Path) -> Path | None:
    """Find the folder that holds the directory's `provenance/`, if that is set aside."""
    places = (spool / _name(directory) for spool in spools_near(directory))
    return next((place for place in places if os.path.isfile(place / MANIFEST_PATH)), None)


def put_back(directory: Path) -> bool:
    """Return the directory's record to it. False if none is set aside, or if it has to stay there."""
    place = place_of(directory)
    if place is None or not directory.is_dir() or (directory / MANIFEST_PATH).exists():
        return False
    if (directory / PROVENANCE).exists():  # The script has made a folder of that name meanwhile.
        for path in sorted((place / PROVENANCE).rglob("*"), key=lambda path: path == place / MANIFEST_PATH):
            if path.is_file() and not (target := directory / path.relative_to(place)).exists():
                os.renames(path, target)
    else:
        os.rename(place / PROVENANCE, directory / PROVENANCE)
    _tidy(place)
    return True


def directories_of(spool_folder: SpoolFolder) -> list[Path]:
    """List the directories whose records this command has set aside, and that have not got them back."""
    named = (Path(msgspec.json.decode(line)) for line in spool_folder.lines(_ASIDE))
    return [directory for directory in named if place_of(directory)]


def _tidy(place: Path) -> None:
    with suppress(OSError):
        if not (place / PROVENANCE).exists():
            (place / ".gitignore").unlink()
            place.rmdir()
            remove_if_empty(place.parent)
