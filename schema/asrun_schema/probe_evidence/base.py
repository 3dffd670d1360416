"""Defines what every probe's value is built on, and how a kind of evidence is named."""

from typing import ClassVar, NamedTuple

import msgspec

IN_FORCE = "probe.in_force."
"""Followed by a setting's name: the value that the object doing the work had while it worked."""


class ProbeEvidence(msgspec.Struct, omit_defaults=True):
    """A value that a probe records. A subclass's `name` is what it is stored under."""

    name: ClassVar[str]


class Untyped(NamedTuple):
    """Something that the recorder can fail to record, and that is no `ProbeEvidence`."""

    name: str


EvidenceKind = type[ProbeEvidence] | Untyped
"""Code names evidence by one of these, so that a wrong name is an error where it is written."""
FLAGS = Untyped("probe.flags")
"""The settings on the command line and in config files."""
ARGUMENTS = Untyped("probe.arguments")
"""The settings that the script passes to a library."""
REQUESTS = Untyped("probe.requests")
"""All settings, as they are written when a training begins."""
STEPS = Untyped("probe.steps")
"""The row of each optimizer step."""
EARLY_FAULTS = Untyped("probe.early")
FILES = Untyped("probe.files")
"""The files that the command reads and writes."""
HUB_UPLOADS = Untyped("probe.upload")
UNSAMPLED_SHAPES = Untyped("probe.shapes")
"""It is marked as missing once the batches have had too many shapes for a look at each."""
COMPILED_REGIONS = Untyped("probe.compiled")


def effective(*settings: str) -> tuple[Untyped, ...]:
    """Name the evidence that holds the values which these settings had where they were used."""
    return tuple(Untyped(IN_FORCE + setting) for setting in settings)
