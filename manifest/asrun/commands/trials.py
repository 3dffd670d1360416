"""Defines what the commands that run trials share: their options, and how they end."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import click

from asrun.commands.verify import STYLES, AnswersInJson, print_reports
from asrun.launcher.execute import require_program
from asrun.recorder.journal import warn
from asrun_verify.errors import CannotJudge
from asrun_verify.fields.from_config import load_config
from asrun_verify.render import escape_controls
from asrun_verify.report import Report, cannot_judge
from asrun_verify.verdicts import EXIT_CODES

_PARAMETERS = [
    click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED),
    click.option("--dir", "directory", metavar="DIR", help="The output directory, as for `manifest run`."),
    click.option("--config", metavar="FILE", help="The script's config, if the command does not name it."),
    click.option(
        "--format",
        "style",
        type=click.Choice(STYLES),
        default="text",
        show_default=True,
        help="The report's format.",
    ),
    click.option("--all", is_flag=True, help="List every field and test with its reason."),
    click.option("--policy", metavar="FILE", help="Pairs, waivers and requirements. Default: [tool.asrun]."),
    click.option("--notes", metavar="STORE", help="Where the note goes. Default: ASRUN_NOTES, or DIR.notes."),
]


def trial_command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command that takes the user's training command, with the shared options."""

    def make(function: Callable[..., None]) -> click.Command:
        for parameter in reversed(_PARAMETERS):
            function = parameter(function)
        return click.command(name, cls=AnswersInJson, context_settings={"allow_interspersed_args": False})(
            function
        )

    return make


def conduct(
    trials: Callable[[Path | None, str | None], Report],
    words: tuple[str, ...],
    directory: str | None,
    config: str | None,
    style: str,
    everything: bool,
) -> None:
    """Run the trials with the directory and the config's full path, print their report, and exit."""
    try:
        if not hasattr(os, "fork"):
            raise CannotJudge(f"`manifest {click.get_current_context().info_name}` needs Linux or macOS")
        require_program(words)
        if config:
            load_config(config)
        report = trials(Path(directory) if directory else None, config and os.path.abspath(config))
    except CannotJudge as error:
        report = cannot_judge(directory or "", str(error))
    print_reports([report], style, everything)
    sys.exit(EXIT_CODES[report.status])


def say(text: str) -> None:
    warn(escape_controls(text))
