"""The values that asrun's own probes record: one type for each name that starts with `probe.`.

They are stored data. Add a key only with a default, and never change what one means.
"""

import hashlib
from enum import Enum
from typing import Any, ClassVar

import msgspec

IN_FORCE = "probe.in_force."
"""Followed by a setting's name: the value that the object doing the work had while it worked."""


class ProbeEvidence(msgspec.Struct, omit_defaults=True):
    name: ClassVar[str]


class Ability(str, Enum):
    """What a framework does on the script's behalf. Checks ask for these, and never for its name."""

    COUNTS_STEPS = "counts_steps"
    """It numbers the optimizer steps itself, across resumes too, and counts epochs in fractions."""
    OWNS_SCHEDULE = "owns_schedule"
    """It steps the scheduler after every update, and a schedule's name means that of transformers."""
    APPLIES_DEFAULTS = "applies_defaults"
    """It builds the optimizer from its defaults. Those that the script replaced are recorded as None."""
    REPORTS_EARLY_STOP = "reports_early_stop"
    """It runs the loop, and says whether a callback or a limit ended it."""
    REPORTS_EVENTS = "reports_events"
    """It says when it logs, evaluates and saves."""
    STEPS_OVERRIDE_EPOCHS = "steps_override_epochs"
    """A limit on steps replaces the number of epochs. Otherwise the run ends at whichever comes first."""
    RESUMES_DATA = "resumes_data"
    """After a resume it skips the examples that were already trained on."""
    LOSS_FROM_LABELS = "loss_from_labels"
    """Every label but -100 carries loss."""


_WHEN_NOT_RECORDED = {"transformers": list(Ability), "lightning": [Ability.REPORTS_EARLY_STOP]}
"""The first recorder wrote only the framework's name."""


class Plan(ProbeEvidence):
    """How the training is driven, as of its first step."""

    name = "probe.plan"
    framework: str
    total_steps: int | None = None
    own_optimizer: bool = False
    """Whether the script built the optimizer, rather than the framework from its arguments."""
    own_scheduler: bool = False
    batch_scale: float = 1.0
    """What the framework multiplies the batch size by in one process, for several devices or a split."""
    abilities: list[str] | None = None
    """What the framework does on the script's behalf. A reader ignores those that it does not know."""

    def can(self, ability: Ability) -> bool:
        return ability in (
            _WHEN_NOT_RECORDED.get(self.framework, []) if self.abilities is None else self.abilities
        )


class Ending(ProbeEvidence):
    """The training loop came to its end."""

    name = "probe.ending"
    stopped_early: bool = False
    """Whether a callback or a limit ended it."""
    epochs: float | None = None
    optimizers: int = 1
    evaluated: bool = False
    schedulers_stepped: list[bool] = []
    """For each optimizer with a scheduler, whether that scheduler was ever stepped."""


class ParameterGroup(msgspec.Struct, omit_defaults=True):
    """An optimizer's group of parameters. Only those that had a gradient are counted."""

    options: dict[str, Any]
    matrices: int
    vectors: int


class Optimizer(ProbeEvidence):
    """An optimizer, at its first step in the launch."""

    name = "probe.optimizer"
    classes: list[str]
    groups: list[ParameterGroup]
    has_state: bool
    keeps_state: bool


class Rates(ProbeEvidence):
    """For each group: its base learning rate, and the lowest and the highest that a step used
    so far.
    """

    name = "probe.rates"
    groups: list[tuple[list[float], float, float]]


class Gradient(ProbeEvidence):
    """The gradients that one sampled step applied."""

    name = "probe.gradient"
    norm: float
    largest: float
    low_precision: bool = False


class Graph(ProbeEvidence):
    """The autograd graph of one sampled backward pass, and how many backward passes looked like it."""

    name = "probe.graph"
    kernels: dict[str, int]
    """Nodes by kind: compiled, sdpa, sdpa_math, eager, softmax, flash, flex, recomputed, reentrant."""
    matmuls: dict[str, int]
    """Matrix products and convolutions, by the dtype of their result."""
    head: list[str]
    """The kinds of node nearest to the loss, and `WeightedItems` or `EvenItems` for a sum over
    log-probabilities."""


class LossScale(ProbeEvidence):
    """The weight that one sampled step gave its loss, for each micro-batch."""

    name = "probe.loss_scale"
    totals: list[float]
    """The sum of the weights of the items. Over a step, they add up to 1."""
    per_item: list[float]
    had_gradients: list[bool] = []
    """Whether gradients were in place when each backward pass began. Not taken in the first step."""


