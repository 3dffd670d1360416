"""Describes a folder that is to get a record."""

from dataclasses import dataclass, field
from pathlib import Path

from asrun.publishing.launches import LaunchGroup
from asrun_schema.evidence import Row


@dataclass
class Destination:
    """A folder that is to get a command's record."""

    directory: Path
    groups: list[LaunchGroup]
    """The spooled launches that its record is made of, oldest first."""
    others: list[Path] = field(default_factory=list)
    """The other folders that get the same command's record."""
    is_a_part: bool = False
    """Whether only it and the others together hold the model."""
    resumes_from: list[Path] = field(default_factory=list)
    """Folders whose `provenance/` may hold the launches that these continue."""
    inputs: dict[str, list[Row]] = field(default_factory=dict)
    """What each launch read, by its id, once that has been worked out for the seal."""
    earlier: list[str] = field(default_factory=list)
    """The files that the record's repository on a hub had before the command, which are not in the folder."""
