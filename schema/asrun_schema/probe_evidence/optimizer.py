"""Defines the evidence on optimizers, their rates and the gradients that they applied."""

from typing import Any

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence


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
    state_bits: int | None = None
    """The width of the narrowest state of a large parameter."""
    paged: bool | None = None


class Rates(ProbeEvidence):
    """For each group: its base learning rate, and the lowest and the highest that a step used
    so far.
    """

    name = "probe.rates"
    groups: list[tuple[list[float], float, float]]
    complete: bool = False
    """In the first steps: whether every optimizer has stepped, and together they train the whole model."""


class Gradient(ProbeEvidence):
    """The gradients that one sampled step applied."""

    name = "probe.gradient"
    norm: float
    largest: float
    low_precision: bool = False
    largest_norm: float | None = None
    """The largest norm of one parameter's gradient."""
    optimizer: int = 0
    """Which of the training's optimizers applied them, in the order of their first steps."""


class LossScaler(ProbeEvidence):
    """A loss scaler was at work, and has skipped this many steps so far."""

    name = "probe.loss_scaler"
    skipped: int