class Tokens(ProbeEvidence):
    """Counts over the rows that were fed since the last such observation. A packed row holds several
    texts."""

    name = "probe.tokens"
    rows: int = 0
    texts: int = 0
    tokens: int = 0
    padding: int = 0
    eligible: int = 0
    """Tokens that would carry loss with no mask."""
    supervised: int = 0
    causal: int = 0
    """Texts whose labels are their own tokens."""
    without_loss: int = 0
    prompt_masked: int = 0
    """Texts whose loss begins later than it could."""
    end_supervised: int = 0
    end_masked: int = 0
    """Texts whose loss stops just before an end-of-turn token."""
    doubled_prefix: int = 0
    prefixed: int = 0
    ends_in_eos: int = 0
    padding_supervised: int = 0
    boundaries_supervised: int = 0
    packed_rows: int = 0
    packed_under_mask: int = 0
    """Packed sequences that also had a plain attention mask, which lets their texts see one another."""
    beyond_vocabulary: int = 0
    """How many more entries the training's tokenizer would need to have every id that was fed."""
    lengths: dict[int, int] = {}
    """The number of texts of the greatest length, by that length."""


class Loader(ProbeEvidence):
    """The data loader that fed the training."""

    name = "probe.loader"
    sizes: dict[int, int]
    """The number of batches of each size that its sampler drew."""
    fed_sizes: dict[int, int]
    rows: int | None = None
    shuffles: bool = False
    streams: bool = False
    workers: int = 0
    passes: int = 0
    alone: bool = True
    """Whether the steps drew from no other loader."""
    once: bool = False
    """Whether its sampler is known to draw each example once per epoch, or it streams."""


class Samples(ProbeEvidence):
    """The first examples that one epoch fed, as 32-bit digests."""

    name = "probe.samples"
    epoch: int
    rows: list[int]
    count: int
    whole: bool = False


class Evaluation(ProbeEvidence):
    """One evaluation of one set."""

    name = "probe.evaluation"
    label: str
    rows: int
    digest: str
    trained_on: int
    named: str | None = None
    """An opaque id of the set that was named."""
    named_rows: int | None = None


class Events(ProbeEvidence):
    """The steps after which the framework logged, evaluated or saved, since the last such observation."""

    name = "probe.events"
    steps: dict[str, list[tuple[int, int, int]]]
    """By kind, runs of first step, stride and count."""


class Metrics(ProbeEvidence):
    """What an evaluation reported, and the weights that it was made with."""

    name = "probe.metrics"
    step: int
    values: dict[str, float]
    weights: str


class Parameter(msgspec.Struct, array_like=True):
    """A parameter, from before the first step to the last look at it."""

    name: str
    shape: list[int]
    dtype: str
    role: str
    """Letters: t trainable, o in an optimizer, g had a gradient, n a non-zero one, f marked frozen,
    s stepped while frozen."""
    moved: float
    """The share of its sampled elements that changed; above 0 if any element did."""
    before: str
    after: str
    finite: bool


class Weights(ProbeEvidence):
    """The live model's parameters after this step."""

    name = "probe.weights"
    step: int
    tensors: list[Parameter]
    digest: str
    has_others: bool = False
    """Whether an optimizer also trained parameters outside this model, as a GAN's other network."""


class WeightTrail(ProbeEvidence):
    """A few values of a few trained matrices, as the optimizer left them after this step.

    The first is from before any step. They tell an average or an earlier state of the trained weights from
    weights that have nothing to do with them.
    """

    name = "probe.weight_trail"
    step: int
    values: dict[str, list[float]]


class Overwritten(ProbeEvidence):
    """Between this step and the next, the script saved, and changed the weights outside the optimizer."""

    name = "probe.overwritten"
    step: int


class MergedValues(ProbeEvidence):
    """By LoRA layer, a few values of its base matrix, and the same values with the adapter added."""

    name = "probe.merged"
    layers: dict[str, tuple[list[float], list[float]]]


class OutputFiles(ProbeEvidence):
    """What the publisher found of the files in the output directory that may hold weights."""

    name = "probe.output_files"
    older: list[str] = []
    """Those that were last written before the command began."""
    written: list[str] = []
    """Those that a call of this launch saved to."""


class SaveCall(ProbeEvidence):
    """A call that saved weights. `samples` are those of some of the tensors that it was given."""

    name = "probe.saved"
    step: int
    samples: list[str] = []
    path: str | None = None
    """The file or folder that it wrote, for people."""
    place: str | None = None
    """An opaque id of that path."""


