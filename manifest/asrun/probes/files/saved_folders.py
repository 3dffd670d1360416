"""Notes every folder into which any process of the command puts weights, once a training has begun."""

import os
import re
from pathlib import Path
from types import FrameType
from typing import Any

from asrun.instrument import file_events
from asrun.instrument.registry import Hook
from asrun.recorder import journal
from asrun.recorder.spool import SAVES, Save, SpoolFolder
from asrun_schema.probe_evidence.weights import SaveCall
from asrun_verify.record.file_roles import is_weights

NAMED = "named"
"""Begins the name of the files in a spool folder that list the paths which other programs were given."""
OF_OTHER_NETWORKS = "others"
"""Likewise for the folders into which a network was saved that was there beside the trained one."""
_MOST_FOLDERS, _MOST_WORDS = 10_000, 200
_noted: dict[Path, Save] = {}


def note(folder: Path) -> None:
    """What is saved before the first step is a base model or a cache, and not what was trained."""
    spool_folder, log, folder = SpoolFolder.inherited(), journal.opened(), folder.resolve()
    save = Save(str(folder), log.stamp.id, log.steps_done) if log else Save(str(folder), "", 0)
    is_news = _noted.get(folder) != save and (folder in _noted or len(_noted) < _MOST_FOLDERS)
    if spool_folder and is_news and spool_folder.has_trained():
        _noted[folder] = save
        spool_folder.append(SAVES, save)


def note_another_network(folder: Path) -> None:
    if spool_folder := SpoolFolder.inherited():
        spool_folder.append(OF_OTHER_NETWORKS, str(folder.resolve()))


def _follow(event: file_events.Event, args: tuple[Any, ...], _frame: FrameType | None) -> None:
    target = os.fsdecode(args[0] if event == "write" else args[1])
    if is_weights(target):
        note(Path(target).parent)
    elif event == "rename" and _noted:
        source = Path(os.fsdecode(args[0])).resolve()
        for folder in [folder for folder in _noted if folder.is_relative_to(source)]:
            note(target / folder.relative_to(source))


def _before_running(_event: file_events.Event, args: tuple[Any, ...], _frame: FrameType | None) -> None:
    """Another program, such as `cp`, may put the model into any folder that it is given."""
    command = args[1] if len(args) > 1 else args[0]
    given = command if isinstance(command, (list, tuple)) else [command]
    if (spool_folder := SpoolFolder.inherited()) and spool_folder.has_trained():
        for path in paths_in([*map(os.fsdecode, given)], args[2] if len(args) > 2 else None):
            spool_folder.append(NAMED, path)


def _install(_module: object) -> None:
    file_events.listen(_follow, "write", "rename", "copy")
    file_events.listen(_before_running, "run")


def paths_in(command: list[str], start: str | None = None) -> set[str]:
    """Take each word of a command or a shell line for the path of a folder, or of weights in one."""
    words = (word for text in command for word in re.findall(r"[^\s=;&|'\"]+", text)[:_MOST_WORDS])
    paths = (os.path.abspath(os.path.join(start or "", word)) for word in words if not word.startswith("-"))
    return {os.path.dirname(path) if is_weights(path) else path for path in paths}


HOOKS = [Hook("sys", _install, [SaveCall])]
