"""Verifies a directory from Python, for `asrun.verify`."""

import shlex
from pathlib import Path
from typing import Any

from asrun_schema.manifest import MANIFEST_PATH
from asrun_verify import verify as verifier
from asrun_verify.report import Report
from asrun_verify.verdicts import Finding


class Failed(Exception):
    """Carries a report that is no pass. It is raised only when the caller gave `check=True`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def verify(directory: verifier.Location, **options: Any) -> Report:
    """Judge a run's directory. The options are those of `manifest verify`, such as `strict=True`.

    Bad input does not raise: the report's status is then "error", and a finding names the cause.
    """
    return with_spooled_record(verifier.verify(directory, verifier.Options(**options)))


def with_spooled_record(report: Report) -> Report:
    """Fail a directory that looks unrecorded, if its record still waits in a spool on this machine."""
    if report.mode == "reconstructed":
        from asrun.publishing.unpublished import has_unpublished_record

        if has_unpublished_record(Path(report.path).resolve()):
            message = "the record was never sealed: its launch is still running, or was killed"
            command = shlex.join(["manifest", "recover", report.path])
            next_step = f"`manifest status` says which. To judge a killed one: {command}"
            unsealed = Finding("unsealed", "error", message, path=MANIFEST_PATH, next_step=next_step)
            report.findings = [
                unsealed,
                *(each for each in report.findings if each.code != "nothing-checkable"),
            ]
            report.status, report.not_checked = "fail", {}
    return report