class StaleStateDict(ProbeEvidence):
    """A state dict that shares its tensors with the model was loaded or saved after further steps."""

    name = "probe.kept"
    taken: int
    used: int


class BaseMatch(ProbeEvidence):
    """The matrices of the trained model that came from its base, by content."""

    name = "probe.loaded"
    matrices: int
    from_base: int
    misplaced: list[str]
    """Not from the base, which has an unused tensor of their shape."""
    replaced: list[str]
    """Changed between loading and the first step."""


class Losses(ProbeEvidence):
    """The losses that were differentiated since the last such observation."""

    name = "probe.losses"
    count: int
    not_finite: int
    zero: int


class Dropout(ProbeEvidence):
    """Backward passes since the last such observation, and in how many dropout was switched on."""

    name = "probe.dropout"
    rates: dict[str, list[float]]
    """Its probabilities, in the adapter ("lora") and in the rest of what trains ("model")."""
    passes: int
    active: int


class Template(ProbeEvidence):
    """A chat template, by its digest and by that of its rendering of some fixed conversations."""

    name = "probe.template"
    sha256: str
    rendering: str | None
    role: str
    """`rendered` at the point of use, `known` when it was only read, or `swapped` in by TRL."""


class Vocabulary(ProbeEvidence):
    """The tokenizer that the training used: its size, a digest of its ids, and its EOS token."""

    name = "probe.vocabulary"
    size: int
    digest: str
    end: str | None

    @classmethod
    def of(cls, ids: dict[str, int], end: str | None) -> "Vocabulary":
        digest = hashlib.sha256(msgspec.json.encode(ids, order="sorted")).hexdigest()[:16]
        return cls(max(ids.values(), default=-1) + 1, digest, end)


class PackedInput(ProbeEvidence):
    """What of a packed batch reached the model: the marks of its boundaries, or a plain mask that erases
    them."""

    name = "probe.forwarded"
    boundaries: bool


class TemplateMarkers(ProbeEvidence):
    """Whether the first examples that were fed hold the text that a template puts before an answer."""

    name = "probe.markers"
    sha256: str
    rows: int
    found: int


class CacheHit(ProbeEvidence):
    """Cached examples of a `datasets.map`, compared with the same ones encoded again."""

    name = "probe.cache_hit"
    rows: int
    differing: dict[str, int]
    templated: bool


class PreparedRows(ProbeEvidence):
    """The examples that went into TRL's preparation of a set, and those that came out."""

    name = "probe.prepared"
    label: str
    before: int
    after: int
    packed: bool


class Seed(ProbeEvidence):
    """torch's seed at the first step, and that of the sampler's own generator."""

    name = "probe.seed"
    torch: int
    drew_before: bool
    """Whether random numbers were drawn before the seed was first set."""
    sampler: int | None = None


class Adapter(ProbeEvidence):
    """The adapted modules of the live model: rank, scaling, and what else each has."""

    name = "probe.adapter"
    modules: dict[str, dict[str, Any]]
    saved_modules: list[str]
    candidates: list[str]
    """The other modules that could have been adapted."""


class FileOpened(ProbeEvidence):
    """A file that a config names was opened by the run, or data files were loaded by `datasets`."""

    name = "probe.read"
    file: str
    named: bool


class BaseModel(ProbeEvidence):
    """The base model as it was loaded: each tensor's dtype, shape and a digest of a sample of it."""

    name = "probe.base"
    source: str = msgspec.field(name="name")
    tensors: dict[str, list[Any]]


class MapShard(ProbeEvidence):
    """One shard of a `datasets.map` call. `shard` is None when no worker ran it."""

    name = "probe.mapped"
    shard: int | None
    rows: int


class PeakMemory(ProbeEvidence):
    """The most bytes that the process has held."""

    name = "probe.memory"
    host: int | None = None
    device: int | None = None
    reserved: int | None = None


class CacheUse(ProbeEvidence):
    """A cache that was keyed with `asrun.cache_key`, and the fields that it was built under."""

    name = "probe.cache"
    cache: str
    parts: list[str]
    reused: bool
    built_under: dict[str, Any] | None


class CommittedCode(ProbeEvidence):
    """The git blob id that each imported path has in the commit; None for a path that it lacks."""

    name = "probe.code.committed"
    commit: str
    blobs: dict[str, str | None]


IMPORTED_CODE = "probe.code.imported"
"""Maps each imported path to its git blob ids, with and without CRLF line ends."""

BY_NAME: dict[str, Any] = {kind.name: kind for kind in ProbeEvidence.__subclasses__()}
BY_NAME[IMPORTED_CODE] = dict[str, list[str]]
