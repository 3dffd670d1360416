"""Seals an automatic record when the command has ended, or says why it cannot."""

import re
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from asrun.chain import step
from asrun.chain.touched import Touched
from asrun.chain.trainings import add_inputs
from asrun.launcher.destinations import converted_folders, destinations_of
from asrun.probes.files import uploads
from asrun.publishing import publish, set_aside, verdicts
from asrun.publishing.destination import Destination
from asrun.publishing.launches import LaunchGroup, group, record_in
from asrun.recorder.journal import warn
from asrun.recorder.spool import SAVED_HERE, STOP, SpoolFolder
from asrun.recorder.streams import forgiving
from asrun.terminal import print_lines, print_report, progress_bar
from asrun_schema.codec import Malformed
from asrun_schema.probe_evidence.base import ARGUMENTS, STEPS
from asrun_verify.errors import CannotJudge
from asrun_verify.record.failures import describe_failures
from asrun_verify.render.text import of_one_command
from asrun_verify.report import Report
from asrun_verify.verify import Options, verify

_RUNS_PYTHON = re.compile(r"\b(python[\d.]*|torchrun)(\s|$)|\.py(\s|$)")
_HIDE_STEPS = frozenset(["", STEPS.name, ARGUMENTS.name])
"""A failure of the whole recorder, of its hooks on steps, or of an adapter can hide a training."""


def finish(spool_folder: SpoolFolder, logs: Iterable[Path] = ()) -> list[Report] | None:
    """Seal each directory that the launcher's trainings wrote, print its verdict, and send it for `--track`.

    Returns the reports, or None on a node that leaves the sealing to another. With no exit code recorded, as
    in a notebook, the spool is kept so that recording can go on.
    """
    launcher, tracking = spool_folder.launcher, None
    reports: list[Report] = []
    try:
        if spool_folder.path.exists():
            spool_folder.update()
        put_records_back(spool_folder)
        trained = [each for each in group([spool_folder]) if each.first.process.steps]
        if trained and all(each.first.process.stamp.rank for each in trained):
            return None  # The node with rank 0 seals, and removes this folder.
        if launcher.tracks and launcher.exit_code is not None:
            from asrun.launcher.tracking import Tracking

            tracking = Tracking(spool_folder)
        reports = _finish_all(spool_folder, trained, [*logs])
    except Exception as error:  # The command's own status must reach whoever launched it.
        warn(f"the record could not be sealed: {type(error).__name__}: {error}")
    if tracking:
        tracking.send(reports)
    return reports


def put_records_back(spool_folder: SpoolFolder) -> None:
    """Return each earlier record that was set aside while the command ran."""
    for directory in set_aside.directories_of(spool_folder):
        if not set_aside.put_back(directory) and (place := set_aside.place_of(directory)):
            warn(f"{_shown(directory)} was moved or replaced, so its earlier record is in {_shown(place)}")


def _finish_all(spool_folder: SpoolFolder, trained: list[LaunchGroup], logs: list[Path]) -> list[Report]:
    """Publish the record wherever it belongs, and return the reports. That of the main folder is the last."""
    over = spool_folder.launcher.exit_code is not None
    if not trained:
        if (made := _finish_step(spool_folder)) is not None and over:
            spool_folder.remove()
        return made or []
    reports: list[Report] = []
    for branch in uploads.unsent(spool_folder):
        warn(f"the model in {branch.repository} lacks its record, which the command did not live to upload")
    destinations = destinations_of(spool_folder, trained)
    converted = [] if spool_folder.launcher.exit_code else converted_folders(spool_folder, destinations)
    destinations = [each for each in destinations if each.directory not in converted]
    for each in destinations:
        each.others = [folder for folder in each.others if folder not in converted]
    if not destinations:
        warn(_how_to_publish(spool_folder))
        if (spool_folder.path / STOP).exists():
            reports = [_judged_in_the_spool(spool_folder, trained)]
    elif not all(each.groups for each in destinations):
        warn(f"nothing was sealed: {_why_nothing(spool_folder)}")
    elif spool_folder.launcher.exit_code:
        published = [_leave_unsealed(each, spool_folder) for each in destinations]
        if all(published) and (spool_folder.path / STOP).exists():  # The fault is why it was stopped.
            reports = [_judged(each.directory, spool_folder) for each in destinations]
        # The launch that resumes this one publishes both, so that their examples can be compared anywhere.
        if all(published) and not spool_folder.saves():
            spool_folder.remove()
    elif _all_sealed(reports := _seal(destinations, spool_folder, logs)):
        for folder in converted:
            reports[:0] = _seal_conversion(folder, [each.directory for each in destinations], spool_folder)
        for each in destinations:
            _clear(each, spool_folder)
        if over:
            spool_folder.remove()
    return reports


