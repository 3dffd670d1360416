"""Defines what the command, a trial's supervisor and its processes tell each other in JSON files."""

from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from asrun_schema.manifest import Field
from asrun_schema.probe_evidence.experiments import Stage, Text
from asrun_schema.probe_evidence.rehearsal import Rehearsed

HOST_VARIABLE = "ASRUN_TRIAL_HOST"
GUARD_VARIABLE = "ASRUN_TRIAL_GUARD"
"""The variable that names the folder which a trial may write into, if it works in copies."""
EXITING = "exiting"
"""The file that a trial's program leaves when it has ended. It is empty unless the program failed."""
VARIABLES = "variables"
"""The file in which the processes of a trial list the environment variables that they use."""
Containment = Literal["view", "copy"]
"""How a trial is kept from the user's files: by a copy-on-write view of the machine, or by copies."""
Rehearsal = Literal["tests", "first step", "eager attention", "compiled", "rounded"]
"""What a trial of `manifest rehearse` does. The first runs the tests. The others take one step: as the
command has it, with transformers' eager attention, with compiling allowed, or with other rounding errors."""


class HostSite(msgspec.Struct):
    """Where and how one host runs its trials."""

    folder: str
    method: Containment
    cwd: str
    roots: list[str]
    """The user's folders that a trial is expected to write into."""
    imports: list[str] = []
    """The libraries to import once, before any trial is forked."""
    environment: dict[str, str] = {}
    """The variables that the script sets, which those libraries may read."""


class ArgumentEdit(NamedTuple):
    """Arguments to find in a command line, and those to put in their place. With none to find, it adds."""

    old: list[str]
    new: list[str]


class Drawn(NamedTuple):
    """The indices of a step's examples, with those of the ranks in turn, and the length of their dataset."""

    indices: list[int]
    among: int | None


class Order(msgspec.Struct):
    """What one trial is to run, and with which changes."""

    command: list[str]
    steps: int | None
    config: str | None = None
    program: str = ""
    shares_memory: bool = False
    """Whether a trial that works in copies may write in /dev/shm, for named semaphores and shared memory."""
    edits: list[ArgumentEdit] = []
    """The changes to the command line of `program`."""
    files: dict[str, bytes] = {}
    """The content that the trial is to find in these files, by absolute path."""
    hidden: list[str] = []
    """Files, and then their folders, that the trial must not find."""
    key: str | None = None
    """The one key that is changed."""
    reference: str | None = None
    """The file of a `Reference`. Without one, this is an unchanged run."""
    seconds: float | None = None
    folder: str = ""
    rehearsal: Rehearsal | None = None
    drawn: Drawn | None = None
    """The examples to begin with, in place of those that the sampler draws."""


class Reference(msgspec.Struct):
    """What the unchanged runs agreed on, by rank."""

    digests: dict[int, list[dict[Stage, str]]]
    """The digests at each mark, for as long as the runs were the same."""
    state: dict[int, dict[str, str]]
    """The digest of each value that the program held at the stop. It is empty for one that varies."""


class StageDigest(NamedTuple):
    """The tensors of one stage of a step. The digest sees any change, and the sums measure it."""

    digest: str
    sums: list[float]


class TraceRow(msgspec.Struct, tag=True, omit_defaults=True):
    """A line of a rank's trace."""


class Mark(TraceRow):
    """The digests and sums of one optimizer step."""

    step: int
    digests: dict[Stage, str]
    sums: dict[Stage, list[float]]


class Key(msgspec.Struct, omit_defaults=True):
    """A user-set key with its value as it was given, since a field holds only what is fit to publish."""

    field: Field
    value: Any
    file: tuple[str, str] | None = None
    """The config that holds it, and its name there."""
    override: str | None = None
    """What goes before `name=value`, where the program takes overrides of a config that it composes."""
    flags: list[str] = []
    choices: list[Any] = []
    default: Any = None

    @property
    def name(self) -> str:
        return self.field.name


