"""Defines the `manifest` command. Each subcommand is a module here, imported only when it is called."""

import atexit
import gc
import os
import sys
from importlib import import_module
from typing import Any

import click

from asrun.recorder.streams import forgiving
from asrun.version import __version__
from asrun_verify.errors import CannotJudge

_COMMANDS = [
    "verify",
    "rehearse",
    "run",
    "replay",
    "ablate",
    "preflight",
    "status",
    "recover",
    "show",
    "explain",
]
_COMMANDS += ["schema", "adopt", "annotate", "notes", "diff", "sign", "export"]


class _Commands(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the command as the process's entry point. Garbage collection is put off, since it frees nothing
        among the imports or at exit.
        """
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
        sys.stdout, sys.stderr = forgiving(sys.stdout), forgiving(sys.stderr)
        return super().__call__(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        for parameter in filter(_takes_a_path, command.params):
            parameter.type = click.Path(readable=False)  # It checks nothing, and the shell completes it.
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (CannotJudge, OSError) as error:  # A full disk must not exit as a failed run does.
            from asrun_verify.render import escape_controls

            click.echo(f"error: {escape_controls(str(error))}", err=True)
            _drop_unwritable_output()
            sys.exit(2)


def _takes_a_path(parameter: click.Parameter) -> bool:
    if isinstance(parameter, click.Argument):
        return parameter.type in (click.STRING, click.UNPROCESSED)
    return parameter.type is click.STRING and parameter.metavar in (
        "FILE",
        "DIR",
        "FOLDER",
        "PATH",
        "PEM",
        "STORE",
    )


def _drop_unwritable_output() -> None:
    """Discard output that cannot be written. Python would try it again at exit, and then exit with a status
    of its own.
    """
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="asrun")
def main() -> None:
    """Check that a training run did what it was configured to do.

    Exit status: 0 pass, 1 fail, 2 could not judge.
    """
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
