"""Defines `manifest ablate`."""

from pathlib import Path
from typing import Any

import click

from asrun.ablate.investigation import FIRST_STEPS, Investigation
from asrun.commands.trials import conduct, say, trial_command
from asrun_verify.report import Report
from asrun_verify.verify import Options


def _steps(_context: click.Context, _option: click.Parameter, text: str) -> int | None:
    if text != "all" and not (text.isdecimal() and int(text) > 0):
        raise click.BadParameter("give a number above 0, or `all`")
    return None if text == "all" else int(text)


@trial_command("ablate")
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

    def ablate(folder: Path | None, path: str | None) -> Report:
        return Investigation([*words], folder, path, [*keys], steps, jobs, Options(**options), say).run()

    conduct(ablate, words, directory, config, style, options["all"])
