"""Defines the evidence on the steps around a training: what a command read, and what it made of that."""

from typing import Any, Literal

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence

StepKind = Literal["data", "merge", "gguf", "export", "other"]
InputKind = Literal["model", "adapter", "tokenizer", "folder", "file"]


class Error(msgspec.Struct, omit_defaults=True):
    """One that an input had when it was read, with its files at hand."""

    code: str
    message: str
    verdict: str | None = None
    field: str | None = None
    path: str | None = None
    asked: str | None = None
    observed: str | None = None
    next_step: str | None = None


class Input(ProbeEvidence):
    """An artifact that the command read."""

    name = "probe.input"
    path: str
    """From the output directory, where both lay in the working directory."""
    kind: InputKind
    sha256: str
    """A file's digest, a folder's artifact id, or the digest of a tokenizer's vocabulary."""
    size: int
    """In bytes, or in tokens."""
    seen: bool = True
    """False if it was only named."""
    record: str | None = None
    """The digest of its manifest, which is carried along."""
    launches: list[str] = []
    """Those of that record which made it."""
    checks: list[str] = []
    """Those that confirmed something with its files at hand."""
    errors: list[Error] = []
    text_sha256: str | None = None
    """Of a text file, with no BOM and LF line ends."""
    is_checkpoint: bool = False
    """Whether only a checkpoint was read, so that it does not matter how the run went on."""
    kept: dict[str, str] = {}
    """The digests, by path, of the models that its command made and that are still in this directory. With
    any, the command did not read it: it saved beside it."""
    original: str | None = None
    """The digest of its manifest as it was sealed, if a shorter one is carried."""
    unread: bool = False
    """Whether the command named it, and is known not to have read it."""
    unjudged: str | None = None
    """Why it could not be judged when it was read."""
    weights_gap: str | None = None
    """Why its weights were not confirmed when it was read."""
    copied: bool = False
    """Whether it is a file that the command names, and the command wrote one with the same bytes."""

    @property
    def step_id(self) -> str:
        """The id of the step that made it: its manifest's digest, or else its own."""
        return self.original or self.record or self.sha256


class ChainStep(ProbeEvidence):
    """A command that took no optimizer step."""

    name = "probe.step"
    kind: StepKind
    templates: list[str] = []
    """The digests of the chat templates that it rendered."""
    copied: list[str] = []
    """The digests of the weights files that it read."""
    older: list[str] = []
    """The sealed files that were in its directory already, and that it did not write."""


class Merge(ProbeEvidence):
    """Every element of the merged model, compared with base plus adapter when the step was sealed."""

    name = "probe.merge"
    tensors: int
    adapted: int
    moved: int
    """Of the adapted ones."""
    wrong: list[str]
    unknown: list[str] = []
    """The adapter's parts that could not be compared."""


class MergeBase(ProbeEvidence):
    """The fingerprints of the model that an adapter was trained on, and of the one that it was merged
    into."""

    name = "probe.merge_base"
    trained_on: str
    trained_tensors: dict[str, list[Any]]
    target: str
    target_tensors: dict[str, list[Any]]


class Converted(ProbeEvidence):
    """The model that a GGUF file was made from."""

    name = "probe.converted"
    tensors: dict[str, tuple[list[int], list[float]]]
    """Each one's shape, and a matrix's first values where they are known."""


class Staleness(ProbeEvidence):
    """Prepared data's inputs, as they were when the training that loaded it was launched."""

    name = "probe.staleness"
    data: str
    same: list[str] = []
    changed: list[str] = []
    unknown: list[str] = []
    templates: list[str] = []
