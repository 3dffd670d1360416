"""Defines `--report FILE`, which writes a report in the format that the file's suffix names."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import click

from asrun_verify.errors import CannotJudge
from asrun_verify.render import as_json
from asrun_verify.verdicts import Results

_FORMATS = {".html": "html", ".md": "markdown", ".xml": "junit", ".sarif": "sarif", ".json": "json"}


def _known(_context: click.Context, _option: click.Parameter, names: tuple[str, ...]) -> list[Path]:
    for name in names:
        if Path(name).suffix not in _FORMATS:
            raise click.BadParameter(f"{name} must end in one of {', '.join(_FORMATS)}")
    return [*map(Path, names)]


option = click.option(
    "--report",
    "report_files",
    multiple=True,
    metavar="FILE",
    callback=_known,
    help="Also write the report to a .html, .md, .json, .sarif or .xml (JUnit) file; repeatable.",
)


def document(reports: Sequence[Results], style: str) -> str:
    if style == "json":
        return "\n".join(map(as_json, reports))
    return str(import_module(f"asrun_verify.render.{style}").document(list(reports)))


def write(reports: Sequence[Results], paths: Sequence[Path]) -> None:
    """Write each file. Raises `CannotJudge` if one cannot be written."""
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(document(reports, _FORMATS[path.suffix]) + "\n", "utf-8")
        except OSError as error:
            raise CannotJudge(f"--report {path}: {error.strerror}") from None
