"""Keeps an earlier launch's record out of the output folder while the next launch runs.

A script that resumes from the last name in its folder, or that prunes the folder, would otherwise find
`provenance/` among its checkpoints. The record is renamed into a spool on the same file system, so a kill
at any moment leaves each of its files in one place or the other.
"""

import os
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import msgspec

from asrun.publishing.own_files import manifest_in, sort_files
from asrun.publishing.programs import program_of
from asrun.recorder.atomic import write_whole
from asrun.recorder.spool import SpoolFolder, remove_if_empty, spools_near, spools_to_write, within_reach
from asrun.recorder.stamps import opaque
from asrun_schema.manifest import MANIFEST_PATH, PROVENANCE

_ASIDE = "aside"


def _name(directory: Path) -> str:
    return f"{_ASIDE}-{opaque(str(directory))}"


def set_aside(directory: Path, spool_folder: SpoolFolder) -> None:
    """Move the record out of a resolved directory. Files that the user keeps in `provenance/` stay."""
    provenance = directory / PROVENANCE
    own, users = sort_files(provenance)
    if not own or provenance.is_symlink() or _holds_a_manifest(place_of(directory)):
        return
    spool_folder.append(_ASIDE, str(directory))
    for spool in spools_to_write(str(directory)):
        place = spool / _name(directory)
        try:
            write_whole(place / ".gitignore", b"*\n")
            for path in own if users else [provenance]:
                _move(path, place / path.relative_to(directory))
        except OSError:  # It is on another file system, or another rank has moved the record.
            _tidy(place)
        else:
            return


def _move(source: Path, target: Path) -> None:
    """Rename a file or a folder, and remove the folders inside `provenance/` that this leaves empty."""
    target.parent.mkdir(parents=True, exist_ok=True)
    os.rename(source, target)
    inner = takewhile(lambda folder: folder.name != PROVENANCE, source.parents)
    with suppress(OSError):
        for folder in () if source.name == PROVENANCE else inner:
            folder.rmdir()


def _holds_a_manifest(folder: Path | None) -> bool:
    return folder is not None and (folder / MANIFEST_PATH).exists()


def before_a_launch(spool_folder: SpoolFolder) -> None:
    """Move the records that the command may find before any Python process of it can be watched.

    Those are the records of a launch that was stopped, in the directory that is named or wherever the same
    command saved. Under a shell script, they are also the named directory's sealed ones.
    """
    launcher = spool_folder.launcher
    command, here = launcher.identity.command, Path.cwd()
    named = [Path(launcher.directory)] if launcher.directory else []
    with suppress(OSError):
        again = (each for each in within_reach(here) if each.launcher.identity.command == command)
        stopped = [e for e in again if e.launcher.exit_code and e.launcher.working_directory == str(here)]
        saved = [
            Path(name)
            for e in stopped
            for name in (*e.directories().values(), *(s.folder for s in e.saves()))
        ]
        program = program_of(command)
        for directory in dict.fromkeys([*named, *saved]):
            if (manifest := manifest_in(directory / PROVENANCE)) is None:
                continue
            is_its_own = any(program_of(each.identity.command) == program for each in manifest.launches[-1:])
            if manifest.seal is None or (directory in named and is_its_own and program[0].endswith(".sh")):
                set_aside(directory, spool_folder)


def place_of(directory: Path) -> Path | None:
    """Find the folder that holds the directory's `provenance/`, if that is set aside."""
    places = (spool / _name(directory) for spool in spools_near(directory))
    return next((place for place in places if os.path.isdir(place / PROVENANCE)), None)


def put_back(directory: Path) -> bool:
    """Give the directory its record back. Returns False if none is set aside, or if it has to stay there."""
    place = place_of(directory)
    if place is None or not directory.is_dir() or (_holds_a_manifest(place) and _holds_a_manifest(directory)):
        return False
    files = [path for path in (place / PROVENANCE).rglob("*") if path.is_file()]
    files.sort(key=lambda path: path == place / MANIFEST_PATH)
    for path in files if (directory / PROVENANCE).exists() else [place / PROVENANCE]:
        _move(path, directory / path.relative_to(place))
    _tidy(place)
    return True


def directories_of(spool_folder: SpoolFolder) -> list[Path]:
    """List the directories whose records this command has set aside, and that have not got them back."""
    named = (Path(msgspec.json.decode(line)) for line in spool_folder.lines(_ASIDE))
    return [directory for directory in named if place_of(directory)]


def _tidy(place: Path) -> None:
    """Remove a place that holds no file of a record. Only empty folders go, whatever another rank does."""
    with suppress(OSError):
        for folder, _, _ in os.walk(place / PROVENANCE, topdown=False):
            os.rmdir(folder)
        (place / ".gitignore").unlink()
        place.rmdir()
        remove_if_empty(place.parent)
