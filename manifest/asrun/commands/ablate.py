"""Defines `manifest ablate`."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from asrun.ablate.investigation import FIRST_STEPS, Investigation
from asrun.commands.verify import STYLES, AnswersInJson, print_reports
from asrun.launcher.execute import require_program
from asrun.recorder.journal import warn
from asrun_verify.errors import CannotJudge
from asrun_verify.fields.from_config import load_config
from asrun_verify.render import escape_controls
from asrun_verify.report import cannot_judge
from asrun_verify.verdicts import EXIT_CODES
from asrun_verify.verify import Options


def _steps(_context: click.Context, _option: click.Parameter, text: str) -> int | None:
    if text != "all" and not (text.isdecimal() and int(text) > 0):
        raise click.BadParameter("give a number above 0, or `all`")
    return None if text == "all" else int(text)


@click.command("ablate", cls=AnswersInJson, context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--dir", "directory", metavar="DIR", help="The output directory, as for `manifest run`.")
@click.option("--config", metavar="FILE", help="The script's config, if the command does not name it.")
@click.option(
    "--key",
    "keys",
    multiple=True,
    metavar="NAME[=VALUE]",
    help="Try this key; repeatable. Default: the unconfirmed.",
)
@click.option(
    "--steps",
    default=str(FIRST_STEPS),
    callback=_steps,
    metavar="N|all",
    show_default=True,
    help="Steps in a trial.",
)
@click.option("--jobs", type=click.IntRange(1), default=1, metavar="N", help="Trials at once.")
@click.option("--format", "style", type=click.Choice(STYLES), default="text", show_default=True)
@click.option("--all", is_flag=True, help="List every field with its reason.")
@click.option("--policy", metavar="FILE", help="Pairs, waivers and requirements. Default: [tool.asrun].")
@click.option("--notes", metavar="STORE", help="Where the note goes. Default: ASRUN_NOTES, or DIR.notes.")
def command(
    words: tuple[str, ...],
    directory: str | None,
    config: str | None,
    keys: tuple[str, ...],
    steps: int | None,
    jobs: int,
    style: str,
    **options: Any,
) -> None:
    """Change each key in turn, run a few steps, and see whether the training changes.

    The trials change none of your files, and have no network.
    """
    try:
        if not hasattr(os, "fork"):
            raise CannotJudge("`manifest ablate` needs Linux or macOS")
        require_program(words)
        if config:
            load_config(config)
        folder, path = Path(directory) if directory else None, config and os.path.abspath(config)
        report = Investigation([*words], folder, path, [*keys], steps, jobs, Options(**options), _say).run()
    except CannotJudge as error:
        report = cannot_judge(directory or "", str(error))
    print_reports([report], style, options["all"])
    sys.exit(EXIT_CODES[report.status])


def _say(text: str) -> None:
    warn(escape_controls(text))
