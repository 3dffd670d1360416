"""Defines the evidence by which one launch is known to go on from where another was saved."""

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence


class Snapshot(msgspec.Struct, omit_defaults=True):
    """One optimizer, its scheduler and its weights at one moment. The first one's include the whole model."""

    form: str
    """The optimizer's class and its number of parameters, by which it is recognised in another launch."""
    weights: dict[int, str] = {}
    """The digest of a sample of each parameter, by its place. Sharded parameters are left out."""
    state: str | None = None
    """A digest of samples of the optimizer's state. It is absent with no state, and empty if sharded."""
    values: list[float] = []
    """A few values of its largest matrix, which tell a new random start from a near copy."""
    scheduled: int | None = None
    """The steps that its scheduler has counted, if it has one of torch's."""


class StartingState(ProbeEvidence):
    """An optimizer, just before its first update in the launch."""

    name = "probe.starting_state"
    optimizer: Snapshot


class SavedState(ProbeEvidence):
    """The training as it was when weights were saved, or when it ended."""

    name = "probe.saved_state"
    step: int
    optimizers: list[Snapshot]
    """In the order of their first updates. They list only the weights that have changed in the launch."""
    epochs: int = 0
    """The passes over the data that the launch had begun."""
    examples: int = 0
    """The examples that the last of those had fed to this rank."""
    ran_out: bool = False
    """Whether the loader had come to its end in that pass."""


class SavedWeights(ProbeEvidence):
    """What one call that saved tensors was given in the shapes of the trained parameters."""

    name = "probe.saved_weights"
    step: int
    has_trained: bool
    """Whether it had every trained parameter as it then was."""
    others: list[str] = []
    """The digest of a sample of each tensor that no parameter was equal to, such as an average."""
