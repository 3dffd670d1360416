"""Defines `manifest recover`."""

import os
from pathlib import Path

import click
import msgspec

from asrun.chain.trainings import add_inputs
from asrun.launcher.finish import finish
from asrun.publishing.destination import Destination
from asrun.publishing.launches import group
from asrun.publishing.publish import publish
from asrun.publishing.set_aside import put_back
from asrun.publishing.spooled_launches import launches_of
from asrun.recorder.spool import SpoolFolder, within_reach
from asrun_schema.manifest import MANIFEST_PATH
from asrun_verify.errors import CannotJudge
from asrun_verify.record.launches import read_manifest
from asrun_verify.storage.tree import LocalTree


@click.command("recover")
@click.argument("directory")
@click.option("--from", "kept", metavar="FOLDER", help="A record that was kept for want of a directory.")
def command(directory: str, kept: str | None) -> None:
    """Copy a spooled record into its directory.

    That of a killed run stays unsealed. One that was kept because it could not be written, or because its
    directory was not known, is sealed.
    """
    path = Path(directory).resolve()
    was_aside, groups = put_back(path), launches_of(path, None)
    if was_aside and not (groups or kept):
        click.echo(f"{directory}: its earlier record, which a launch had set aside, is back")
        return
    if kept or not (groups or (path / MANIFEST_PATH).exists()):
        spool_folder = _named(kept) if kept else _only_one_kept(path)
        if spool_folder and _place(spool_folder, path, directory):
            return
        groups = launches_of(path, None)
    found = read_manifest(LocalTree(path)) if path.is_dir() else None
    sealed = {launch.id for launch in found[0].launches} if found and found[0].seal else set()
    if all(each.id in sealed for each in groups):
        raise CannotJudge(
            f"{directory}: no spool within reach holds an unsealed launch of it (see ASRUN_SPOOL)"
        )
    last = groups[-1].first.spool_folder
    if last.launcher.wraps and last.launcher.exit_code == 0 and _place(last, path, directory):
        return
    try:
        add_inputs(destination := Destination(path, groups), only_its_folder=True)
        manifest = publish(destination, last.launcher.policy)
    except OSError as error:
        raise CannotJudge(f"{directory}: {error.strerror}") from None
    click.echo(f"{directory}: launch {manifest.launches[-1].id} is published, unsealed")


def _named(kept: str) -> SpoolFolder:
    try:
        return SpoolFolder(Path(kept).resolve())
    except (OSError, msgspec.DecodeError):
        raise CannotJudge(f"{kept}: no record is kept there") from None


def _only_one_kept(directory: Path) -> SpoolFolder | None:
    kept = [each for each in _with_no_directory(directory, None) if each.launcher.exit_code is not None]
    # Several working directories may share one spool.
    kept = [each for each in kept if each.launcher.working_directory == os.getcwd()] or kept
    found = list(dict.fromkeys(each.first.spool_folder for each in group(kept)))
    if len(found) > 1:
        names = ", ".join(str(each.path) for each in found)
        raise CannotJudge(f"several records are kept with no directory; choose one with --from: {names}")
    return found[0] if found else None


def _with_no_directory(directory: Path, known: SpoolFolder | None) -> list[SpoolFolder]:
    others = (each for each in within_reach(directory, known) if not known or each.path != known.path)
    return [each for each in others if each.has_no_directory()]


def _place(spool_folder: SpoolFolder, directory: Path, shown: str) -> bool:
    """Give the directory to every node of the launch, and publish the record if its command has ended."""
    if not directory.is_dir():
        raise CannotJudge(f"{shown}: no such directory; name the one that holds the saved model")
    launches = group([spool_folder, *_with_no_directory(directory, spool_folder)])
    nodes = {n for each in launches if spool_folder in each.spool_folders for n in each.spool_folders}
    for node in nodes | {spool_folder}:
        node.launcher.directory = str(directory)
        node.update()
    if spool_folder.launcher.exit_code is None:
        return False
    finish(spool_folder)
    if spool_folder.path.exists():
        raise CannotJudge(f"{shown}: the record was not published, and is still in {spool_folder.path}")
    return True
