"""Defines `manifest diff`."""

import sys
from typing import Any

import click

from asrun.terminal import print_document, print_lines
from asrun_verify.diff.runs import difference
from asrun_verify.diff.text import difference_lines
from asrun_verify.render import as_json
from asrun_verify.verify import Options


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--format", "style", type=click.Choice(["text", "json"]), default="text", show_default=True)
@click.option("--quick", is_flag=True, help="Leave the content of large files unread.")
@click.option("--policy", metavar="FILE", help="As for `manifest verify`.")
@click.option("--notes", metavar="STORE", help="As for `manifest verify`.")
@click.option("--base", metavar="DIR", help="The base model of both, to compare which tensors moved.")
def command(a: str, b: str, style: str, **options: Any) -> None:
    """Show how two runs differ in what was configured and observed.

    Exits 1 when a setting changed and its consequence did not, or a consequence changed unexplained.
    """
    found = difference(a, b, Options(all=True, **options))
    if style == "json":
        print_document(as_json(found))
    else:
        print_lines(difference_lines(found), sys.stdout)
    if options["quick"]:
        click.echo("--quick left the content of large files unread", err=True)
    sys.exit(1 if found.no_consequence or found.unexplained else 0)
