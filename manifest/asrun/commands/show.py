"""Defines `manifest show`."""

import click

from asrun_verify.errors import CannotJudge
from asrun_verify.record.launches import read_manifest
from asrun_verify.render.manifest import show
from asrun_verify.storage.locations import open_tree


@click.command("show")
@click.argument("directory")
@click.option("--all", "defaults", is_flag=True, help="List the fields that were left at their defaults too.")
def command(directory: str, defaults: bool) -> None:
    """Print a manifest for reading, without judging it."""
    found = read_manifest(open_tree(directory))
    if found is None:
        raise CannotJudge(f"{directory} has no manifest; `manifest verify --all` lists what its files say")
    click.echo(show(*found, defaults))
