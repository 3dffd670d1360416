"""Notes every folder into which any process of the command puts weights, once a training has begun."""

import os
from pathlib import Path
from types import FrameType
from typing import Any

from asrun.instrument import file_events
from asrun.instrument.registry import Hook
from asrun.recorder import journal
from asrun.recorder.spool import SAVES, Save, SpoolFolder
from asrun_verify.record.file_roles import is_weights

_MOST_FOLDERS = 10_000
_noted: dict[Path, Save] = {}


def note(folder: Path) -> None:
    """What is saved before the first step is a base model or a cache, and not what was trained."""
    spool_folder, log, folder = SpoolFolder.inherited(), journal.opened(), folder.resolve()
    save = Save(str(folder), log.stamp.id, log.steps_done) if log else Save(str(folder), "", 0)
    is_news = _noted.get(folder) != save and (folder in _noted or len(_noted) < _MOST_FOLDERS)
    if spool_folder and is_news and spool_folder.has_trained():
        _noted[folder] = save
        spool_folder.append(SAVES, save)


def _follow(event: file_events.Event, args: tuple[Any, ...], _frame: FrameType | None) -> None:
    target = os.fsdecode(args[0] if event == "write" else args[1])
    if is_weights(target):
        note(Path(target).parent)
    elif event == "rename" and _noted:
        source = Path(os.fsdecode(args[0])).resolve()
        for folder in [folder for folder in _noted if folder.is_relative_to(source)]:
            note(target / folder.relative_to(source))


HOOKS = [Hook("sys", lambda _sys: file_events.listen(_follow, "write", "rename", "copy"), "saved")]
