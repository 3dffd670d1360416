"""Defines verdicts and findings as data: all that a renderer, or a reader of `--format json`, gets to see."""

from collections import Counter
from typing import Any, Literal

import msgspec

from asrun_schema.manifest import Launch, Origin
from asrun_schema.note import Note

Verdict = Literal["contradicted", "self-comparing", "inert", "unobserved", "unpaired", "confirmed", "waived"]
Severity = Literal["error", "warning", "note"]
Status = Literal["pass", "fail", "error"]
EXIT_CODES = {"pass": 0, "fail": 1, "error": 2}

WORST_FIRST: tuple[Verdict, ...] = (
    "contradicted",
    "self-comparing",
    "inert",
    "unobserved",
    "unpaired",
    "confirmed",
    "waived",
)
GAPS = WORST_FIRST[1:5]
"""Verdicts that say that evidence is missing, not that the run is wrong."""


class Finding(msgspec.Struct):
    """Holds something to tell the user. `manifest explain CODE` describes its kind."""

    code: str
    severity: Severity
    message: str
    verdict: Verdict | None = None
    field: str | None = None
    path: str | None = None
    asked: str | None = None
    observed: str | None = None
    source: str | None = None
    next_step: str | None = None
    fields: list[str] = []
    """The fields that a gathered finding stands for."""
    paths: list[str] = []
    """The files that a gathered finding stands for."""
    acknowledged: str | None = None
    """The reason that the policy gives for accepting it."""
    step: str | None = None
    """The id of the step of the chain that it is about, unless that is the directory's own."""


class PairReport(msgspec.Struct):
    """Holds what one check made of one field, in one launch."""

    check: str
    verdict: Verdict
    observed: str
    source: str = ""
    launch: str | None = None
    guard: bool = False
    """A guard only counts when it contradicts."""
    warning: str | None = None
    figures: dict[str, Any] = {}
    """Numbers derived from the evidence, in strict JSON, for drawing and comparing."""
    crashed: bool = False
    """Whether a bug in a built-in check kept it from judging."""
    never_reached: bool = False
    """Whether it is unobserved because the run never came to the point at which the setting acts."""
    next_step: str | None = None
    """What to do about this contradiction, if that is not what the check says in general."""


class FieldReport(msgspec.Struct):
    """Holds a field and the worst verdict of its pairs."""

    name: str
    verdict: Verdict
    origin: Origin
    asked: Any
    """The configured value, in strict JSON."""
    source: str
    setting: str | None = None
    pairs: list[PairReport] = []
    waiver: str | None = None
    never_reached: bool = False
    """Whether it is unobserved only because the run never came to the point at which it acts."""


class Coverage(msgspec.Struct, rename={"self_comparing": "self-comparing"}):
    """Counts the settings that the user set, and how many of those have each verdict."""

    typed: int = 0
    contradicted: int = 0
    self_comparing: int = 0
    inert: int = 0
    unobserved: int = 0
    unpaired: int = 0
    confirmed: int = 0
    waived: int = 0
    never_reached: int = 0
    """A part of `unobserved`."""

    @classmethod
    def of(cls, fields: list[FieldReport]) -> "Coverage":
        typed = [field for field in fields if field.origin != "default"]
        counts = Counter(field.verdict.replace("-", "_") for field in typed)
        return cls(len(typed), never_reached=sum(field.never_reached for field in typed), **counts)


class NoteReport(msgspec.Struct):
    """Holds a note, and whether it is still active."""

    id: str
    state: Literal["standing", "retracted", "superseded"]
    note: Note
    signed: bool | None = None
    """Whether one of the keys given with --notes-key signed it. None when no key was given."""


class StepReport(msgspec.Struct):
    """Describes one command of the chain that made the directory."""

    name: str
    kind: str
    id: str
    """The digest of its manifest, or its artifact id if it has none."""
    artifact_id: str | None
    command: list[str]
    inputs: dict[str, str]
    """The digests of what it read, by name."""
    parents: list[str]
    """The ids of the steps that made those."""
    coverage: Coverage
    confirmed: list[str]
    place: Literal["earlier", "own", "later", "beside"] = "earlier"
    """`beside` is an earlier run whose model is still in the directory, or an ancestor of that."""
    errors: int = 0
    not_recomputed: list[str] = []
    """The checks that passed when it was read, and that need its files."""
    unjudged: str | None = None
    """Why it got no verdict."""
    weights_gap: str | None = None
    """Why its weights were not confirmed."""
    fields: list[FieldReport] = []
    """The settings that the user set for it, and the others that were confirmed or contradicted."""
    unrecorded: list[str] = []
    """The models that it read, and of whose making no record was found."""
    input_folders: dict[str, str] = {}
    """For a model file that lies in another input, the name of that folder."""


class ReplayReport(msgspec.Struct):
    """Holds what `manifest replay` found of one loaded file or one server."""

    subject: str
    file: str | None
    """What was loaded, as a path within the artifact. None for a server."""
    fields: list[FieldReport]
    note: str | None = None
    """The id of the note that holds it."""


class RehearsedTest(msgspec.Struct):
    """Holds what one test of `manifest rehearse` found."""

    check: str
    field: str
    outcome: Literal["broken", "doubtful", "held", "inert", "not tested"]
    """`broken` is an error, and `doubtful` a warning. An `inert` test could not have failed."""
    observed: str


class Results(msgspec.Struct):
    """Holds the result of verifying one directory."""

    status: Status
    """`pass`, `fail`, or `error` if it could not be judged."""
    mode: Literal["recorded", "reconstructed", "preflight", "experiment", "rehearsal", "replay"]
    """What it was judged from."""
    path: str
    """What was judged."""
    fields: list[FieldReport] = []
    """Each has a `name`, a `verdict`, the value that was `asked`, and its `pairs`."""
    findings: list[Finding] = []
    """Errors first. Each has a `code`, a `severity`, a `message`, and a `field` or a `path`."""
    launches: list[Launch] = []
    """The launches that the saved weights descend from."""
    notes: list[NoteReport] = []
    """The later statements about the artifact."""
    artifact_id: str | None = None
    """The digest of the files that ship."""
    manifest_digest: str | None = None
    """What `--expect` takes."""
    signed_by: str | None = None
    """The SHA-256 of the public key, when its signature holds for every file."""
    skipped: list[str] = []
    """The files whose content `--quick` left unread."""
    coverage: Coverage = msgspec.field(default_factory=Coverage)
    """How many settings the user set (`typed`), and how many of those have each verdict."""
    not_checked: dict[str, str] = {}
    """What a reader could take for checked, and was not: under the keys `weights`, `log` and `history`."""
    to_acknowledge: list[list[str]] = []
    """For each error about a field, the lines that would accept it in the policy."""
    chain: list[StepReport] = []
    """Oldest first. Empty for a training that read nothing recorded, and that no step has added to."""
    replays: list[ReplayReport] = []
    """What `manifest replay` found."""
    rehearsed: list[RehearsedTest] = []
    """What each test of `manifest rehearse` found."""
    other_folders: list[str] = []
    """The other folders into which the same command saved the model. Each has a verdict of its own."""

    @property
    def ok(self) -> bool:
        """Whether the status is `pass`."""
        return self.status == "pass"
