"""Defines the evidence on the model's weights, from its base to the files that were saved."""

from typing import Any

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence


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


class OtherMatrix(msgspec.Struct, array_like=True):
    """Samples of a matrix before its first update, at the last save and at the last look."""

    shape: list[int]
    before: str
    at_save: str
    after: str


class OtherNetworks(ProbeEvidence):
    """The matrices that an optimizer held and the main model does not."""

    name = "probe.other_networks"
    matrices: list[OtherMatrix]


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
    other_folders: list[str] = []
    """The other folders into which the command saved the model. Each has a record of its own."""
    is_a_part: bool = False
    """Whether the command saved the model in parts, so that only these folders together hold all of it."""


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
    edited: list[str] = []
    """Like the base's in their samples, and not in every element."""
    sampled: int | None = None
    """How many could be compared only in a sample. None in records that do not say."""


class BaseModel(ProbeEvidence):
    """The base model as it was loaded: each tensor's dtype, shape and a digest of a sample of it."""

    name = "probe.base"
    source: str = msgspec.field(name="name")
    tensors: dict[str, list[Any]]
