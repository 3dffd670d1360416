"""What the command, the supervisor of a trial and the trial's processes tell each other, as JSON files."""

from typing import Any, Literal

import msgspec

from asrun_schema.manifest import Field
from asrun_schema.probe_evidence.experiments import Stage, Text

HOST_VARIABLE = "ASRUN_TRIAL_HOST"
GUARD_VARIABLE = "ASRUN_TRIAL_GUARD"
"""Where trials work in copies: the folder that they may write into."""
EXITING = "exiting"
"""The file that a trial's program leaves when it has ended. It is empty unless the program failed."""
Method = Literal["view", "copy"]


class Site(msgspec.Struct):
    """Where and how one host runs its trials."""

    folder: str
    method: Method
    cwd: str
    roots: list[str]
    """The user's folders that a trial is expected to write into."""
    imports: list[str] = []
    environment: dict[str, str] = {}
    """Libraries to import once, and what the script puts into the environment, which they may read."""


class Order(msgspec.Struct):
    """One trial."""

    command: list[str]
    steps: int | None
    config: str | None = None
    program: str = ""
    shares_memory: bool = False
    """Whether a trial that works in copies may write in /dev/shm, for named semaphores and shared memory."""
    words: list[tuple[list[str], list[str]]] = []
    """In the command line of that program: words to find, and others for them. With none to find, to add."""
    files: dict[str, bytes] = {}
    """Other content, by absolute path."""
    hidden: list[str] = []
    """Files, and then their folders, that the trial must not find."""
    key: str | None = None
    """The one key that is changed."""
    reference: str | None = None
    """The file of a `Reference`. Without one, this is an unchanged run."""
    seconds: float | None = None
    folder: str = ""


class Reference(msgspec.Struct):
    """By rank, what the unchanged runs agreed on."""

    digests: dict[int, list[dict[Stage, str]]]
    """At each mark, for as long as the runs were the same."""
    state: dict[int, dict[str, str]]
    """The digest of each value that the program held at the stop. It is empty for one that varies."""


class Row(msgspec.Struct, tag=True, omit_defaults=True):
    """A line of a rank's trace."""


class Mark(Row):
    """After an optimizer step."""

    step: int
    digests: dict[Stage, str]
    sums: dict[Stage, list[float]]


class Key(msgspec.Struct, omit_defaults=True):
    """A typed key, with its value as it was typed: a field holds only what is fit to publish."""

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


class Start(Row):
    """At the first step."""

    keys: list[Key]
    program: str = ""
    words: list[str] = []
    imports: list[str] = []
    environment: dict[str, str] = {}
    interpreter: list[str] = []
    """The command line of this process, if it is the whole command."""


class Stop(Row):
    """At the last step that was asked for, or at the process's end."""

    steps: int
    read: list[str] = []
    sources: list[str] = []
    state: dict[str, str] = {}
    later: str | None = None
    read_later: str | None = None
    text: Text = "same"
    """How code that is still to run prints the value."""
    shipped: str | None = None
    """The place in `state` of a changed tensor that is to be saved."""
    has_key: bool = False
    """Whether the program holds another value under the key's own name."""


class Written(msgspec.Struct):
    """A file that the trial wrote."""

    path: str
    digest: str
    is_late: bool
    """Whether it was written after the first step."""
    tensors: str | None = None
    text: str | None = None


class Result(msgspec.Struct):
    """How a trial ended."""

    status: int | None
    """None for one that was stopped as planned."""
    seconds: float = 0.0
    traces: dict[int, list[Mark | Start | Stop]] = {}
    output: str = ""
    written: list[Written] = []
    error: str | None = None
    """Why it could not be run, or was given up."""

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
