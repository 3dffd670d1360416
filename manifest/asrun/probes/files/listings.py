"""Sets an earlier record aside before the script lists the output folder, or starts a program that may."""

import os
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from asrun.capture.command_line import words
from asrun.instrument import file_events
from asrun.instrument.patch import package_of
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.publishing import set_aside
from asrun.publishing.own_files import manifest_in
from asrun.publishing.programs import program_of
from asrun.recorder.spool import SpoolFolder
from asrun.recorder.user_code import OWN_PACKAGES, is_users_file
from asrun_schema.manifest import MANIFEST_PATH, PROVENANCE
from asrun_schema.probe_evidence.base import FILES

_LISTING_FOR_OTHERS = ("os", "glob", "pathlib", "genericpath", "posixpath")


class Listings(Watcher):
    """Listens to file events, and not to the file log, because it must act before the script looks."""

    def hooks(self) -> Sequence[Hook]:
        return [Hook("sys", _install, [FILES])]


def _install(_module: object) -> None:
    file_events.listen(_before_listing, "list")
    file_events.listen(_before_running, "run")
    file_events.listen(_before_taking, "rename", "take_folder")


def _before_listing(_event: file_events.Event, args: tuple[Any, ...], frame: FrameType | None) -> None:
    """Set a folder's record aside if the command trains into that folder, or makes it again."""
    if not os.path.isfile(os.path.join(os.fsdecode(args[0]), MANIFEST_PATH)):
        return
    callers = (each for each, _ in traceback.walk_stack(frame) if package_of(each) not in _LISTING_FOR_OTHERS)
    caller, spool_folder = next(callers, None), SpoolFolder.inherited()
    # What `shutil` copies, packs or deletes takes its record along.
    if caller is None or spool_folder is None or package_of(caller) in (*OWN_PACKAGES, "shutil"):
        return
    folder = Path(os.fsdecode(args[0])).resolve()
    is_users = is_users_file(caller.f_code.co_filename)
    is_trained_into = SESSION.latest is not None and any(map(folder.is_relative_to, _outputs(spool_folder)))
    if is_trained_into or (is_users and _is_made_again(folder, spool_folder)):
        _set_aside(folder, spool_folder)


def _before_running(_event: file_events.Event, _args: object, frame: FrameType | None) -> None:
    """Set the outputs' records aside during a training, since what another program lists is not seen."""
    if frame and package_of(frame) in OWN_PACKAGES:  # asrun runs git while it writes a record there.
        return
    if SESSION.active() and (spool_folder := SpoolFolder.inherited()):
        for folder in _outputs(spool_folder):
            _set_aside(folder, spool_folder)


def _outputs(spool_folder: SpoolFolder) -> list[Path]:
    return [
        Path(each) for each in (spool_folder.launcher.directory, *spool_folder.directories().values()) if each
    ]


def _set_aside(folder: Path, spool_folder: SpoolFolder) -> None:
    """Set a folder's record aside, unless it is this command's own and still stands.

    It stands if the command asked for it, or has sealed it and added nothing since, as in a notebook.
    """
    if (manifest := manifest_in(folder / PROVENANCE)) is None:
        return
    is_own = any(launch.id.startswith(spool_folder.path.name) for launch in manifest.launches[-1:])
    written = max((path.stat().st_mtime for path in spool_folder.journals()), default=0)
    if not is_own or (manifest.seal and written > manifest.seal.sealed):
        set_aside.set_aside(folder, spool_folder)


def _is_made_again(folder: Path, spool_folder: SpoolFolder) -> bool:
    """Tell whether the same program made this folder, and is not merely given it as an input now."""
    manifest, now = manifest_in(folder / PROVENANCE), spool_folder.launcher.identity.command
    if manifest is None or not manifest.launches:
        return False
    then = manifest.launches[-1].identity.command
    if program_of(then) != program_of(now):
        return False
    earlier, named = _flags_naming(folder, then), _flags_naming(folder, now)
    return earlier <= named and (bool(earlier) or not named or manifest.seal is None)


def _flags_naming(folder: Path, command: list[str]) -> set[str | None]:
    paths = ((each.name, each.value) for each in words.read(command[1:]) if isinstance(each.value, str))
    return {name for name, path in paths if Path(os.path.expanduser(path)).resolve().is_relative_to(folder)}


def _before_taking(_event: file_events.Event, args: tuple[Any, ...], frame: FrameType | None) -> None:
    """Give a folder its record back before it is copied, moved or deleted."""
    if frame and package_of(frame) not in OWN_PACKAGES and os.path.isdir(args[0]):
        taken, spool_folder = Path(os.fsdecode(args[0])).resolve(), SpoolFolder.inherited()
        for directory in set_aside.directories_of(spool_folder) if spool_folder else ():
            if directory.is_relative_to(taken):
                set_aside.put_back(directory)
