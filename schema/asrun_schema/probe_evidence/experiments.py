"""Defines the evidence on what `manifest ablate` saw when it ran a command with one key changed."""

from typing import Any, Literal

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence

Stage = Literal[
    "initial weights",
    "batches",
    "loss",
    "gradients",
    "weights",
    "other tensors",
    "number of steps",
    "saved tensors",
]
Text = Literal["same", "lists", "repeats", "differs"]
"""How what is printed, or written as text, compares. It `lists` the value beside the key's name, `repeats`
it elsewhere, or `differs` in more than the value."""


class Reading(msgspec.Struct, omit_defaults=True):
    """One stage at one step of one rank: a word for each unchanged run, and for each changed one.

    Two runs have the same word if the stage had the same digest in both.
    """

    stage: Stage
    step: int
    unchanged: list[str]
    changed: list[str]
    rank: int = 0
    unchanged_sums: list[list[float]] = []
    changed_sums: list[list[float]] = []
    """Sums over fixed parts of the tensors, in each run. Present where the command does not repeat."""


class Trial(msgspec.Struct, omit_defaults=True):
    """The command with one other value."""

    value: str
    """The other value, in words."""
    readings: list[Reading] = []
    """At the first step that differs, or else at the last."""
    failure: str | None = None
    refused: bool = False
    """Whether it failed because the value is not a valid one, which says nothing about the key."""
    finished: bool = False
    """Whether the command ran to its end."""
    later: str | None = None
    """How the value may act after the last step: where it is read or kept."""
    read_later: str | None = None
    """Where code that may still run reads it from the config. The recorded run shows whether that code
    did."""
    text: Text = "same"
    only_announces: bool = False
    """Whether the text that `differs` reports no figure of the training, like what comes before it."""


class Experiment(ProbeEvidence):
    """All the trials of one key."""

    name = "probe.experiment"
    key: str
    asked: Any
    steps: int
    """The optimizer steps of an unchanged run."""
    trials: list[Trial] = []
    untried: str | None = None
    """Why there is no trial."""
    is_choice: bool = False
    """Whether the value is one of several that the program knows."""
    is_made_up: bool = False
    """Whether the other values are words that the program may not know."""
    read_by: str | None = None
    """Another script of the project that reads the key, if the training's own code does not."""


class Environment(ProbeEvidence):
    """The environment variables of a command, as digests keyed with a secret of the user's machine."""

    name = "probe.environment"
    salt: str
    key: str
    """An id of the secret key. Digests under different keys cannot be compared."""
    variables: dict[str, str]
    """The digest of each value, under that of its name."""
    incidental: dict[str, str]
    """Likewise for those that differ between any two shells or jobs."""
    is_inside_program: bool = False
    """Whether the program had begun, and so may have set some of them itself."""
