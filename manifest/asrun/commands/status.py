"""Defines `manifest status`."""

import sys

import click
import msgspec

from asrun.launcher.status import status_of
from asrun_verify.errors import CannotJudge


@click.command("status")
@click.argument("directory")
@click.option(
    "--stall",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="How long without a step is a stall. Default: 600, or ten of its slowest steps if that is longer.",
)
@click.option("--format", "style", type=click.Choice(["text", "json"]), default="text", show_default=True)
def command(directory: str, stall: float | None, style: str) -> None:
    """Say whether a launch is running, stalled, dead or finished.

    Exit status: 0 running or finished, 1 stalled or dead, 2 no launch is known.
    """
    try:
        status = status_of(directory, stall)
    except CannotJudge as error:
        if style == "json":
            click.echo(msgspec.json.encode({"state": None, "detail": str(error)}))
        raise
    click.echo(msgspec.json.encode(status) if style == "json" else f"{status.state}: {status.detail}")
    sys.exit(1 if status.state in ("stalled", "dead") else 0)
