"""Defines the interface of a probe, and what a probe may know about the training."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, TypeVar

from asrun.instrument.batches import Batch, EvaluationBatches, SpecialTokens
from asrun.recorder.journal import Journal
from asrun.recorder.setting_request import SettingRequest
from asrun_schema.probe_evidence.base import EvidenceKind
from asrun_schema.probe_evidence.training import Ending, Plan

FIRST_STEPS = 4
"""So many steps of a launch are all sampled."""
EARLY_VERDICT = 3
"""The step of the launch after which the first faults are printed."""
EARLY_STEPS = 64
"""Until this step every eighth is sampled, and afterwards one in `SAMPLE_EVERY`."""
SAMPLE_EVERY = 100
Kind = TypeVar("Kind", bound="Probe")


class Moment(Enum):
    """Says why the probes are told to write what they have counted."""

    STEP = auto()
    CHECKPOINT = auto()
    LAST = auto()


def _nothing() -> None:
    """Stand in for a weak reference that has not been set."""


@dataclass(slots=True, eq=False, repr=False)
class TrainingState:
    """Holds what probes and adapters share about one training.

    It has slots because every step reads it, and Python is slower to read an object with over 30 attributes.
    """

    plan: Plan
    log: Journal
    counts_steps: bool
    """Whether the adapter says where steps begin and end. If not, the first optimizer's updates do."""
    runs_loop: bool
    """Whether the adapter hands over the batches and ends the training. If not, torch's hooks do."""
    probes: "list[Probe]" = field(default_factory=list)
    """The probes that have not failed."""
    listeners: dict[str, list[Callable[..., None]]] = field(default_factory=dict)
    """For each event, the probes' methods that still want it."""
    requests: list[SettingRequest] = field(default_factory=list)
    model: Callable[[], Any] = _nothing
    """A weak reference to the model, so that the script alone decides when it is freed."""
    modules: list[Callable[[], Any]] = field(default_factory=list)
    """Weak references to all modules at the start, if the model had to be searched for among them."""
    earlier_modules: list[Callable[[], Any]] = field(default_factory=list)
    """Weak references to the modules that are known to have been there at the start, such as a teacher's."""
    reference: Callable[[], Any] = _nothing
    """A weak reference to the copy of the untrained model that the framework compares with, as DPO does."""
    has_model: bool = False
    started: bool = False
    ended: bool = False
    initial_values: dict[int, tuple[Any, int]] = field(default_factory=dict)
    """By id, the sample and checksum of parameters that were updated by hand before `on_start`."""
    tokenizer: Any = None
    processor: Callable[[], Any] = _nothing
    """A weak reference to the processor that holds the tokenizer, if the framework was given one."""
    special_tokens: SpecialTokens = field(default_factory=SpecialTokens)
    loader: Any = None
    """The `LoaderUse` of this epoch's loader. That class belongs to the probes, above this module."""
    dataset: Callable[[], Any] = _nothing
    """A weak reference to the training set, as the framework was given it."""
    epoch: int = 0
    mixed_batches: int = 0
    """The number of batches that were fetched together with one of another loader."""
    steps: int = 0
    """The number of steps completed in this launch."""
    backward_passes: int = 0
    """The number of backward passes in the step under way."""
    all_passes: int = 0
    """The number of backward passes in this launch that the probes were told of."""
    learning_rates: list[float | None] = field(default_factory=list)
    """The learning rates of the step under way."""
    batch_sizes: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    """How many batches of each size were fed."""
    examples: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    """How many examples each epoch has fed."""
    wants_examples: bool = True
    """Whether batches without tokens are copied and sent to the probes. If not, they are only counted."""
    samples_this_step: bool = True
    """Whether this step may pay for a costly look."""
    samples_next_pass: bool = False
    """Whether the next backward pass is sampled in any case, as that of a batch of a new shape is."""
    samples_gradients: bool = True
    """Whether this step's gradients are measured."""
    skipped: Any = None
    """The steps that a loss scaler skipped, as a number or on the device. None without a scaler."""
    captured: bool = False
    """Whether the loop now runs as a CUDA graph."""
    smooths_labels: bool = False
    had_non_finite_loss: bool = False

    def find(self, kind: type[Kind]) -> Kind | None:
        """Return another probe of this training, unless it has failed."""
        for probe in self.probes:
            if isinstance(probe, kind):
                return probe
        return None

    def stop_sending(self, *methods: Callable[..., None]) -> None:
        """Stop calling these methods of a probe that has seen enough, so that later steps cost less."""
        for event, listeners in self.listeners.items():
            self.listeners[event] = [listener for listener in listeners if listener not in methods]

    def send_again(self, method: Callable[..., None]) -> None:
        """Undo `stop_sending` for one method."""
        if method not in self.listeners[method.__name__]:
            self.listeners[method.__name__] = [*self.listeners[method.__name__], method]

    def use_tokenizer(self, tokenizer: Any) -> None:
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self.processor = _nothing if self.tokenizer is tokenizer else weakref.ref(tokenizer)
        self.special_tokens.read(self.tokenizer)


