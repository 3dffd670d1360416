"""Defines the evidence on which flags and config keys the program read."""

from typing import Literal

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence

How = Literal["read", "named", "escaped"]


class KeyUse(msgspec.Struct, omit_defaults=True):
    """A key was seen `read`, is `named` by code that may have read it, or `escaped` out of sight."""

    how: How
    where: str = ""
    """The first such place, as `file:line`."""
    first_step: int | None = None
    last_step: int | None = None
    """The optimizer steps that were done at the first and the last read. None where that is not known, as
    when a worker read it or the watching had to stop."""


class Mismatch(msgspec.Struct, omit_defaults=True):
    """In one section of a config: keys that no code names, and names that the program looked for instead."""

    unknown: list[str]
    wanted: list[str]
    dropped: bool = False
    """Whether a parser or a schema threw the unknown keys away."""


class Reads(ProbeEvidence):
    """What all the processes of one launcher had read when one of them ended.

    Uses go by a key's last part, so a read of `head.dropout` counts for `body.dropout` too.
    """

    name = "probe.reads"
    launcher: str
    events: int
    """Of a launcher's accounts, the one with the most events includes the others."""
    flags: dict[str, str] = {}
    keys: dict[str, str] = {}
    """The flags and the keys of files that were watched: the dotted name, and the name that its use has."""
    uses: dict[str, KeyUse] = {}
    mismatches: list[Mismatch] = []
    complete: bool = True
