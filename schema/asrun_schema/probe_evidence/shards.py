"""Defines the evidence on a training whose state is spread over its ranks. Each reports its own part, and the
verifier joins them.
"""

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence


class Shard(msgspec.Struct, array_like=True):
    """The sampled values of one parameter that a rank holds."""

    name: str
    shape: list[int]
    """Of the whole parameter."""
    dtype: str
    role: str
    """As a whole parameter's."""
    places: str
    """Which of the parameter's sampled positions these are: a byte each, in hexadecimal."""
    before: str
    """Little-endian float32, in hexadecimal."""
    after: str
    """Empty if no element of the shard changed."""


class Shards(ProbeEvidence):
    """A rank's part of the model's parameters after this step."""

    name = "probe.shards"
    first_step: int
    step: int
    tensors: list[Shard]


class GradientPart(ProbeEvidence):
    """A rank's part of the gradients that one sampled step applied."""

    name = "probe.gradient_part"
    step: int
    squares: float
    """The sum of their squares, in which an element that n ranks hold counts for 1/n."""
    largest: float
    low_precision: bool = False


class Offload(msgspec.Struct, array_like=True):
    """How many of the pieces of one thing, such as the parameters, are kept off the device that computes."""

    off_device: int
    pieces: int


class Layout(ProbeEvidence):
    """What a rank holds at its first step, and which ranks are meant to share its examples."""

    name = "probe.layout"
    engine: str
    """`deepspeed`, `fsdp1`, `fsdp2`, or empty."""
    replica: int
    """Ranks with the same one work on the same examples."""
    replicas: int
    parameters: float = 1.0
    """The share of the trained parameters that it holds, apart from tensor parallelism."""
    optimizer_state: float = 1.0
    gradients_sharded: bool = False
    tensor_parallel: int = 1
    offloaded: bool | None = None
    """In records without `offloads`: whether all of the optimizer works in host memory, if that was told."""
    checkpoints: bool = False
    """Whether the engine has wrapped layers for checkpointing of its own."""
    offloads: dict[str, Offload] = {}
    """Where the `parameters`, the `optimizer` and the `activations` are, if that could be told."""


class EngineSchedule(ProbeEvidence):
    """The scheduler that an engine built from its own config, and steps in place of the framework's."""

    name = "probe.engine_schedule"
    kind: str
    options: dict[str, float | str] = {}
