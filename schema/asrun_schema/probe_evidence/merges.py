"""Defines the evidence on a model that was made from another: by a merge, a cast or a new save."""

from typing import Literal

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence

Mismatch = Literal["missing", "reshaped", "misnamed", "unmerged", "left out", "extra", "resized", "unknown"]
"""Why a tensor was not compared.

A `missing` one is needed by the model that was saved, and one that is `left out` belongs to a part that it
may do without. `unmerged` is an adapter's own tensor in the result. `resized` is an embedding whose rows
follow a new vocabulary. An `unknown` one cannot be read, or changed in a way that cannot be worked out.
"""


class TensorGroup(msgspec.Struct, array_like=True):
    """The sums over tensors whose names differ only in their numbers, and that are all right or all wrong."""

    name: str
    """That of the first of them."""
    tensors: int
    elements: int
    wrong: int
    """The number of elements that are further from the expected value than rounding explains."""
    is_adapted: bool = False
    moved: int = 0
    """The number of elements that differ from the base's."""
    update: float = 0.0
    """The squared norm of the update, which is the expected values minus the base's."""
    along: float = 0.0
    """The dot product of the update with the found values minus the base's."""
    wrong_in_base: int = 0
    """How many wrong elements the same comparison found in the base, where it stopped at the first few."""


class UnmatchedGroup(msgspec.Struct, array_like=True):
    """Tensors whose names differ only in their numbers, and that were not compared for one reason."""

    name: str
    tensors: int
    why: Mismatch
    is_adapted: bool = False


class Comparison(ProbeEvidence):
    """Every element of a model, compared with its source, plus any adapter, when the model was sealed."""

    name = "probe.comparison"
    groups: list[TensorGroup]
    unmatched: list[UnmatchedGroup] = []
    dtype: str = ""
    """The type of most of the elements: the stored one, or a coarser one that they went through."""
    gaps: list[str] = []
    """Why parts of the adapter or of the output were left out."""
    quantised: str | None = None
    """Which model is quantised, so that its values may differ by more than rounding."""
    changes_shared_matrix: bool = False
    """Whether the adapter of the embedding or of the output head went into a matrix that both use."""


class MergeInTraining(ProbeEvidence):
    """A model that a training saved without its adapter, compared with the base plus the trained adapter."""

    name = "probe.merge_in_training"
    paths: list[str]
    comparison: Comparison
    right: list[str] = []
    """The saved tensors that are base plus adapter, or the base's own."""
    parameters: list[str] = []
    """The live parameters that went into them."""


class BaseComparison(ProbeEvidence):
    """The model that an adapter was merged into, compared with the one that its training began from."""

    name = "probe.base_comparison"
    trained_on: str
    target: str
    same: int
    """The number of tensors that are the same in every element."""
    unknown: int = 0
    """The number of tensors that are not seen to differ, and could not be compared in every element."""
    different: int = 0
    examples: list[str] = []
    """The first few of the different ones."""


class TensorChecksum(msgspec.Struct, array_like=True):
    """The checksum of all of a stored tensor."""

    dtype: str
    shape: list[int]
    checksum: str
    rounded: str = ""
    """That of its values rounded to bfloat16, for a tensor in another floating-point type."""


class BaseChecksums(ProbeEvidence):
    """The files from which a training loaded its base, read when the training was sealed."""

    name = "probe.base_checksums"
    tensors: dict[str, TensorChecksum]
