"""Defines the evidence on loaders, examples and caches."""

from typing import Any

from asrun_schema.probe_evidence.base import ProbeEvidence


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
    orders: list[int] = []
    """For each of the first epochs, a digest of the first indices that its sampler drew."""


class ModelInput(ProbeEvidence):
    """The shape of a batch that reached the model's first layers, in a sampled backward pass."""

    name = "probe.model_input"
    rows: int
    length: int | None = None
    """Of its sequences."""
    tokens: bool = False
    """Whether they were token ids."""
    scored: bool = False
    """Whether the loss was one cross-entropy over these very examples, or over their positions."""


class Samples(ProbeEvidence):
    """The first examples that one epoch fed, as keyed 32-bit digests."""

    name = "probe.samples"
    epoch: int
    rows: list[int]
    count: int
    whole: bool = False
    key: str | None = None
    """An id of the secret key. Digests under different keys cannot be compared."""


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


class MapShard(ProbeEvidence):
    """One shard of a `datasets.map` call. `shard` is None when no worker ran it."""

    name = "probe.mapped"
    shard: int | None
    rows: int


class CacheUse(ProbeEvidence):
    """A cache that was keyed with `asrun.cache_key`, and the fields that it was built under."""

    name = "probe.cache"
    cache: str
    parts: list[str]
    reused: bool
    built_under: dict[str, Any] | None
