"""Defines the evidence on the code and the files that the run read."""

from asrun_schema.probe_evidence.base import ProbeEvidence


class FileOpened(ProbeEvidence):
    """A file that a config names was opened by the run, or data files were loaded by `datasets`."""

    name = "probe.read"
    file: str
    named: bool
    late: bool = False
    """Whether it was first opened after a step of the training."""


class FileWritten(ProbeEvidence):
    """A file that a config names was written by the run."""

    name = "probe.written"
    file: str


class CommittedCode(ProbeEvidence):
    """The git blob id that each imported path has in the commit; None for a path that it lacks."""

    name = "probe.code.committed"
    commit: str
    blobs: dict[str, str | None]


IMPORTED_CODE = "probe.code.imported"
"""Maps each imported path to its git blob ids, with and without CRLF line ends."""
