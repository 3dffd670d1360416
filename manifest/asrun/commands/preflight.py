"""Defines `manifest preflight`."""

import sys

import click
import msgspec

from asrun.terminal import print_report
from asrun_verify.errors import CannotJudge
from asrun_verify.report import cannot_judge
from asrun_verify.verdicts import EXIT_CODES


@click.command("preflight")
@click.option("--config", metavar="FILE", required=True, help="The config that is about to be launched.")
@click.option("--policy", metavar="FILE", help="What to check it against. Default: [tool.asrun].")
@click.option("--strict", is_flag=True, help="Fail on a key that has neither a pair nor a waiver.")
@click.option("--format", "style", type=click.Choice(["text", "json"]), default="text", show_default=True)
def command(config: str, policy: str | None, strict: bool, style: str) -> None:
    """Check a launch before it starts: arguments, capabilities, memory, the checkout and the pairs.

    It imports what the policy names, so use only a policy that you trust.
    """
    from asrun.commands._preflight_config import preflight

    try:
        report = preflight(config, policy, strict)
    except CannotJudge as error:
        if style == "json":
            click.echo(msgspec.json.encode(cannot_judge(config, str(error))))
        raise
    if style == "json":
        click.echo(msgspec.json.encode(report))
    else:
        print_report(report, sys.stdout, everything=True)
    sys.exit(EXIT_CODES[report.status])
