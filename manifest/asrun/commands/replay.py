"""Defines `manifest replay`."""

import sys
from typing import Any

import click

from asrun.commands.verify import STYLES, AnswersInJson, print_reports
from asrun.recorder.journal import warn
from asrun.replay.replaying import Options, replay
from asrun.replay.servers.connection import KEY_VARIABLE
from asrun_verify.errors import CannotJudge
from asrun_verify.render import escape_controls
from asrun_verify.report import cannot_judge
from asrun_verify.values.secrets import redact
from asrun_verify.verdicts import EXIT_CODES


@click.command("replay", cls=AnswersInJson)
@click.argument("path")
@click.option(
    "--url", metavar="URL", help=f"Ask this server, with the key in {KEY_VARIABLE}, and load nothing."
)
@click.option("--model", metavar="NAME", help="With --url: the model's name there, if it serves several.")
@click.option("--base", metavar="PATH", help="The base model, if it is not where the training found it.")
@click.option("--trust-remote-code", is_flag=True, help="Let a model run the code that comes with it.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=Options.timeout,
    show_default=True,
    metavar="SECONDS",
    help="How long a server may take over one request.",
)
@click.option("--format", "style", type=click.Choice(STYLES), default="text", show_default=True)
@click.option("--strict", is_flag=True, help="Fail unless each field that applies is confirmed.")
@click.option("--notes", metavar="STORE", help="Where the note goes. Default: ASRUN_NOTES, or PATH.notes.")
def command(path: str, style: str, **options: Any) -> None:
    """See whether a saved or served model behaves as the one that was trained.

    PATH is a model's folder or a GGUF file. Without --url it is loaded as its users would load it.
    """
    try:
        report = replay(path, Options(**options), lambda text: warn(escape_controls(text)))
    except (CannotJudge, OSError) as error:
        report = cannot_judge(redact(path), redact(str(error)))
    print_reports([report], style)
    sys.exit(EXIT_CODES[report.status])
