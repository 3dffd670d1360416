"""Learns the output directory from where the weights go, by whatever route."""

import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from asrun.capture.command_line import words
from asrun.instrument import file_events
from asrun.instrument.evidence import log
from asrun.instrument.session import SESSION
from asrun.recorder.atomic import write_whole
from asrun.recorder.scratch import holds_much_else, is_scratch
from asrun.recorder.spool import SAVED_HERE, SpoolFolder
from asrun_verify.artifacts.saved_models import may_hold_weights
from asrun_verify.settings.naming.config_flags import NAMES_THE_OUTPUT

_MODEL_FILES = (".pt", ".pth", ".pt2", ".ckpt", ".bin", ".safetensors", ".pkl", ".pickle", ".joblib", ".npz")
_EXPORTS = (".onnx", ".gguf", ".msgpack", ".h5", ".distcp")
_widened: dict[Path, Path] = {}
"""The output directory of each plain loop so far, by the spool's file that names it."""
_saves: dict[Path, Path] = {}
"""The folder of each file or folder that weights were saved as."""
_in_a_buffer = False


def learn_directory(folder: Path, widen: bool = False) -> None:
    """Plain loops that save into several folders have their common parent as their output.

    If that holds much else, it is the one that a flag such as `--save_dir` names, or else the last.
    """
    current = log()
    if current.spool_folder is not None:
        own, folder = current.spool_folder / f"{current.stamp.id}.directory", folder.resolve()
        if widen and _widened:
            common = Path(os.path.commonpath([folder, *_widened.values()]))
            if not holds_much_else(common):
                folder = common
            elif named := [each for each in _widened.values() if _is_named(each) and not _is_named(folder)]:
                folder = named[0]
            else:
                _widened.clear()
        if widen:
            _widened.update(dict.fromkeys([*_widened, own], folder))
        for path in _widened if widen else [own]:
            write_whole(path, os.fsencode(folder))


def _is_named(folder: Path) -> bool:
    flags = (each for each in words.read(sys.argv[1:]) if NAMES_THE_OUTPUT.search(each.name or ""))
    named = {Path(os.path.realpath(each.value)) for each in flags if isinstance(each.value, str)}
    return any(folder.is_relative_to(each) and not Path.cwd().is_relative_to(each) for each in named)


def path_of(file: Any) -> Path | None:
    """Of a path or an open file. None for a buffer."""
    name = file if isinstance(file, (str, bytes, os.PathLike)) else getattr(file, "name", None)
    if isinstance(name, int) or name == "":
        name = os.path.realpath(f"/dev/fd/{file.fileno()}")
        return Path(name) if os.path.isfile(name) else None
    return Path(os.fsdecode(name)) if isinstance(name, (str, bytes, os.PathLike)) else None


def saved(path: Path | None, folder: Path | None) -> None:
    """With no path the weights went into a buffer, and the next file that may hold them is taken for it."""
    global _in_a_buffer
    watch()
    _in_a_buffer = path is None
    if path and folder:
        if not _saves:
            _forget()
        _saves[path.resolve()] = folder.resolve()
        _learn(folder.resolve())


def written(path: Path) -> None:
    """A file that looks like a model counts only while no save of weights has been seen."""
    current = SESSION.latest
    if current and current.steps and not current.runs_loop and not is_scratch(path := path.resolve()):
        if _in_a_buffer and may_hold_weights(path.name):
            saved(path, path.parent)
        elif not _saves and path.name.endswith(_MODEL_FILES + _EXPORTS):
            _learn(path.parent)


def _learn(folder: Path) -> None:
    if folder != Path.cwd():
        learn_directory(folder, widen=True)
    elif spool_folder := log().spool_folder:
        (spool_folder / SAVED_HERE).touch()


def _forget() -> None:
    for path in _widened:
        path.unlink(missing_ok=True)
    _widened.clear()


def _moved(source: Path, target: Path) -> None:
    """As when a script saves under a temporary name, and renames the file or its folder."""
    before = set(_saves.values())
    for path in [path for path in _saves if path.is_relative_to(source)]:
        folder, now = _saves.pop(path), target / path.relative_to(source)
        _saves[now] = now if folder == path else now.parent
    if set(_saves.values()) != before:
        trainings = list(_widened)
        _forget()
        folders = [folder for folder in dict.fromkeys(_saves.values()) if folder != Path.cwd()]
        _widened.update({path: folder for path in trainings for folder in folders[:1]})
        for folder in dict.fromkeys(_saves.values()):
            _learn(folder)


@cache
def watch() -> None:
    if (spool_folder := SpoolFolder.inherited()) and not spool_folder.launcher.directory:
        file_events.listen(_follow, "write", "rename", "copy")


def _follow(event: file_events.Event, args: tuple[Any, ...], _frame: object) -> None:
    source = Path(os.fsdecode(args[0]))
    if source.suffix == ".asrun" or not SESSION.latest or SESSION.latest.log.stamp.pid != os.getpid():
        return
    if event == "write":
        written(source)
    elif event == "rename" or is_scratch(source.resolve()) or source.resolve().parent == Path.cwd():
        _moved(source.resolve(), Path(os.fsdecode(args[1])).resolve())
