"""Defines the evidence on how a training came to an end that its own process could not record."""

from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.training import Ending


class Death(ProbeEvidence):
    """A process of the launch died, or saved while it handled an exception."""

    name = "probe.death"
    cause: str
    """Completes "the process ...". It never has an exception's message, which could quote the data."""
    rank: int = 0
    step: int | None = None
    """The steps that were done at such a save. A process that took more of them has recovered."""


class Finished(ProbeEvidence):
    """A worker left its loop after this step. If it took no more and was killed, this is how it ended."""

    name = "probe.finished"
    step: int
    ending: Ending


class Stopped(ProbeEvidence):
    """`--fail-fast` told every rank to stop after this step."""

    name = "probe.stopped"
    step: int
    checks: list[str]
    """The checks that found the faults."""
