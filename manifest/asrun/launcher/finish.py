"""What becomes of an automatic record when the command has ended."""

import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from asrun.chain import step
from asrun.chain.touched import Touched
from asrun.recorder import publishing, ranks
from asrun.recorder.journal import warn
from asrun.recorder.launches import LaunchGroup, group, record_in
from asrun.recorder.spool import SAVED_HERE, SpoolFolder
from asrun.recorder.streams import forgiving
from asrun.terminal import print_report, progress_bar
from asrun_schema.codec import Malformed
from asrun_schema.evidence import Trouble
from asrun_schema.probe_evidence.chain import Input
from asrun_verify.judging.crashes import raise_if_asked
from asrun_verify.record.failures import describe_failures
from asrun_verify.verify import Options, verify


def finish(spool_folder: SpoolFolder, logs: Iterable[Path] = ()) -> None:
    """Seal each directory that the launcher's trainings wrote, and print its verdict.

    With no exit code recorded, as in a notebook, the spool is kept so that recording can go on.
    """
    try:
        if spool_folder.path.exists():
            spool_folder.update()
        _finish_all(spool_folder, logs)
    except Exception as error:  # The command's own status must reach whoever launched it.
        warn(f"the record could not be sealed: {type(error).__name__}: {error}")


def _finish_all(spool_folder: SpoolFolder, logs: Iterable[Path]) -> None:
    trained = [each for each in group([spool_folder]) if each.first.process.steps]
    over = spool_folder.launcher.exit_code is not None
    if not trained:
        if _finish_step(spool_folder) and over:
            spool_folder.remove()
        return
    if all(each.first.process.stamp.rank for each in trained):
        return  # The node with rank 0 seals, and removes this folder.
    named = (
        [spool_folder.launcher.directory]
        if spool_folder.launcher.directory
        else [each.directory for each in trained]
    )
    if not any(named):
        warn(_how_to_publish(spool_folder))
        return
    published = [_finish(Path(name), spool_folder, logs) for name in dict.fromkeys(named) if name]
    if over and all(published):
        spool_folder.remove()


def _finish_step(spool_folder: SpoolFolder) -> bool:
    """For a command that took no optimizer step. False if its record must be kept."""
    launcher, sealed = spool_folder.launcher, []
    if launcher.exit_code == 0 and spool_folder.path.exists():
        touched = Touched(spool_folder)
        directories = [Path(launcher.directory)] if launcher.directory else touched.outputs()
        if not launcher.directory and touched.here in directories:
            (spool_folder.path / SAVED_HERE).touch()
            warn(_how_to_publish(spool_folder))
            return False
        for directory in sorted(directories, reverse=True):
            with progress_bar() as progress:
                sealed += [directory] * step.seal_step(directory, spool_folder, touched, progress)
    for directory in sealed:
        report = verify(directory, Options(policy=launcher.policy))
        report.path = _shown(directory)
        print_report(report, forgiving(sys.stderr))
    if not sealed:
        made = "it failed" if launcher.exit_code else "it wrote nothing into an output directory (--dir)"
        warn(f"nothing was recorded: {_why_nothing(spool_folder)}, and {made}")
    return True


def _add_inputs(directory: Path, groups: list[LaunchGroup]) -> None:
    """The training's own record is worth more than its inputs'."""
    try:
        folders = dict.fromkeys(each.first.spool_folder for each in groups)
        found = {folder: step.inputs_of_training(directory, folder) for folder in folders}
        for each in groups:
            each.inputs = found[each.first.spool_folder]
    except Exception as error:
        raise_if_asked(error)
        for each in groups:
            each.inputs = [Trouble(Input.name, f"{type(error).__name__}: {error}"[:300], failed=True)]


def _how_to_publish(spool_folder: SpoolFolder) -> str:
    """The working directory is not sealed unasked: it may hold the code, the data and other runs."""
    saved_here = (spool_folder.path / SAVED_HERE).exists()
    why = "the model was saved into the working directory" if saved_here else "no output directory was seen"
    command = ["manifest", "recover", "." if saved_here else "DIR", "--from", _shown(spool_folder.path)]
    return f"nothing was sealed, because {why}. The record is kept; publish it with: {shlex.join(command)}"


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path)


def _finish(directory: Path, spool_folder: SpoolFolder, logs: Iterable[Path]) -> bool:
    """Whether the record reached the directory."""
    groups = ranks.gather(directory, spool_folder)
    if not groups:
        warn(f"nothing was sealed: {_why_nothing(spool_folder)}")
        return False
    shown = _shown(directory)
    if not Path(groups[-1].directory or directory).is_relative_to(directory):
        warn(f"the training saved into {groups[-1].directory}, outside {shown}: those files are not sealed")
    if spool_folder.launcher.exit_code:
        # Not sealed: the files may be half written, and a pre-empted job has no time to hash them.
        try:
            publishing.publish(directory, groups, spool_folder.launcher.policy)
        except (OSError, Malformed) as error:
            warn(f"the record could not be written to {shown}: {error}; `manifest recover` tries again")
            return False
        status = spool_folder.launcher.exit_code
        warn(f"the command ended with status {status}; its record is in {shown}, unsealed")
    else:
        _add_inputs(directory, groups)
        with progress_bar() as progress:
            report = publishing.seal(
                directory, groups, Options(policy=spool_folder.launcher.policy), progress, logs
            )
        report.path = shown
        print_report(report, forgiving(sys.stderr))
        if report.artifact_id is None:
            return False
    _clear(groups, spool_folder)
    return True


def _clear(groups: list[LaunchGroup], own: SpoolFolder) -> None:
    """Other launchers' folders are removed once published, unless they may still be written to."""
    for each in groups:
        for spool_folder in each.spool_folders:
            if spool_folder is not own and (
                each is not groups[-1] or spool_folder.launcher.exit_code is not None
            ):
                spool_folder.remove()


def _why_nothing(spool_folder: SpoolFolder) -> str:
    if (spool_folder.path / "not-booted").exists() and not spool_folder.journals():
        reason = (spool_folder.path / "not-booted").read_text()
        return f"asrun must be installed where the training runs ({reason})"
    if not spool_folder.path.exists():
        return "the command deleted the spool; set ASRUN_SPOOL to a folder that it leaves alone"
    if not (spool_folder.path / "booted").exists():
        return (
            "no Python process loaded the recorder (python -I, -E and -S, or a new PYTHONPATH, shut it out)"
        )
    if failures := describe_failures(record_in(spool_folder)):
        return "; ".join(failures)
    return "no process took a step with a torch optimizer"
