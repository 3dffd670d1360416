"""Defines `manifest explain`."""

import click

from asrun_verify.render import reference


def _completions(_context: click.Context, _argument: click.Parameter, start: str) -> list[str]:
    return [name for name in reference.names() if name.startswith(start) and " " not in name]


@click.command("explain")
@click.argument("words", metavar="[WORD]...", nargs=-1, shell_complete=_completions)
@click.option("--glossary", is_flag=True, help="List the words that reports print.")
def command(words: tuple[str, ...], glossary: bool) -> None:
    """Describe a word of a report, a finding's code, a check or a setting.

    With no WORD, it describes every check and code.
    """
    if words:
        click.echo(reference.explain(" ".join(words)))
    else:
        click.echo(reference.glossary() if glossary else reference.page())
