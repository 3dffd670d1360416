"""Defines the evidence on evaluations, and when the framework logged and saved."""

from asrun_schema.probe_evidence.base import ProbeEvidence


class Evaluation(ProbeEvidence):
    """One evaluation of one set."""

    name = "probe.evaluation"
    label: str
    rows: int
    digest: str
    trained_on: int
    named: str | None = None
    """An opaque id of the set that was named."""
    named_rows: int | None = None
    skipped: str | None = None
    """Why `trained_on` may be too low, if some examples were left out."""


class Events(ProbeEvidence):
    """The steps after which the framework logged, evaluated or saved, since the last such observation."""

    name = "probe.events"
    steps: dict[str, list[tuple[int, int, int]]]
    """By kind, runs of first step, stride and count."""


class Metrics(ProbeEvidence):
    """What an evaluation reported, and the weights that it was made with."""

    name = "probe.metrics"
    step: int
    values: dict[str, float]
    weights: str
