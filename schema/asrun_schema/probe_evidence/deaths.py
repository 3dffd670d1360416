"""Defines the evidence on how a training came to an end that it was not meant to have."""

from asrun_schema.probe_evidence.base import ProbeEvidence


class Death(ProbeEvidence):
    """A process of the launch died, or saved while it handled an exception."""

    name = "probe.death"
    cause: str
    """Completes "the process ...". It never has an exception's message, which could quote the data."""
    rank: int = 0
    step: int | None = None
    """The steps that were done at such a save. A process that took more of them has recovered."""
