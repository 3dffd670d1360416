"""Defines `manifest notes`."""

import sys

import click

from asrun.api.annotate import read_history
from asrun.terminal import print_document, print_lines
from asrun_verify.notes.store import expected_notes
from asrun_verify.render import as_json
from asrun_verify.render.overviews import history_lines


@click.command("notes")
@click.argument("path")
@click.option("--format", "style", type=click.Choice(["text", "json"]), default="text", show_default=True)
@click.option("--notes", metavar="STORE", help="A store besides PATH.notes. Default: ASRUN_NOTES.")
@click.option("--notes-key", multiple=True, metavar="PEM", help="A trusted author's public key; repeatable.")
@click.option("--expect-note", multiple=True, metavar="ID", help="This note must be there; repeatable.")
def command(
    path: str, style: str, notes: str | None, notes_key: tuple[str, ...], expect_note: tuple[str, ...]
) -> None:
    """List the notes on an artifact, withdrawn ones included.

    Exits 1 when a note was edited or removed.
    """
    artifact, history = read_history(path, notes, notes_key)
    history.findings.extend(expected_notes([*history.notes, *history.others], expect_note))
    if style == "json":
        lists = {"notes": history.notes, "other_content": history.others, "findings": history.findings}
        print_document(as_json({"artifact_id": artifact.id, **lists}))
    else:
        print_lines(history_lines(str(artifact.id), history), sys.stdout)
    sys.exit(1 if any(finding.severity == "error" for finding in history.findings) else 0)
