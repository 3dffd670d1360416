"""Defines `manifest annotate`."""

import json
import sys
from typing import Any

import click

from asrun.api.annotate import annotate, retract
from asrun_verify.errors import CannotJudge
from asrun_verify.render import escape_controls


@click.command("annotate")
@click.argument("path")
@click.option("--field", multiple=True, metavar="NAME", help="A field that is wrong; repeatable.")
@click.option("--wrong", metavar="TEXT", help="What is wrong.")
@click.option("--not-wrong", metavar="TEXT", help="What is not affected. Left out, the confirmed is offered.")
@click.option("--not-wrong-confirmed", is_flag=True, help="Take that offer without being asked.")
@click.option("--right", multiple=True, metavar="NAME=VALUE", help="A field's right value; repeatable.")
@click.option("--evidence", metavar="TEXT", help="How it is known, or where to read more.")
@click.option("--supersedes", multiple=True, metavar="ID", help="A note that this one replaces; repeatable.")
@click.option("--retract", "retracted", metavar="ID", help="Withdraw this note, instead of correcting.")
@click.option("--reason", metavar="TEXT", help="With --retract: why.")
@click.option("--notes", metavar="STORE", help="A folder or URL. Default: ASRUN_NOTES, or PATH.notes.")
@click.option("--author", help="Default: ASRUN_AUTHOR, or the login name.")
@click.option("--key", metavar="PEM", help="Sign the note with this private key.")
def command(path: str, retracted: str | None, reason: str | None, **options: Any) -> None:
    """Write a correction beside a saved artifact, without changing it. Prints the note's id."""
    writer = {name: options.pop(name) for name in ("notes", "author", "key")}
    if retracted or reason:
        if not (retracted and reason) or any(options.values()):
            raise click.UsageError("--retract and --reason go together, and with no option of a correction")
        click.echo(retract(path, retracted, reason, **writer))
        return
    fields = options["field"]
    if not (fields and options["wrong"]):
        raise click.UsageError("a correction needs --field and --wrong")
    options["right"] = dict(_right(text, fields) for text in options["right"])
    if (accepted := options.pop("not_wrong_confirmed")) or options["not_wrong"] is None:
        offer = _offer(path, fields, writer["notes"])
        options["not_wrong"] = _agreed(offer, accepted, options["not_wrong"])
    click.echo(annotate(path, **options, **writer))


def _right(text: str, fields: tuple[str, ...]) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        if len(fields) > 1:
            raise click.UsageError(f"--right {text}: say which field, as NAME=VALUE")
        name, value = fields[0], text
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _offer(path: str, wrong: tuple[str, ...], notes: str | None) -> str | None:
    from asrun_verify.notes.store import existing_store
    from asrun_verify.verify import Options, verify

    report = verify(path, Options(notes=notes if existing_store(notes) else None))
    if report.findings and report.findings[0].code == "cannot-judge":
        raise CannotJudge(report.findings[0].message)
    names = [f.name for f in report.fields if f.verdict == "confirmed" and f.name not in wrong]
    return escape_controls(f"confirmed by the verifier: {', '.join(names)}") if names else None


def _agreed(offer: str | None, accepted: bool, own: str | None) -> str:
    if accepted and offer:
        return f"{own}; {offer}" if own else offer
    if sys.stdin.isatty():
        return str(click.prompt("What is not affected", default=own or offer, err=True))
    if offer is None:
        raise CannotJudge("no other field is confirmed; say what is not affected with --not-wrong")
    raise CannotJudge(
        f'say what is not affected with --not-wrong, or take "{offer}" with --not-wrong-confirmed'
    )
