"""Defines `provenance/manifest.json`: what was configured, how each field is paired, and the seal."""

from typing import Annotated, Any, Literal

import msgspec

Sha256 = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$", max_length=64)]
Name = Annotated[str, msgspec.Meta(min_length=1)]
Reason = Annotated[str, msgspec.Meta(pattern=r"\S")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53 - 1)]
LaunchId = Annotated[str, msgspec.Meta(pattern="^[0-9A-Za-z][0-9A-Za-z_.-]*$")]
Origin = Literal["declared", "captured", "default"]
Role = Literal["shipped", "checkpoint", "log", "card", "evidence"]

VERSION = 1
PROVENANCE = "provenance"
MANIFEST_PATH = "provenance/manifest.json"
ANCESTORS = "provenance/ancestors"
CARRIED_NOTES = "provenance/ancestors/notes"
STEPS = "provenance/steps"
STEP_EVIDENCE = "step.jsonl"
COMMAND_LINE = "the command line"
"""The `where` of a value that was typed as a flag or an override."""


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """Readers ignore keys that they do not know: a key that changes a verdict needs a new version."""


class CheckRef(Record, frozen=True):
    """A check by id, version and parameters: never code, and never an import path."""

    id: Name
    version: Count
    params: dict[str, Any] = {}


class Paired(Record, frozen=True, tag="paired", tag_field="kind"):
    """The field takes the worst verdict of these checks."""

    checks: Annotated[list[CheckRef], msgspec.Meta(min_length=1)]


class Waived(Record, frozen=True, tag="waived", tag_field="kind"):
    """A stated reason says why the field needs no pair."""

    reason: Reason


class Unpaired(Record, frozen=True, tag="unpaired", tag_field="kind"):
    """Nothing was put in place to see this field take effect."""


Pairing = Paired | Waived | Unpaired


class Source(Record, frozen=True):
    """Where a value was configured."""

    where: str
    """For people: `train.py:12`, `config.yaml`, `TrainingArguments`."""
    sha256: Sha256 | None = None
    """The digest of the file that held the configured value."""
    path: str | None = None
    """The artifact that is, by any link, the very file that the configured value names or came from."""
    expression: str | None = None
    """The source expression of the configured value, with its literal texts blanked."""


class Field(Record, frozen=True):
    """A configured setting, or another claim about the run."""

    name: Name
    value: Any
    origin: Origin
    source: Source
    pairing: Pairing
    setting: Name | None = None
    """The conventional name of what the field sets, such as `learning_rate` for `optim.lr`."""
    launch: LaunchId | None = None
    """Absent for a field that was reconstructed from the directory."""


class Code(Record, frozen=True):
    """The state of the checkout when the launch began."""

    state: Literal["clean", "dirty", "unknown"]
    commit: str | None = None
    diff_sha256: Sha256 | None = None
    changed: list[str] = []
    """Paths that differ from the commit or are untracked; the first 200."""
    reason: str | None = None
    """Why the state is unknown."""


class Identity(Record, frozen=True):
    """What was launched."""

    started: float
    """Seconds since the Unix epoch."""
    code: Code
    command: list[str] = []
    libraries: dict[str, str] = {}
    sampled: Literal["start", "save"] = "start"


class Launch(Record, frozen=True):
    """One start of the training command, over all its ranks and nodes."""

    id: LaunchId
    identity: Identity
    evidence: list[str]
    """The evidence files of its processes."""
    world_size: Count = 1
    continues: LaunchId | None = None
    first_step: Count = 0
    """The optimizer steps that were already done when it began."""
    exit_code: int | None = None


class Chunk(msgspec.Struct, frozen=True, array_like=True):
    """The bytes from the previous chunk's end, or the file's start, up to `end`."""

    end: Count
    sha256: Sha256


class SealedFile(Record, frozen=True):
    """One file as it was stored. Only a checkpoint may vanish, and only a log may grow."""

    path: Name
    size: Count
    sha256: Sha256
    role: Role = "shipped"
    chunks: list[Chunk] = []


class Seal(Record, frozen=True):
    """The digests of the artifacts and the evidence, taken by one process."""

    algorithm: Literal["sha256"]
    artifact_id: Sha256
    sealed: float
    """Seconds since the Unix epoch."""
    files: list[SealedFile]


class Manifest(Record, frozen=True):
    """An asrun provenance manifest. The saved weights come from the last launch."""

    format: Literal["asrun-manifest"]
    version: Literal[1]
    producer: str
    launches: list[Launch]
    fields: list[Field]
    seal: Seal | None = None
    """Absent while the run lasts, and after one that was killed."""
