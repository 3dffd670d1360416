"""Defines evidence files: JSON lines, each a positional row whose first item names its kind.

One process writes one file, and only appends. Readers ignore items past the ones that they know.
"""

from typing import Any, Literal

import msgspec

from asrun_schema.manifest import Count, Field, Name, Record

Label = Literal["reported", "probe", "artifact"]
Figure = float | Literal["nan", "inf", "-inf"] | None


class Row(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One line of an evidence file."""


class Stamp(Record, frozen=True):
    """Who wrote an evidence file. The library takes it; a caller cannot claim one."""

    id: Name
    pid: Count
    started: float
    rank: Count = 0
    world_size: Count = 1
    worker: bool = False
    """Whether another process of the run forked or spawned this one."""
    host: str = ""
    """An opaque id of the machine's boot and its space of process ids."""
    ticks: Count | None = None
    """The kernel's start time of the process, which tells it from a later one with its pid."""
    rendezvous: str | None = None
    """An opaque id that the ranks of one launch share."""


class Header(Row, frozen=True, tag="header"):
    """The first row of every file. A later one restates the stamp, once the process knows its rank."""

    version: Count
    stamp: Stamp


class Request(Row, frozen=True, tag="request"):
    """A field as it was configured. A later row for the name replaces it; only a declared one replaces a
    declared one."""

    field: Field


class Resolved(Row, frozen=True, tag="resolved"):
    """What a framework says that a field, or the setting of that name, became."""

    name: Name
    value: Any
    where: str


class Site(Row, frozen=True, tag="site"):
    """A place that observes, stated once and then referred to by its number."""

    number: Count
    name: Name
    label: Label
    where: str
    expression: str | None = None
    config: str | None = None
    """The type of the config object that the expression reads, if it reads one."""
    relayed: bool = False
    """Whether a worker took the observation, and this process passes it on from a cache's stamp."""


class Observation(Row, frozen=True, tag="o"):
    """A raw value. `step` is set when it was taken inside that step."""

    site: Count
    value: Any
    step: Count | None = None
    times: Count = 1


class Repeat(Row, frozen=True, tag="r"):
    """The site's last observation again, inside a step if and only if that one was."""

    site: Count


class Columns(Row, frozen=True, tag="columns"):
    """The names of the figures in the step rows that follow."""

    names: list[str]


class Step(Row, frozen=True, tag="s"):
    """One optimizer step, numbered from 1 over all launches."""

    number: Count
    seconds: float
    at: float
    """When it ended, in seconds after the process's stamp was taken."""
    tokens: Count | None = None
    """The size of its input, padding included."""
    figures: list[Figure] = []


class Resume(Row, frozen=True, tag="resume"):
    """The launch goes on from a checkpoint that was taken after this many steps."""

    step: Count


class Trouble(Row, frozen=True, tag="trouble"):
    """Why there is no evidence under this name, or those that start with it and a dot; "" is all."""

    name: str
    reason: str
    failed: bool = False
    """Whether the recorder itself failed. If not, the run gave it nothing that it could observe."""


class End(Row, frozen=True, tag="end"):
    """The process finished recording."""

    time: float


AnyRow = Header | Request | Resolved | Site | Observation | Repeat | Columns | Step | Resume | Trouble | End
