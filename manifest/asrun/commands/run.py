"""Defines `manifest run`."""

import sys
from pathlib import Path

import click

from asrun.api.auto import open_spool_folder
from asrun.commands import _report_files
from asrun.launcher.execute import execute, open_log, require_program
from asrun.launcher.finish import finish, put_records_back
from asrun.launcher.watching import watching
from asrun.recorder.journal import warn
from asrun_schema.manifest import Code
from asrun_verify.errors import CannotJudge
from asrun_verify.render.rows import Tally
from asrun_verify.report import cannot_judge
from asrun_verify.values.wording import listed
from asrun_verify.verdicts import EXIT_CODES


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--dir", "directory", metavar="DIR", help="The output directory. Default: the trainer's.")
@click.option("--config", metavar="FILE", help="The script's config; each of its keys becomes a field.")
@click.option("--policy", metavar="FILE", help="Pairs, waivers and requirements. Default: [tool.asrun].")
@click.option(
    "--input",
    "inputs",
    multiple=True,
    type=click.Path(exists=True),
    metavar="PATH",
    help="A file or folder that the command reads where asrun cannot see it; repeatable.",
)
@click.option("--check", is_flag=True, help="If COMMAND succeeds, exit with the verdict's status.")
@click.option("--fail-fast", is_flag=True, help="Stop every rank at a fault that no later step can clear.")
@click.option("--track", is_flag=True, help="Add the verdict to the run's W&B, MLflow or TensorBoard log.")
@_report_files.option
@click.option("--require-clean", is_flag=True, help="Refuse to start unless the checkout is clean.")
@click.option(
    "--log", metavar="FILE", help="Copy the output here. An earlier FILE is kept as FILE.1, FILE.2, ..."
)
def command(
    words: tuple[str, ...],
    directory: str | None,
    config: str | None,
    policy: str | None,
    inputs: tuple[str, ...],
    check: bool,
    fail_fast: bool,
    track: bool,
    report_files: list[Path],
    require_clean: bool,
    log: str | None,
) -> None:
    """Record an unmodified command, seal its directory and print the verdict.

    It exits as COMMAND did. With --check, a COMMAND that succeeded gives 0 for a pass, 1 for a failure, and 2
    if nothing could be judged.
    """
    require_program(words)
    logs = (Path(log).resolve(), *Path(log).resolve().parent.glob(f"{Path(log).name}.*")) if log else ()
    scripts = [Path(word).resolve().parent for word in words if word.endswith(".py") and Path(word).is_file()]
    try:
        spool_folder = open_spool_folder(
            list(words), [*scripts[:1], Path.cwd()], directory, config, policy, fail_fast, logs, inputs, track
        )
    except OSError as error:
        raise CannotJudge(f"no spool can be written ({error.strerror}); set ASRUN_SPOOL") from None
    try:
        if require_clean:
            _require_clean(spool_folder.launcher.identity.code)
        with watching(spool_folder):
            spool_folder.launcher.exit_code = execute(words, spool_folder, open_log(logs[0]) if log else None)
    except (CannotJudge, SystemExit):
        put_records_back(spool_folder)
        spool_folder.remove()
        raise
    reports, status = finish(spool_folder, logs), spool_folder.launcher.exit_code
    if reports is not None:  # Else the node with rank 0 has the verdict.
        reports = reports or [
            cannot_judge(directory or "", f"no folder was sealed; the command's status was {status}")
        ]
        try:
            _report_files.write(reports, report_files)
        except CannotJudge as error:
            warn(str(error))
        status = status or (EXIT_CODES[Tally([*reports]).status] if check else 0)
    sys.exit(status)


def _require_clean(code: Code) -> None:
    if code.state == "unknown":
        raise CannotJudge(f"--require-clean: the state of the checkout is unknown: {code.reason}")
    if code.state == "dirty":
        click.echo(
            f"--require-clean: not launched, because of uncommitted files: {listed(code.changed, 8)}",
            err=True,
        )
        sys.exit(1)
