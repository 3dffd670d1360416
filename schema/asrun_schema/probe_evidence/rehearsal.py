"""Defines the evidence on what the tests of `manifest rehearse` measured."""

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence


class Measure(msgspec.Struct, omit_defaults=True):
    """One experiment, whose difference is no more than rounding if the property holds."""

    held: str
    """What to tell the user if it holds."""
    broken: str
    """What to tell the user if it does not."""
    difference: float
    noise: float
    """The difference that rounding makes."""
    control: float
    """The difference when the property is broken on purpose."""


class Rehearsed(ProbeEvidence):
    """What one test found."""

    name = "probe.rehearsal"
    test: str
    """The id of the check that judges it."""
    measures: list[Measure] = []
    """The first is the test itself. Each later one repeats it without something that may rightly cause a
    difference, such as batch norm."""
    skipped: str | None = None
    """Why there is no measure."""
    failed: bool = False
    """Whether the test may apply, and could not be carried out."""
    key: str | None = None
    """The user's key that the test changed."""
    module: str | None = None
    """The first module at which the difference appears."""
    may_be_meant: str | None = None
    """Why a design could mean the difference, which makes it a warning."""
