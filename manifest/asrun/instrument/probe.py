"""The interface of a probe, and what a probe may know about the training."""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, ClassVar, TypeVar

from asrun.instrument.batches import Batch, EvaluationBatches, SpecialTokens
from asrun.instrument.evidence import log
from asrun.recorder.setting_request import SettingRequest
from asrun_schema.probe_evidence.base import EvidenceKind
from asrun_schema.probe_evidence.training import Ability, Ending, Plan

FIRST_STEPS = 4
EARLY_VERDICT = 3
"""The step of the launch after which the first faults are printed."""
EARLY_STEPS = 64
"""Until then every eighth step is sampled."""
SAMPLE_EVERY = 100
Kind = TypeVar("Kind", bound="Probe")


class Moment(Enum):
    """Why the probes are told to write what they have counted."""

    STEP = auto()
    CHECKPOINT = auto()
    LAST = auto()


class TrainingState:
    """What probes and adapters share about one training."""

    def __init__(self, plan: Plan) -> None:
        self.log, self.plan = log(), plan
        self.counts_steps = plan.can(Ability.COUNTS_STEPS)
        self.runs_loop = plan.can(Ability.REPORTS_EARLY_STOP)
        """Whether the adapter hands over the batches and ends the training. If not, torch's hooks do."""
        self.probes: list[Probe] = []
        """Those that have not failed."""
        self.listeners: dict[str, list[Callable[..., None]]] = {}
        """By event, the probes' methods that still want it."""
        self.requests: list[SettingRequest] = []
        self.model: Callable[[], Any] = lambda: None
        """A weak reference, so that the script alone decides when the model is freed."""
        self.modules: list[Callable[[], Any]] = []
        """All of the process's at the start, held weakly, if the model had to be searched for among them."""
        self.earlier_modules: list[Callable[[], Any]] = []
        """Those that are known to have been there at the start, such as a teacher's. They are held weakly."""
        self.has_model = self.started = self.ended = False
        self.initial_values: dict[int, tuple[Any, int]] = {}
        """By id, the sample and checksum of parameters that were updated by hand before `on_start`."""
        self.tokenizer: Any = None
        self.special_tokens = SpecialTokens()
        self.loader: Any = None
        """What `probes.loaders` knows of the loader of this epoch."""
        self.dataset: Callable[[], Any] = lambda: None
        """A weak reference to the training set, as the framework was given it."""
        self.epoch = 0
        self.mixed_batches = 0
        """Batches that were fetched together with one of another loader."""
        self.steps = 0
        """Those completed in this launch."""
        self.backward_passes = 0
        """Those of the step under way."""
        self.all_passes = 0
        """The backward passes of this launch that the probes were told of."""
        self.learning_rates: list[float | None] = []
        """Those of the step under way."""
        self.batch_sizes: dict[int, int] = defaultdict(int)
        self.examples: dict[int, int] = defaultdict(int)
        """How many each epoch has fed."""
        self.wants_examples = True
        """Whether batches without tokens are copied and sent to the probes. If not, they are only counted."""
        self.samples_this_step = True
        """Whether this step may pay for a costly look."""
        self.samples_gradients = True
        self.skipped: Any = None
        """The steps that a loss scaler skipped, as a number or on the device. None without a scaler."""
        self.captured = False
        """Whether the loop now runs as a CUDA graph."""
        self.smooths_labels = self.had_non_finite_loss = False

    def find(self, kind: type[Kind]) -> Kind | None:
        """Another probe of this training, unless it has failed."""
        for probe in self.probes:
            if isinstance(probe, kind):
                return probe
        return None

    def stop_sending(self, *methods: Callable[..., None]) -> None:
        """A probe that has seen enough of an event gives its method for it, and costs later steps nothing."""
        for event, listeners in self.listeners.items():
            self.listeners[event] = [listener for listener in listeners if listener not in methods]

    def send_again(self, method: Callable[..., None]) -> None:
        if method not in self.listeners[method.__name__]:
            self.listeners[method.__name__] = [*self.listeners[method.__name__], method]

    def use_tokenizer(self, tokenizer: Any) -> None:
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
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
        """Before the first update. `model` is None if none was found."""

    def on_batch(self, batch: Batch) -> None:
        """A micro-batch is about to be trained on. Do not wait for the device here."""

    def on_backward(self, losses: list[Any]) -> None:
        """Before a backward pass. Do not wait for the device here."""

    def on_sampled_backward(self, losses: list[Any]) -> None:
        """Also before the first backward pass of a sampled step, and before one of a batch of a new shape."""

    def on_nested_backward(self, losses: list[Any]) -> None:
        """Reentrant checkpointing runs a backward pass inside another."""

    def after_backward(self) -> None:
        """A sampled backward pass succeeded, with those inside it."""

    def on_optimizer(self, optimizer: Any) -> None:
        """Before an optimizer's first update in this training."""

    def on_update(self, optimizer: Any) -> None:
        """Before each update."""

    def on_gradients(self, optimizer: Any) -> None:
        """In a sampled step, while the gradients that the update applies are in place."""

    def after_update(self, optimizer: Any) -> None:
        """After each update."""

    def after_sampled_update(self, optimizer: Any) -> None:
        """Also after an optimizer's first update, and after those of a sampled step."""

    def on_step(self) -> None:
        """A step is complete, and counted in `training.steps`."""

    def on_read(self) -> None:
        """Between two steps, now and then: wait for the device, and read what was copied there."""

    def on_save(self) -> None:
        """The script or the framework is saving weights."""

    def on_evaluation(self, evaluation: EvaluationBatches) -> None:
        """One set has been evaluated."""

    def on_metrics(self, step: int, values: dict[str, float]) -> None:
        """An evaluation gave metrics by which a best model will be chosen."""

    def on_report(self, moment: Moment) -> None:
        """Write what has been counted."""

    def on_final_weights(self) -> None:
        """The weights may be as training leaves them: it ends or pauses, or an adapter is to be merged."""

    def on_end(self, ending: Ending | None) -> None:
        """A probe may add to `ending`, which is None if the training was cut short."""

    def on_close(self) -> None:
        """Another training begins: let go of the model."""
