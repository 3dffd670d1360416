"""Defines `manifest schema`."""

import click

from asrun_schema.published import TYPES, path_of


@click.command("schema")
@click.argument("kind", type=click.Choice(list(TYPES)), default="manifest")
def command(kind: str) -> None:
    """Print the JSON Schema of a manifest, an evidence row, a note, or the probes' values."""
    click.echo(path_of(kind).read_text("utf-8"), nl=False)
