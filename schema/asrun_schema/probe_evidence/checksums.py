"""Defines the evidence that covers every element of the live model: a checksum of each of its tensors."""

from typing import Literal

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence

Kind = Literal["parameter", "buffer", "outside"]
"""`outside` is a parameter that an optimizer trains and the model does not hold."""


class LiveTensor(msgspec.Struct, array_like=True, omit_defaults=True):
    """A tensor of the live model, or the part of it that one rank holds."""

    name: str
    shape: list[int]
    """Of the whole tensor."""
    dtype: str
    """As safetensors spells it."""
    kind: Kind = "parameter"
    loaded: bool = False
    """Whether its values were loaded from a file before the training."""
    tied: list[str] = []
    """Its other names in the model."""
    part: list[int] = []
    """For a part, its number of elements and then where it begins along each axis that was cut."""


class Checksums(ProbeEvidence):
    """Checksums of the live model's tensors, as they were before the training, at a save, or at the end.

    Rows of one moment and step add to each other. A frozen tensor is left out where no file can need it.
    """

    name = "probe.checksums"
    moment: Literal["start", "save", "end"]
    step: int
    sums: dict[str, list[str]]
    """By the dtype to which they were cast, a hexadecimal checksum for each tensor, or an empty string."""
    tensors: list[LiveTensor] = []
    """Empty if they are those of this process's previous row."""
    edited: list[str] = []
    """The trained tensors that the script has changed in place since the optimizer's last update."""
    replaced: dict[str, list[float]] = {}
    """The present values of the weight trail's matrices, where they are not as the last update left them."""


class Copy(msgspec.Struct, array_like=True):
    """A tensor that a save call was given, and that is not a tensor of the live model."""

    of: str
    """The live tensor that it stands in for. Empty if it is another module's own, such as a teacher's."""
    dtype: str
    checksum: str
    distance: float = 0.0
    """The root mean square of its difference from the live tensor, or from its samples if it is gone."""
    size: float = 0.0
    """The root mean square of the live tensor."""
    travelled: float = 0.0
    """The root mean square of the training's change to the live tensor's sampled values."""
    values: list[float] = []
    """Its values at the positions that the weight trail follows, if that follows the live tensor."""


class Copies(ProbeEvidence):
    """What one save call was given besides the live model's tensors, such as their moving average."""

    name = "probe.copies"
    step: int
    tensors: list[Copy]