class Start(TraceRow):
    """What the process knows at its first step."""

    keys: list[Key]
    program: str = ""
    arguments: list[str] = []
    imports: list[str] = []
    environment: dict[str, str] = {}
    interpreter: list[str] = []
    """The command line of this process, if it is the whole command."""


class Stop(TraceRow):
    """What the process knows at the last step that was ordered, or at its end."""

    steps: int
    read: list[str] = []
    """The user's files that it has read."""
    sources: list[str] = []
    """The user's code that it has loaded."""
    state: dict[str, str] = {}
    later: str | None = None
    read_later: str | None = None
    text: Text = "same"
    """How code that is still to run prints the value."""
    shipped: str | None = None
    """The place in `state` of a changed tensor that is to be saved."""
    has_key: bool = False
    """Whether the program holds another value under the key's own name."""


class Tested(TraceRow):
    """The result of one test of a rehearsal."""

    result: Rehearsed


class FirstStep(TraceRow):
    """What a rehearsal compares of the first step. A sketch is a few sums, which measure any change."""

    fields: list[Field] = []
    """All that was configured, in code too."""
    weights: dict[str, list[float]] = {}
    """A sketch of each trained parameter before the step."""
    gradients: dict[str, list[float]] = {}
    outputs: dict[str, list[float]] = {}
    """A sketch of each module's first output, in the order in which they were computed."""
    examples: list[int] = []
    """The sorted digests of the examples of all ranks."""
    drawn: Drawn | None = None
    """Their indices, which padding does not change."""
    draws: list[str] = []
    """The digest of the generators after each forward pass that drew from them."""
    operations: dict[str, int] = {}
    """How often each kind of operation is in the first loss's graph."""
    passes: int = 0
    ranks: int = 1
    has_backends: bool = False
    """Whether the model can switch to eager attention by itself."""


class Design(TraceRow):
    """What the tests have learnt about the model, which says how other trials may rightly differ."""

    rows_mix_in_training: bool = False
    data_is_random: bool = True
    """Whether an index may give another example each time."""
    weights_are_known: bool = False
    """Whether the targets' weights have shown how the micro-batches are averaged."""
    scores_padding: bool = False
    """Whether the loss reads a position that is masked, and so has nothing to attend to."""
    has_own_masks: bool = False
    """Whether the script packs documents or builds attention masks, which may suit one backend only."""


Row = Mark | Start | Stop | Tested | FirstStep | Design
RowKind = TypeVar("RowKind", bound=TraceRow)


class Written(msgspec.Struct):
    """A file that the trial wrote."""

    path: str
    digest: str
    is_late: bool
    """Whether it was written after the first step."""
    tensors: str | None = None
    text: str | None = None


class TrialResult(msgspec.Struct):
    """How a trial ended."""

    status: int | None
    """The exit status, or None for a trial that was stopped as planned."""
    seconds: float = 0.0
    traces: dict[int, list[Row]] = {}
    output: str = ""
    before_training: str = ""
    """The part of the output that came before the first step was done."""
    variables: list[str] = []
    """Each use of an environment variable, as who used it and its name."""
    written: list[Written] = []
    error: str | None = None
    """Why it could not be run, or was given up."""

    def rows(self, kind: type[RowKind]) -> list[RowKind]:
        """List the rows of one kind that the lowest rank wrote."""
        return [row for row in self.traces.get(0, []) if isinstance(row, kind)]

    def marks(self, rank: int) -> list[Mark]:
        return [row for row in self.traces.get(rank, []) if isinstance(row, Mark)]

    def stop(self, rank: int) -> Stop | None:
        return next((row for row in reversed(self.traces.get(rank, [])) if isinstance(row, Stop)), None)

    @property
    def stops(self) -> list[Stop]:
        return [stop for rank in sorted(self.traces) if (stop := self.stop(rank))]

    @property
    def steps(self) -> int:
        return max((stop.steps for stop in self.stops), default=0)

    @property
    def start(self) -> Start | None:
        rows = (row for rank in sorted(self.traces) for row in self.traces[rank])
        return next((row for row in rows if isinstance(row, Start)), None)

    @property
    def finished(self) -> bool:
        return self.status == 0