def _judged(directory: Path, spool_folder: SpoolFolder) -> Report:
    report = verify(directory, Options(policy=spool_folder.launcher.policy, quick=True))
    report.path = _shown(directory)
    # The note about --quick would name a flag that the user did not give.
    report.findings = [each for each in report.findings if each.code != "quick"]
    return report


def _judged_in_the_spool(spool_folder: SpoolFolder, trained: list[LaunchGroup]) -> Report:
    """Judge a training that was stopped before it showed its output directory."""
    with TemporaryDirectory() as folder:
        publish.publish(Destination(Path(folder), trained), spool_folder.launcher.policy)
        report = _judged(Path(folder), spool_folder)
    report.path = _shown(spool_folder.path)
    return report


def _finish_step(spool_folder: SpoolFolder) -> list[Report] | None:
    """Seal what a command that took no optimizer step made. Returns None if its spool must be kept."""
    launcher, sealed = spool_folder.launcher, {}
    if launcher.exit_code is not None and spool_folder.path.exists():
        touched = Touched(spool_folder)
        directories = [Path(launcher.directory)] if launcher.directory else touched.outputs()
        if not launcher.directory and touched.here in directories:
            if not launcher.exit_code:
                (spool_folder.path / SAVED_HERE).touch()
                warn(_how_to_publish(spool_folder))
                return None
            directories = []
        for directory in sorted(directories, reverse=True):
            # A training that fails before its first step leaves the unsealed record of its last launch alone.
            with progress_bar() as progress, suppress(*[CannotJudge] * bool(launcher.exit_code)):
                if (scans := step.seal_step(directory, spool_folder, touched, progress)) is not None:
                    sealed[directory] = scans
    if sealed and _has_shut_out_the_recorder(spool_folder):
        warn(f"no training was recorded, only the files that the command wrote: {_why_nothing(spool_folder)}")
    reports = []
    for directory, scans in sealed.items():
        verdicts.remember(report := verify(directory, Options(policy=launcher.policy), scans=scans))
        report.path = _shown(directory)
        reports.append(report)
        if launcher.exit_code:
            warn(f"the command ended with status {launcher.exit_code}; {report.path} has its record")
        else:
            print_report(report, forgiving(sys.stderr))
    if not sealed:
        made = "it failed" if launcher.exit_code else "it wrote nothing into an output directory (--dir)"
        warn(f"nothing was recorded: {_why_nothing(spool_folder)}, and {made}")
    return reports


def _seal_conversion(folder: Path, sources: list[Path], training: SpoolFolder) -> list[Report]:
    """Seal the files that a training's command converted, as a step that read the folders just sealed."""
    launcher = msgspec.structs.replace(
        training.launcher, directory=str(folder), config=None, exit_code=0, inputs=[*map(str, sources)]
    )
    spool_folder = SpoolFolder.create(launcher)
    try:
        spool_folder.words = []  # The command's settings are the training's.
        (spool_folder.path / "booted").touch()
        return _finish_step(spool_folder) or []
    finally:
        spool_folder.remove()


def _has_shut_out_the_recorder(spool_folder: SpoolFolder) -> bool:
    """Tell whether the command runs Python, and no Python process of it could be recorded."""
    texts = list(spool_folder.words)
    for script in [each for each in texts if each.endswith(".sh")]:
        with suppress(OSError, ValueError):
            texts.append(Path(script).read_text())
    has_tried = (spool_folder.path / "not-booted").exists() or any(map(_RUNS_PYTHON.search, texts))
    return has_tried and not (spool_folder.path / "booted").exists()


