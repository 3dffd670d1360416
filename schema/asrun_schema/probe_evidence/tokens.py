"""Defines the evidence on the tokens that were fed, and the template and tokenizer that made them."""

import hashlib
from typing import Any

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence


def digest_of(value: Any) -> str:
    """Digest a part of a tokenizer, or the ids that it gives a text."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


class Tokens(ProbeEvidence):
    """Counts over the rows that were fed since the last such observation. A packed row holds several
    texts."""

    name = "probe.tokens"
    rows: int = 0
    texts: int = 0
    tokens: int = 0
    padding: int = 0
    eligible: int = 0
    """Tokens that would carry loss with no mask."""
    supervised: int = 0
    causal: int = 0
    """Texts whose labels are their own tokens."""
    without_loss: int = 0
    prompt_masked: int = 0
    """Texts whose loss begins later than it could."""
    end_supervised: int = 0
    end_masked: int = 0
    """Texts whose loss stops just before an end-of-turn token."""
    doubled_prefix: int = 0
    prefixed: int = 0
    ends_in_eos: int = 0
    padding_supervised: int = 0
    boundaries_supervised: int = 0
    packed_rows: int = 0
    packed_under_mask: int = 0
    """Packed sequences that also had a plain attention mask, which lets their texts see one another."""
    beyond_vocabulary: int = 0
    """How many more entries the training's tokenizer would need to have every id that was fed."""
    lengths: dict[int, int] = {}
    """The number of texts of the greatest length, by that length."""
    parts: dict[str, int] = {}
    """The longest text of each part, for batches that have several: `chosen`, `rejected`, `prompt`."""
    unprefixed: int = 0
    """Texts that do not begin with the BOS token, under a tokenizer that has one."""
    unknown: int = 0
    """Tokens that are the tokenizer's unknown token, where that is not also its pad, BOS or EOS token."""
    end_unknown: int = 0
    """Texts that were fed while no tokenizer was seen that names an end-of-turn token."""


class CompletionMask(ProbeEvidence):
    """The positions of all the completions that an online trainer trained on, and those that carried loss."""

    name = "probe.completion_mask"
    positions: int
    supervised: int


class Template(ProbeEvidence):
    """A chat template, by its digest and by that of its rendering of some fixed conversations."""

    name = "probe.template"
    sha256: str
    rendering: str | None
    role: str
    """`rendered` at the point of use, `known` when it was only read, `swapped` in by TRL, `of_a_dataset`
    that names its own, or `named` as one of the tokenizer's several."""


class Vocabulary(ProbeEvidence):
    """The tokenizer that the training used: its size, a digest of its ids, and its special tokens."""

    name = "probe.vocabulary"
    size: int
    digest: str
    end: str | None
    start: str | None = None
    pad: str | None = None
    trials: list[str] = []
    """The digests of the ids that it gives some fixed texts."""

    @classmethod
    def of(cls, ids: dict[str, int], end: str | None) -> "Vocabulary":
        return cls(max(ids.values(), default=-1) + 1, digest_of(ids), end)


class SavedTokenizer(ProbeEvidence):
    """The digest of a saved tokenizer.json, and of the ids that its tokenizer gave the fixed texts."""

    name = "probe.saved_tokenizer"
    sha256: str
    trials: list[str]


class PackedInput(ProbeEvidence):
    """What of a packed batch reached the model: the marks of its boundaries, or a plain mask that erases
    them."""

    name = "probe.forwarded"
    boundaries: bool


class TemplateMarkers(ProbeEvidence):
    """Examples that were fed, and how many hold the text that a template puts before an answer."""

    name = "probe.markers"
    sha256: str
    rows: int
    found: int
    cut: int = 0
    """Those of the others that reach the length limit, and so may have lost their answer."""
    opened: int | None = None
    """Examples that begin as the template does where a conversation has no system turn, if sought."""
    without_system: int = 0
    """Examples with no system turn, under a template that always writes one."""


class Turns(ProbeEvidence):
    """Texts that were fed, cut into turns at the text that the template puts before an answer."""

    name = "probe.turns"
    texts: int = 0
    with_answer: int = 0
    cut: int = 0
    """Texts with no answer that are as long as the limit, which may have cut it off."""
    turns: int = 0
    """Those of texts that have labels."""
    prompts_with_loss: int = 0
    answers_with_loss: int = 0
    earlier: int = 0
    """Turns that another follows in their text."""
    earlier_with_loss: int = 0
    other_opening: int = 0
    """Texts that begin otherwise than the template does where a conversation has no system turn."""


class OtherRoles(ProbeEvidence):
    """The turns of others than the assistant that were fed since the last such observation, by role.

    Roles that the template sets off alike count together, under their names joined by `|`.
    """

    name = "probe.other_roles"
    turns: dict[str, int]
    with_loss: dict[str, int]
    """The turns in which most of what is said carries loss."""
    untold: list[str] = []
    """The roles of the data whose turns cannot be told from the assistant's, and so are not counted."""
    unsure: list[str] = []
    """The roles that stand where the assistant's own thought or its call of a tool would."""
    roles_unknown: bool = False
    """Whether no conversation of the data was seen, so that only the usual roles were sought."""


class NamedTemplate(ProbeEvidence):
    """A template that a framework knows by name, and encodes with in its own way."""

    name = "probe.named_template"
    template: str
    tokenizers: str | None
    """The digest of the tokenizer's chat template, if it has one."""
    alike: bool | None
    """Whether that puts the same text before an answer. None if it could not be rendered."""
    opens_alike: bool | None = None
    """Whether it also puts the same text before the first question, such as a default system prompt."""
