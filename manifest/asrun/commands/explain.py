"""Defines `manifest explain`."""

import click

from asrun_verify.render import reference


@click.command("explain")
@click.argument("code", required=False)
def command(code: str | None) -> None:
    """Describe a check or a finding's code, or all of them."""
    click.echo(reference.explain(code) if code else reference.page())
