"""What every probe's value is built on."""

from typing import ClassVar

import msgspec

IN_FORCE = "probe.in_force."
"""Followed by a setting's name: the value that the object doing the work had while it worked."""


class ProbeEvidence(msgspec.Struct, omit_defaults=True):
    name: ClassVar[str]
