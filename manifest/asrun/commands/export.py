"""Defines `manifest export`."""

from typing import Any

import click

from asrun.terminal import print_document, progress_bar
from asrun_verify.errors import CannotJudge
from asrun_verify.record.launches import read_manifest
from asrun_verify.record.seal import take_seal
from asrun_verify.render import as_json
from asrun_verify.render.markdown import model_card
from asrun_verify.report import Report
from asrun_verify.signing.slsa import statement
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files
from asrun_verify.verify import Options, verify_files

_BROKEN_SEAL = ("file-changed", "file-missing", "file-added", "manifest-altered", "unsealed")


@click.command("export")
@click.argument("directory")
@click.option(
    "--format", "style", type=click.Choice(["in-toto", "model-card"]), default="in-toto", show_default=True
)
@click.option("--key", metavar="PEM", help="Sign the in-toto statement, in a DSSE envelope.")
@click.option("--builder", metavar="URI", help="The SLSA builder id: the platform that ran the training.")
@click.option("--config", metavar="FILE", help="As for `manifest verify`.")
@click.option("--policy", metavar="FILE", help="As for `manifest verify`.")
@click.option("--notes", metavar="STORE", help="As for `manifest verify`.")
@click.option("--base", metavar="DIR", help="As for `manifest verify`.")
def command(directory: str, style: str, key: str | None, builder: str | None, **options: Any) -> None:
    """Print SLSA provenance, or a section for a model card. Both carry the verdict."""
    if style == "model-card" and (key or builder):
        raise click.UsageError("--key and --builder are for --format in-toto")
    with progress_bar() as progress:
        files = Files(open_tree(directory), progress)
        shipped = take_seal(files.scanner, shipped_only=True)
        report = verify_files(files, Options(all=style == "in-toto", **options))
    _refuse_other_files(report, bool(shipped.files))
    if style == "model-card":
        report.artifact_id = report.artifact_id or shipped.artifact_id
        print_document(model_card(report))
        return
    found = read_manifest(files.tree)
    text = as_json(statement(report, shipped, found[0] if found else None, builder), indent=1)
    if key:
        from asrun_verify.signing import bundle

        text = as_json(bundle.envelope(text.encode(), bundle.private_key(key)))
    print_document(text)


def _refuse_other_files(report: Report, has_files: bool) -> None:
    """Refuse a directory that has changed: the record would vouch for files that its run did not make."""
    if not has_files:
        raise CannotJudge(f"{report.path} holds no file")
    earlier = {step.id for step in report.chain if step.place == "earlier"}
    for finding in report.findings:
        if finding.code in _BROKEN_SEAL and finding.severity == "error" and finding.step not in earlier:
            raise CannotJudge(f"{report.path} is not what its record describes: {finding.message}")
