"""Defines the evidence on training a part of a model: LoRA adapters, and freezes."""

from typing import Any

from asrun_schema.probe_evidence.base import ProbeEvidence


class Adapter(ProbeEvidence):
    """The adapted modules of the live model: rank, scaling, and what else each has."""

    name = "probe.adapter"
    modules: dict[str, dict[str, Any]]
    saved_modules: list[str]
    candidates: list[str]
    """The other modules that could have been adapted."""


class OtherAdapter(Adapter):
    """The layers that another of PEFT's methods than LoRA has adapted, such as IA3, LoHa or VeRA."""

    name = "probe.other_adapter"


class BaseRevision(ProbeEvidence):
    """The revision of a repository on the Hub that the base model was loaded from."""

    name = "probe.base_revision"
    repository: str
    revision: str
    commit: str
    same_weights: list[str]
    """The branches, tags and commits in the training machine's cache that have the same weights."""
    other_weights: list[str]
    """Those that have other weights. One whose weights were not fetched is in neither list."""


class NoPeftLora(ProbeEvidence):
    """The model has none of PEFT's LoRA layers. What else trains that is, or may be, an adapter."""

    name = "probe.no_peft_lora"
    trainable: int
    """Tensors."""
    pairs: int = 0
    """Of thin matrices that train beside a frozen one or start at zero: LoRA that is written by hand."""
    doubt: str | None = None
    """Why an adapter of another kind cannot be ruled out."""


class FrozenState(ProbeEvidence):
    """What a freeze concerns besides the model's parameters."""

    name = "probe.frozen_state"
    statistics: list[str]
    """The running statistics of normalisation layers."""
    moved: list[str]
    """The saved buffers, statistics or not, that changed during the training."""
    elsewhere: bool | None = None
    """Whether the process held untrained parameters outside the model. Not sought if many inside are."""
    feeding: list[str] = []
    """Frozen normalisation layers in train mode whose results were seen to reach a trained layer."""
    unsampled: list[str] = []
    """The saved buffers that were too large to be followed, so that only their checksums can tell."""
