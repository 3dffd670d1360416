"""Defines notes: later statements about an artifact, bound to its id and kept outside it."""

from typing import Any, Literal

from asrun_schema.manifest import Manifest, Name, Reason, Record, Sha256


class Correction(Record, frozen=True, tag="correction", tag_field="kind"):
    """Says what is wrong with some fields, and what is not. It fails them until it is retracted."""

    fields: list[Name]
    wrong: Reason
    not_wrong: Reason
    right: dict[str, Any] = {}
    """The right value, by field."""
    evidence: str | None = None


class Retraction(Record, frozen=True, tag="retraction", tag_field="kind"):
    """Withdraws an earlier note."""

    note: Sha256
    reason: Reason


class Adoption(Record, frozen=True, tag="reconstructed", tag_field="kind"):
    """A manifest reconstructed after the fact, with a seal of the directory as it was then."""

    manifest: Manifest


class Measured(Record, frozen=True, tag="measurement", tag_field="kind"):
    """Fields measured on the sealed artifact afterwards, with the observations that they are paired with."""

    manifest: Manifest
    observations: dict[str, list[Any]]


Statement = Correction | Retraction | Adoption | Measured


class Marks(Record, frozen=True):
    """What the artifact is still known by after a change has given it another id."""

    weights: dict[str, Sha256] = {}
    """The digests of its weight files, by path."""
    records: list[Sha256] = []
    """The digests of the files that only this run wrote, such as `trainer_state.json`."""
    place: Sha256 | None = None
    """An opaque id of its location."""


class Note(Record, frozen=True):
    """An asrun note. Its id, and the stem of its file's name, is the SHA-256 of the file."""

    format: Literal["asrun-note"]
    version: Literal[1]
    artifact_id: Sha256
    author: str
    time: str
    """RFC 3339, in UTC."""
    previous: list[Sha256]
    """The notes on this artifact that the writer could see."""
    statement: Statement
    supersedes: list[Sha256] = []
    marks: Marks | None = None