def _how_to_publish(spool_folder: SpoolFolder) -> str:
    """Say why no folder got the record, and how to publish it.

    The working directory is not sealed unasked: it may hold the code, the data and other runs.
    """
    saved_here = (spool_folder.path / SAVED_HERE).exists()
    why = "the model was saved into the working directory" if saved_here else "no output directory was seen"
    if not saved_here and (spool_folder.path / STOP).exists():
        why = "the training was stopped before it saved anything"
    command = ["manifest", "recover", "." if saved_here else "DIR", "--from", _shown(spool_folder.path)]
    said = f"nothing was sealed, because {why}. The record is kept; publish it with: {shlex.join(command)}"
    which = "DIR is the model's folder. If no model was saved, make an empty one to see the report."
    return said if saved_here else f"{said}\n       {which}"


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path)


def _leave_unsealed(destination: Destination, spool_folder: SpoolFolder) -> bool:
    """Publish a failed command's record with no seal. Returns whether it could be written.

    The files may be half written, and a pre-empted job has no time to hash them.
    """
    shown, status = _shown(destination.directory), spool_folder.launcher.exit_code
    try:
        publish.make_room(destination.directory)
        add_inputs(destination, only_its_folder=True)
        publish.publish(destination, spool_folder.launcher.policy)
    except (OSError, Malformed, CannotJudge) as error:
        warn(f"the record could not be written to {shown}: {error}; `manifest recover` tries again")
        return False
    warn(f"the command ended with status {status}; its record is in {shown}, unsealed")
    return True


def _seal(destinations: list[Destination], spool_folder: SpoolFolder, logs: list[Path]) -> list[Report]:
    """Seal each folder and print its verdict. One that the record did not reach gets no artifact id."""
    reports = []
    for destination in destinations:  # A seal replaces an earlier record, which the next folder may need.
        with suppress(OSError, CannotJudge):  # The seal meets the same obstacle, and reports it.
            publish.make_room(destination.directory)
            add_inputs(destination)
    for destination in destinations:
        directory = destination.directory
        with progress_bar() as progress:
            reports.append(
                publish.seal(destination, Options(policy=spool_folder.launcher.policy), progress, logs)
            )
        reports[-1].path = _shown(directory)
    print_lines(of_one_command(reports), forgiving(sys.stderr))
    if not _all_sealed(reports):
        warn(f"the record is kept in {_shown(spool_folder.path)}; `manifest recover` tries again")
    return reports


def _all_sealed(reports: list[Report]) -> bool:
    return all(report.artifact_id for report in reports)


def _clear(destination: Destination, own: SpoolFolder) -> None:
    """Remove the other launchers' spool folders, now that their launches are published here.

    One stays if it may still be written to, or if it holds the only record of another directory.
    """
    for each in destination.groups:
        for spool_folder in (folder for folder in each.spool_folders if folder is not own):
            launcher = spool_folder.launcher
            outputs = [launcher.directory] if launcher.directory else spool_folder.directories().values()
            is_of_here = all(Path(output).is_relative_to(destination.directory) for output in outputs)
            if launcher.exit_code is not None or (is_of_here and each is not destination.groups[-1]):
                spool_folder.remove()


def _why_nothing(spool_folder: SpoolFolder) -> str:
    """Give the likeliest reason why no training was recorded."""
    if (spool_folder.path / "not-booted").exists() and not spool_folder.journals():
        reason = (spool_folder.path / "not-booted").read_text()
        return f"asrun must be installed where the training runs ({reason})"
    if not spool_folder.path.exists():
        return "the command deleted the spool; set ASRUN_SPOOL to a folder that it leaves alone"
    if not (spool_folder.path / "booted").exists():
        return (
            "no Python process loaded the recorder (python -I, -E and -S, or a new PYTHONPATH, shut it out)"
        )
    if not _HIDE_STEPS.isdisjoint((record := record_in(spool_folder)).failures):
        return "; ".join(describe_failures(record))
    return "no process took a step with a torch optimizer"