class Probe:
    """Watches one thing in one training. Override the events that it needs.

    A probe that raises gets no more events, and its `evidence` is marked incomplete. In a plain loop the
    first step's batches and backward passes come before `on_start`: only the optimizer reveals the model.
    """

    evidence: ClassVar[tuple[EvidenceKind, ...]]
    """The evidence that it writes."""

    def __init__(self, training: TrainingState) -> None:
        self.training = training

    def on_start(self, model: Any) -> None:
        """The first update is about to happen. `model` is None if none was found."""

    def on_batch(self, batch: Batch) -> None:
        """A micro-batch is about to be trained on. Do not wait for the device here."""

    def on_epoch_forgotten(self) -> None:
        """The batches of the latest epoch made no update, as in a check of the memory, and are no epoch."""

    def on_backward(self, losses: list[Any]) -> None:
        """A backward pass is about to run. Do not wait for the device here."""

    def on_sampled_backward(self, losses: list[Any]) -> None:
        """A sampled pass is about to run: the first of a sampled step, or that of a batch of a new shape."""

    def on_side_backward(self, losses: list[Any]) -> None:
        """A pass that reaches nothing that trains is about to run: a library's trial, or a cached loss's."""

    def on_nested_backward(self, losses: list[Any]) -> None:
        """A backward pass is about to run inside a sampled one, as under reentrant checkpointing."""

    def after_backward(self) -> None:
        """A sampled backward pass succeeded, with those inside it."""

    def on_optimizer(self, optimizer: Any) -> None:
        """An optimizer is about to make its first update in this training."""

    def on_update(self, optimizer: Any) -> None:
        """An optimizer is about to make an update."""

    def on_gradients(self, optimizer: Any) -> None:
        """The gradients that the update of a sampled step applies are in place."""

    def after_update(self, optimizer: Any) -> None:
        """An optimizer has made an update."""

    def after_sampled_update(self, optimizer: Any) -> None:
        """An optimizer has made its first update, or one in a sampled step. `after_update` came first."""

    def on_step(self) -> None:
        """A step is complete, and counted in `training.steps`."""

    def on_read(self) -> None:
        """Read what was copied on the device. This comes between two steps, now and then, and may wait."""

    def on_save(self) -> None:
        """The script or the framework is saving weights."""

    def on_saved_tensors(self, given: list[tuple[str, Any]]) -> None:
        """A call is about to write these tensors, under these names."""

    def on_evaluation(self, evaluation: EvaluationBatches) -> None:
        """One set has been evaluated."""

    def on_metrics(self, step: int, values: dict[str, float]) -> None:
        """An evaluation gave metrics by which a best model will be chosen."""

    def on_report(self, moment: Moment) -> None:
        """Write what has been counted."""

    def on_final_weights(self) -> None:
        """The weights may be as training leaves them: it ends or pauses, or an adapter is to be merged."""

    def on_end(self, ending: Ending | None) -> None:
        """The training has ended. A probe may add to `ending`, which is None if it was cut short.

        A worker's plain loop may go on all the same, and the event then comes again.
        """

    def on_close(self) -> None:
        """Another training begins: let go of the model."""
