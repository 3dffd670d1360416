"""Writes reports as one HTML file that runs no script and fetches nothing."""

import shlex
from pathlib import Path
from typing import Any

import jinja2

from asrun_verify.render import charts, escape_controls, rows
from asrun_verify.signing.slsa import timestamp
from asrun_verify.verdicts import Results


def _finalize(value: Any) -> Any:
    return escape_controls(value) if type(value) is str else value


def document(reports: list[Results]) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    template = environment.from_string(Path(__file__).with_name("report.html.jinja").read_text("utf-8"))
    return template.render(
        reports=reports,
        tally=rows.Tally(reports),
        rows=rows,
        charts=charts,
        timestamp=timestamp,
        command=shlex.join,
    )
