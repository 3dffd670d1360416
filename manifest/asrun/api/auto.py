"""Records the calling process as `manifest run` would, for `asrun.auto`."""

import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from asrun.capture.command_line import words
from asrun.install import install, send_records
from asrun.instrument.session import SESSION
from asrun.launcher.execute import environment_of
from asrun.launcher.finish import finish
from asrun.probes.files.uploads import UPLOADS
from asrun.publishing import set_aside
from asrun.recorder import exits, journal, studies
from asrun.recorder.identity import code_folders, new_launcher
from asrun.recorder.spool import STOP, TRIAL_VARIABLE, SpoolFolder
from asrun_verify.fields.from_config import load_config
from asrun_verify.judging.find_policy import find_policy
from asrun_verify.settings.naming.paths import is_output

Location = str | os.PathLike[str]


def open_spool_folder(
    command: list[str],
    folders: list[Path],
    directory: Location | None,
    config: Location | None,
    policy: Location | None,
    fail_fast: bool,
    logs: tuple[Path, ...] = (),
    inputs: tuple[str, ...] = (),
    track: bool = False,
) -> SpoolFolder:
    """Open the spool folder in which a command is recorded.

    Raises `CannotJudge` for a config or policy that cannot be read, and `OSError` with no spool.
    """
    resolved = None if directory is None else Path(directory).resolve()
    if config is not None:
        load_config(config)
    find_policy(policy, resolved)
    launcher = new_launcher(command, folders, resolved, outputs=logs)
    launcher.wraps, launcher.fail_fast, launcher.working_directory = True, fail_fast, os.getcwd()
    launcher.tracks = track
    launcher.inputs = [os.path.abspath(path) for path in inputs]
    launcher.config, launcher.policy = (
        None if path is None else os.path.abspath(path) for path in (config, policy)
    )
    spool_folder = SpoolFolder.create(launcher, os.getcwd() if _writes_here(command) else None)
    spool_folder.words = command
    studies.hand_to(spool_folder, command)
    set_aside.before_a_launch(spool_folder)
    return spool_folder


def _writes_here(command: list[str]) -> bool:
    """Tell whether a flag such as `--output_dir .` makes the working directory the output folder."""
    paths = (each.value for each in words.read(command) if each.name and is_output(each.name))
    return any(isinstance(path, str) and os.path.abspath(path) == os.getcwd() for path in paths)


def auto(
    directory: Location | None = None,
    *,
    config: Location | None = None,
    policy: Location | None = None,
    fail_fast: bool = False,
    track: bool = False,
) -> None:
    """Record this process as `manifest run` would. Call it first, before the model and the arguments are
    made.

    A script's directory is sealed when it exits, and a notebook's after each cell that trains or saves.
    With `track`, the verdict goes to the trackers when the process ends.
    Under `manifest run` or `ablate`, in a worker, or when called again, it does nothing.
    """
    if TRIAL_VARIABLE in os.environ or ((inherited := SpoolFolder.inherited()) and inherited.launcher.wraps):
        return
    try:
        spool_folder = open_spool_folder(
            sys.orig_argv, code_folders(), directory, config, policy, fail_fast, track=track
        )
        (spool_folder.path / "booted").touch()
    except OSError as error:
        journal.warn(f"nothing will be recorded: no spool can be written ({error.strerror}); set ASRUN_SPOOL")
        return
    os.environ.update(environment_of(spool_folder))
    journal.forget()
    atexit.register(
        _at_exit, spool_folder, os.getpid()
    )  # Before the probes' own, so that it runs after them.
    install(spool_folder)
    if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        shell.events.register("post_run_cell", _Cells(spool_folder).after)


def _at_exit(spool_folder: SpoolFolder, pid: int) -> None:
    if os.getpid() == pid:
        spool_folder.launcher.exit_code = int(bool(exits.failure()) or (spool_folder.path / STOP).exists())
        finish(spool_folder)


class _Cells:
    def __init__(self, spool_folder: SpoolFolder) -> None:
        self.spool_folder = spool_folder
        self.sealed_at: object = None

    def after(self, result: Any) -> None:
        current = SESSION.latest
        with suppress(OSError):
            if current and current.steps and result.success and self._progress(current) != self.sealed_at:
                if not current.ended:
                    current.pause()
                send_records()
                finish(self.spool_folder)
                self.sealed_at = self._progress(current)

    def _progress(self, current: Any) -> object:
        """Return a value that changes when a step is taken, a model is uploaded, or a file is written beside
        one.
        """
        learnt = self.spool_folder.directories().get(current.log.stamp.id)
        named = [self.spool_folder.launcher.directory, learnt, *(s.folder for s in self.spool_folder.saves())]
        paths = {
            path for folder in set(named) if folder for path in Path(folder).rglob("*") if path.is_file()
        }
        uploaded = len(self.spool_folder.lines(UPLOADS))
        return id(current), current.steps, uploaded, sorted((path, path.stat().st_mtime_ns) for path in paths)
