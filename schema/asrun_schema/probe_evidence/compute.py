"""Defines the evidence on the backward pass: its graph, its loss and dropout."""

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence


class Region(msgspec.Struct):
    """Kernels and matrix products, counted as a graph's are."""

    kernels: dict[str, int]
    matmuls: dict[str, int]


class Graph(ProbeEvidence):
    """The autograd graph of one sampled backward pass, and how many backward passes looked like it."""

    name = "probe.graph"
    kernels: dict[str, int]
    """Nodes by kind: compiled, sdpa, sdpa_math, eager, softmax, flash, flex, recomputed, reentrant, and
    rerun for a backward pass inside another that holds no attention."""
    matmuls: dict[str, int]
    """Matrix products and convolutions, by the dtype of their result."""
    head: list[str]
    """The kinds of node nearest to the loss, and `WeightedItems` or `EvenItems` for a sum over
    log-probabilities."""
    functions: list[str] = []
    """The autograd functions that are written in Python, as fused kernels are."""
    inside: Region | None = None
    """What its compiled regions were compiled from, if all of them were seen being compiled."""
    modules: dict[str, str] = {}
    """For each of `functions`, the module that defines it."""
    hidden_matmuls: int = 0
    """The weight matrices that those functions apply in a precision that cannot be seen."""


class LossScale(ProbeEvidence):
    """The weight that one sampled step gave its loss, for each micro-batch."""

    name = "probe.loss_scale"
    totals: list[float]
    """The sum of the weights of the items. Over a step, they add up to 1."""
    per_item: list[float]
    had_gradients: list[bool] = []
    """Whether gradients were in place when each backward pass began. Not taken in the first step."""


class Losses(ProbeEvidence):
    """The losses that were differentiated since the last such observation."""

    name = "probe.losses"
    count: int
    not_finite: int
    zero: int
    from_ln2: float | None = None
    """The farthest that any was from ln 2, or from its share of that under accumulation."""
    nan_weights: bool = False
    """Whether the last loss was not finite, and a weight that trains was then NaN."""


class Rewards(ProbeEvidence):
    """The groups of completions that were scored for training, each group from one prompt."""

    name = "probe.rewards"
    functions: list[str]
    groups: int
    varied: list[int]
    """By function, the groups within which its reward differed."""


class Advantages(ProbeEvidence):
    """One prompt's completions: each function's reward for each, and the advantages that were trained on."""

    name = "probe.advantages"
    rewards: list[list[float]]
    advantages: list[float]


class Dropout(ProbeEvidence):
    """Backward passes since the last such observation, and in how many dropout was switched on."""

    name = "probe.dropout"
    rates: dict[str, list[float]]
    """Its probabilities, in the adapter ("lora") and in the rest of what trains ("model")."""
    passes: int
    active: int
    names: list[str] = []
    """The names under which the model and its config keep dropout. Only the first report lists them."""


class DropoutApplied(ProbeEvidence):
    """The dropout that ran in one watched step, by its probabilities."""

    name = "probe.dropout_applied"
    model: list[float] = []
    """Those whose result reached the loss, outside LoRA's layers."""
    lora: list[float] = []
    """Those whose result reached the loss, in LoRA's layers."""
    discarded: list[float] = []
    """Those that ran, and through whose result no gradient came back."""
    unsure: list[float] = []
    """Those that may have acted: they ran with no gradient to follow, or chanced to drop nothing."""
    by_hand: list[float] = []
    """Those that a module keeps as a number, while other code than torch's dropout drew random numbers."""
    drew: bool = False
    """Whether other code than torch's dropout drew random numbers, or may have in a loader's workers."""
    in_eval_mode: bool = False
    """Whether a module that trains was in eval mode."""
    hidden: bool = False
    """Whether a compiled region or a custom autograd function may hold more."""
