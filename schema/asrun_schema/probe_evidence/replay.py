"""Defines how a trained model behaved on a few fixed inputs, and how something that claims to be it did."""

from typing import Literal

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence

Origin = Literal["training", "saved files", "the subject"]
"""Where a part of the reference was taken: in the training, or from files that may be the very subject."""


class Encoded(msgspec.Struct, omit_defaults=True):
    """A text as tokens."""

    ids: list[int]
    pieces: list[str]
    """The text of each token."""


class FixedInput(msgspec.Struct, omit_defaults=True):
    """One of the chats or texts that come with asrun, as the training's template and tokenizer encode it."""

    messages: list[dict[str, str]]
    """With no chat template, the last message's content is the whole prompt."""
    prompt: Encoded
    answer: Encoded
    dated: tuple[int, int] | None = None
    """The range of the prompt's tokens in which the template writes today's date."""


class ReferenceInputs(ProbeEvidence):
    """The fixed inputs, as the training would have encoded them."""

    name = "probe.reference_inputs"
    inputs: list[FixedInput]
    is_chat: bool
    end: Encoded | None = None
    """The token that ends an answer."""
    added: list[tuple[int, int]] = []
    """The ranges of the ids of special and added tokens. All other tokens are ordinary text."""


class Prediction(msgspec.Struct, omit_defaults=True):
    """What the model made of one input: after some of the answer's tokens, or of all of it at once."""

    input: int
    position: int
    tokens: list[int]
    """The next tokens whose log-probabilities these are. Empty for a model that writes no text."""
    trained: list[float]
    base: list[float] = []


class ReferenceOutputs(ProbeEvidence):
    """The outputs of the trained model and of its base. Only tokens of the fixed texts are named."""

    name = "probe.reference_outputs"
    model_class: str
    bits: float
    """The precision of its weights."""
    predictions: list[Prediction]
    ends: list[int] = []
    """The inputs after whose answer the trained model would clearly stop."""

    @property
    def has_base(self) -> bool:
        return all(each.base for each in self.predictions)


class SeenPrompt(msgspec.Struct, omit_defaults=True):
    """What a chat became. A prompt that differs is kept only up to a little past the difference."""

    count: int
    ids: list[int] | None = None
    pieces: list[str] | None = None
    text: str | None = None


class SeenStops(msgspec.Struct, omit_defaults=True):
    """What ends an answer."""

    at_the_end_token: bool | None = None
    tokens: Encoded | None = None
    """The other tokens that were seen, or are declared, to end one."""
    texts: list[str] = []
    """The stop strings."""
    lists_all: bool = False
    """Whether it says which tokens and texts it stops at. If not, only a few ordinary tokens were tried."""


class Replay(ProbeEvidence):
    """How a loaded model or a server answered the fixed inputs, beside the reference."""

    name = "probe.replay"
    subject: str
    """What was asked, for people."""
    file: str | None
    """What was loaded, as a path within the artifact. None for a server that was named by its URL."""
    inputs: ReferenceInputs | None
    outputs: ReferenceOutputs | None
    inputs_from: Origin = "training"
    outputs_from: Origin = "training"
    why_not_live: str | None = None
    """Why the training took no outputs."""
    writes_text: bool = True
    bits: float | None = None
    """The precision of the subject's weights, if it tells."""
    prompts: list[SeenPrompt] = []
    stops: SeenStops | None = None
    values: list[list[float | None]] = []
    """For each prediction, the subject's values. None is a token that was not among its likeliest."""
    floors: list[float | None] = []
    """For each prediction, the lowest log-probability that the subject listed."""
    missing: dict[str, str] = {}
    """Why there is no evidence: by field, and under `base` for the base model's outputs."""
