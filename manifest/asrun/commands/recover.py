"""`manifest recover`."""

from pathlib import Path

import click

from asrun.recorder.publishing import launches_of, publish
from asrun_verify.errors import CannotJudge
from asrun_verify.record.launches import read_manifest
from asrun_verify.storage.tree import LocalTree


@click.command("recover")
@click.argument("directory")
def command(directory: str) -> None:
    """Copy the spooled record of a killed run into its directory, unsealed, to be read."""
    path = Path(directory).resolve()
    groups = launches_of(path, None)
    found = read_manifest(LocalTree(path)) if path.is_dir() else None
    sealed = {launch.id for launch in found[0].launches} if found and found[0].seal else set()
    if all(each.id in sealed for each in groups):
        raise CannotJudge(
            f"{directory}: no spool within reach holds an unsealed launch of it (see ASRUN_SPOOL)"
        )
    try:
        manifest = publish(path, groups, groups[-1].first.spool_folder.launcher.policy)
    except OSError as error:
        raise CannotJudge(f"{directory}: {error.strerror}") from None
    click.echo(f"{directory}: launch {manifest.launches[-1].id} is published, unsealed")
