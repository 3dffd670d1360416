"""Defines the evidence on what became of a trained model: its GGUF files, its config and its tokenizer."""

from typing import Any, Literal

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence

Change = Literal[
    "paired", "regrouped", "transposed", "reshaped", "split", "fused", "resized", "plus one", "exponent"
]
"""What a converter did to a tensor. `paired` puts each head's two rotary halves into alternate rows."""
Match = Literal["compared", "copied", "undecoded", "misshapen", "misplaced", "unmatched"]


class Distances(msgspec.Struct, array_like=True, frozen=True):
    """How far a tensor lies from its source. A block is the values that its type stores together."""

    whole: float = 0.0
    """The norm of the error, over the norm of the source."""
    block: float = 0.0
    """The same in the worst block."""
    element: float = 0.0
    """The worst error of one value, over the largest value in the source's block."""
    broken: int = 0
    """The number of blocks that are all zero, or not finite, where the source's are not."""
    wrong: int = 0
    """In a tensor of plain numbers, how many are not the source's, rounded to that type."""


class KeptUpdate(msgspec.Struct, array_like=True, frozen=True):
    """Sums over one tensor, where the update is the source minus the base that it was trained from."""

    size: float
    """The update's squared norm."""
    along: float
    """The dot product of the file minus the base with the update."""
    variance: float
    """The variance that the rounding errors give `along`."""
    expected: float
    """What `along` would be after plain rounding in steps of the same size."""
    error: float
    """The squared norm of the rounding errors."""


class ConvertedTensor(msgspec.Struct, array_like=True, omit_defaults=True, frozen=True):
    """A tensor of a GGUF file, compared in every element with what it was made from."""

    name: str
    type: str
    match: Match
    """`copied` has the source's very bytes, `misplaced` holds another of the source's tensors, `misshapen`
    has a shape that its source cannot give, and `unmatched` has no source."""
    changes: list[Change] | None = None
    """None if the values cannot show them, as zeros cannot."""
    distances: Distances = Distances()
    update: KeptUpdate | None = None


class ConvertedFile(ProbeEvidence):
    """A GGUF file that a command wrote, compared with its source when the command had ended."""

    name = "probe.gguf"
    path: str
    source: str = ""
    architecture: str = ""
    tensors: list[ConvertedTensor] = []
    lost: list[str] = []
    """The source's tensors that belong in the file, and are not there."""
    left_out: list[str] = []
    """The source's other tensors that no file of the command holds, such as a vision tower's."""
    other_rows: dict[str, Distances] = {}
    """For each type, the distances of some rows of the file from the wrong rows of the source."""
    is_loadable: bool = False
    """Whether it is an adapter, or states its attention heads. llama.cpp loads no other transformer."""
    has_importance_matrix: bool = False
    base: Literal["none", "absent", "compared"] = "none"
    """Whether the source is a fine-tune of some base, and whether that base was at hand."""
    kept_before: float | None = None
    """The share of the update that earlier steps left in the source."""
    scales: tuple[float, float] | None = None
    """For an adapter, the factor of its product in training and in llama.cpp, where they differ most."""
    damage: str | None = None
    """Why it is no sound GGUF file."""
    gap: str | None = None
    """Why it could not be compared."""


class TrainedConfig(ProbeEvidence):
    """The config of the model that trained."""

    name = "probe.trained_config"
    values: dict[str, Any]
    defaults: dict[str, Any] = {}
    """What a loader takes for a key that a saved config lacks, where that is not the trained value."""
    stops: list[int] = []
    """The tokens at which it stopped generating."""


class TrainedSetup(ProbeEvidence):
    """What a later step must keep of a model besides its weights. Each step hands it on to the next."""

    name = "probe.trained_setup"
    origin: Literal["training", "source"]
    """`source` if no training was recorded, so that the files which the first step read stand for it."""
    config: TrainedConfig | None = None
    vocabulary: tuple[int, str] | None = None
    """The number of tokens that the model has rows for, and a digest of them."""
    tokens: int = 0
    """The number of tokens in the tokenizer, which may be larger."""
    end_token: int | None = None
    stops: list[int] = []
    """The tokens at which generation must stop."""
    templates: list[str] = []
    """The digests of the texts that count as the chat template."""
    templates_without_start: list[str] = []
    """The same without the BOS token, which llama.cpp puts before a prompt by itself."""
    rules: dict[str, str] = {}
    """The digests of the tokenizer's merges, normaliser and other rules, by name."""
    trials: list[str] = []
    """The digests of the ids that it gives some fixed texts."""


class TrialTexts(ProbeEvidence):
    """The digests of the ids that a step's saved tokenizer gives those texts, if its rules read otherwise."""

    name = "probe.trial_texts"
    digests: list[str]
