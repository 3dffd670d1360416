"""Defines `manifest verify`."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from asrun.api.verify import with_spooled_record
from asrun.commands import _report_files
from asrun.terminal import print_document, print_lines, print_report, progress_bar
from asrun_verify.errors import CannotJudge
from asrun_verify.render import as_json
from asrun_verify.render.rows import Tally
from asrun_verify.report import Report, cannot_judge
from asrun_verify.values.secrets import redact
from asrun_verify.verdicts import EXIT_CODES, Status
from asrun_verify.verify import Options, verify_or_explain

_DOCUMENTS = ["markdown", "junit", "sarif", "html"]
"""Each is a module of `asrun_verify.render`."""
STYLES = ["text", "json", *_DOCUMENTS]


class AnswersInJson(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse the arguments, and answer bad usage with a document too if JSON was asked for."""
        wants_json = "--format json" in " ".join(args).replace("=", " ")
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if wants_json:
                print_reports([cannot_judge("", error.format_message())], "json")
            raise


@click.command("verify", cls=AnswersInJson)
@click.argument("directory")
@click.option("--format", "style", type=click.Choice(STYLES), default="text", show_default=True)
@_report_files.option
@click.option(
    "--strict", is_flag=True, help="Fail unless each typed setting is confirmed, waived or not reached."
)
@click.option("--all", is_flag=True, help="List every field with its reason, defaults included.")
@click.option("--config", metavar="FILE", help="The config that the run was meant to follow.")
@click.option("--policy", metavar="FILE", help="Pairs, waivers and requirements. Default: [tool.asrun].")
@click.option("--notes", metavar="STORE", help="A store besides DIRECTORY.notes. Default: ASRUN_NOTES.")
@click.option("--expect", metavar="DIGEST", help="The manifest must be there, and have this SHA-256.")
@click.option("--base", metavar="DIR", help="The base model, to see which tensors moved.")
@click.option("--adapter", metavar="DIR", help="With --base: the adapter that DIRECTORY is the merge of.")
@click.option("--data", metavar="PATH", help="Encoded examples, to count the loss tokens again.")
@click.option("--baseline", metavar="DIR", help="A healthy recorded run, to compare step times with.")
@click.option("--quick", is_flag=True, help="Check only the size of files over 16 MiB, and say so.")
@click.option("--signature", metavar="FILE", help="A model signing bundle that must hold for every file.")
@click.option("--public-key", metavar="PEM", help="The key that must have made --signature.")
@click.option("--notes-key", multiple=True, metavar="PEM", help="A trusted author of notes; repeatable.")
@click.option("--expect-note", multiple=True, metavar="ID", help="This note must be there; repeatable.")
@click.option("--recursive", "-r", is_flag=True, help="Verify every run under DIRECTORY.")
@click.option("--jobs", type=click.IntRange(1), metavar="N", help="With --recursive: runs at once.")
@click.option("--scheduler", metavar="ADDRESS", help="With --recursive: verify on this Dask cluster.")
def command(
    directory: str,
    style: str,
    report_files: list[Path],
    recursive: bool,
    jobs: int | None,
    scheduler: str | None,
    **options: Any,
) -> None:
    """Judge a run's directory or URL, recorded or not."""
    if not options["adapter"]:  # Only a merge multiplies matrices, and idle BLAS threads spin.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if recursive:
        sys.exit(EXIT_CODES[_fleet(directory, style, report_files, Options(**options), jobs, scheduler)])
    if jobs or scheduler:
        report = cannot_judge(directory, "--jobs and --scheduler go with --recursive")
    else:
        with progress_bar() as progress:
            report = with_spooled_record(verify_or_explain(directory, Options(**options), progress))
    print_reports([report], style, options["all"])
    _report_files.write([report], report_files)
    sys.exit(EXIT_CODES[report.status])


def print_reports(reports: list[Report], style: str, everything: bool = False) -> None:
    if style in _DOCUMENTS:
        print_document(_report_files.document(reports, style))
    for report in reports:
        unusable = any(finding.code == "cannot-judge" for finding in report.findings)
        if style == "json":
            print_document(as_json(report))
        elif style == "text" or unusable:
            print_report(report, sys.stderr if unusable else sys.stdout, everything)


def _fleet(
    root: str, style: str, files: list[Path], options: Options, jobs: int | None, scheduler: str | None
) -> Status:
    """Verify every run under a root.

    Standard output holds the format that was asked for and nothing else; the rest goes to stderr.
    """
    from asrun_verify.batch import verify_all
    from asrun_verify.render.overviews import fleet_table, run_line

    tally, kept = Tally(), []
    try:
        for report in map(with_spooled_record, verify_all(root, options, jobs, scheduler)):
            tally.add(report)
            if style == "json":
                print_reports([report], style)
            elif style == "text":
                print_lines([run_line(report)], sys.stdout)
            if files or style in _DOCUMENTS:
                kept.append(report)
    except CannotJudge as error:
        print_reports(refused := [cannot_judge(redact(root), str(error))], style)
        _report_files.write(refused, files)
        return "error"
    kept.sort(key=lambda report: report.path)
    if kept and style in _DOCUMENTS:
        print_reports(kept, style)
    _report_files.write(kept, files)
    click.echo(fleet_table(tally), err=style != "text")
    return tally.status
