"""`asrun.verify`."""

from typing import Any

from asrun_verify import verify as verifier
from asrun_verify.report import Report


class Failed(Exception):
    """A report that is not a pass, raised only when the caller gave `check=True`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def verify(directory: verifier.Location, **options: Any) -> Report:
    """Judge a run's directory. The options are those of `manifest verify`, such as `strict=True`.

    Bad input does not raise: the report's status is then "error", and a finding names the cause.
    """
    return verifier.verify(directory, verifier.Options(**options))
