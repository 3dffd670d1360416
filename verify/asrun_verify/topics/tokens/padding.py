"""Checks padding and packing."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.base import IN_FORCE
from asrun_schema.probe_evidence.data import Loader, PreparedRows
from asrun_schema.probe_evidence.tokens import PackedInput, Tokens
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.context import probes
from asrun_verify.context.examples import never_reached, note_uncounted_token, tokens_fed
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.numbers import finite

_MOSTLY_PADDING = 0.75
_MOSTLY_FULL = 0.8
"""The share that counts as full. Texts that are joined and cut into blocks leave a short block at times."""


def _joins_examples(sources: Sources) -> bool:
    """Tell whether the collator makes one sequence of the examples that the sampler drew."""
    loader = probes.latest(sources, Loader)
    return set(loader.fed_sizes) == {1} and max(loader.sizes, default=1) > 1


class PaddedTokens(NamedTuple):
    tokens: Tokens
    every_label_counts: bool
    """Whether the loss is known to count every label but -100. A script's own may ignore the pad id."""

    @property
    def padding(self) -> int:
        """The number of padding tokens. An encoder-decoder may have them only among its labels."""
        return max(self.tokens.padding, self.tokens.padding_supervised)


class PaddingMasked(CountsFlaws[PaddedTokens], frozen=True):
    """Padding carries no loss. Batches that are over three quarters padding are a warning."""

    id = "padding_masked"
    tolerated = 0.1
    noted = 0.0
    rules_out = "Labels that were copied from the padded ids."
    cannot_see = "A loss that ignores the pad id by itself, so outside Trainer this only warns."
    next_step = "Set the labels to -100 wherever the attention mask is 0."
    is_final = finality.if_fair_sample_all_flawed

    def gather(self, sources: Sources) -> PaddedTokens:
        padded = PaddedTokens(tokens_fed(sources), probes.plan(sources).can(Ability.LOSS_FROM_LABELS))
        if not padded.padding:
            raise never_reached(sources, "no batch had padding")
        if not padded.tokens.eligible:
            raise Unobserved("no batch with labels had padding")
        note_uncounted_token(sources)
        return padded

    def count(self, request: Any, evidence: PaddedTokens) -> Fraction:
        tokens = evidence.tokens
        what = f"padding tokens carry loss ({_padding_share(tokens):.0%} of the input is padding)"
        return Fraction(tokens.padding_supervised, evidence.padding, what, not evidence.every_label_counts)

    def failures(self, request: Any, evidence: PaddedTokens) -> Iterable[Failure]:
        # Where the padding has no labels, that rules out loss on it under any loss function, and the fault
        # needs both labels and a loss that counts them. Where it has some, only the loss that ran can decide.
        every_label_counts = evidence.every_label_counts or not evidence.tokens.padding_supervised
        labelled = replace(evidence.tokens, padding_supervised=evidence.padding)
        yield Failure("padding that carries loss", request, PaddedTokens(labelled, every_label_counts))


def _padding_share(tokens: Tokens) -> float:
    return tokens.padding / max(1, tokens.padding + tokens.tokens)


def _nothing_needed_padding(judged: Judged[Tokens]) -> None:
    sources, tokens = judged.sources, judged.evidence
    if sources.request is True and not (tokens.padding or tokens.packed_rows or _joins_examples(sources)):
        raise never_reached(sources, "no batch held examples of different lengths")


class PaddingShare(Check[Tokens], frozen=True):
    """With padding turned off, almost none is left. Otherwise, input that is over 75% padding is a
    warning. With `only_warns`, it is a guard.
    """

    id = "padding_share"
    rules_out = "Padding-free batches that are padded."
    cannot_see = "Padding in batches that have neither an attention mask nor a pad id."
    next_step = "Check that the collator is the trainer's own."
    doubts = (_nothing_needed_padding,)

    only_warns: bool = False

    def is_guard(self) -> bool:
        return self.only_warns

    def gather(self, sources: Sources) -> Tokens:
        if sources.field.setting == "padding_free" and not sources.request:
            raise NotApplicable("padding is allowed")
        return tokens_fed(sources)

    def judge(self, request: Any, evidence: Tokens) -> Outcome:
        share = _padding_share(evidence)
        observed = f"{share:.0%} of the input is padding"
        flat = evidence.packed_rows > 0 or share < 0.01
        return Outcome(request is not True or flat, observed, observed if share > _MOSTLY_PADDING else None)

    def failures(self, request: Any, evidence: Tokens) -> Iterable[Failure]:
        yield Failure("padded sequences", request, replace(evidence, padding=evidence.tokens, packed_rows=0))


class BoundariesFed(CountsFlaws[Tokens], frozen=True):
    """Examples that were joined into one sequence came with position ids, or other marks of their
    boundaries.
    """

    id = "boundaries_fed"
    guard = True
    rules_out = "A collator that flattens a batch and drops its boundaries, so that texts see one another."
    cannot_see = "Batches of one example, and an attention kernel that ignores the marks."
    next_step = "Keep the position ids that the flattening collator returns, and add no attention mask."
    is_final = finality.always

    def gather(self, sources: Sources) -> Tokens:
        if sources.request is not True:
            raise NotApplicable("nothing is configured")
        tokens = tokens_fed(sources)
        if not _joins_examples(sources) or IN_FORCE + "boundary_marks" in sources.context.record.seen:
            raise NotApplicable("the examples were not joined, or their boundaries are marked in another way")
        return tokens

    def count(self, request: Any, evidence: Tokens) -> Fraction:
        what = "flattened batches do not mark where each example starts"
        return Fraction(evidence.rows - evidence.packed_rows, evidence.rows, what)


class PackedSequences(NamedTuple):
    """What the preparation of a set, its batches and the model's inputs show of packing."""

    prepared_packed: bool
    tokens: Tokens
    """The counts of the batches. They are all 0 for an evaluation set, whose batches are not counted."""
    boundaries_forwarded: bool
    """Whether the marks of the boundaries reached the model in every batch that was looked at."""
    is_meant_to_isolate: bool
    """This is false under a framework that keeps texts apart only when a key of its own says so."""

    def is_packed(self) -> bool:
        return self.prepared_packed or self.tokens.packed_rows > 0

    def without_boundaries(self) -> int:
        """Count the packed sequences whose texts could see one another, and should not have."""
        if not self.is_meant_to_isolate:
            return 0
        return self.tokens.packed_under_mask if self.boundaries_forwarded else self.tokens.packed_rows


def _packing_is_not_configured(judged: Judged[PackedSequences]) -> None:
    """Skip a field that is no switch, or is off while only the collator joins examples.

    Lost boundaries are a fault whatever is configured.
    """
    request, sequences = judged.sources.request, judged.evidence
    joined_by_collator = not request and sequences.is_packed() and not sequences.prepared_packed
    if (not isinstance(request, bool) or joined_by_collator) and not sequences.without_boundaries():
        raise NotApplicable("nothing is configured")


def _packing_may_leave_no_trace(judged: Judged[PackedSequences]) -> None:
    sources, tokens = judged.sources, judged.evidence.tokens
    if sources.request is not True or judged.evidence.is_packed():
        return
    if not tokens.rows:
        raise Unobserved("no evaluation set was seen to be packed")
    if not tokens.padding or sum(tokens.lengths.values()) >= _MOSTLY_FULL * tokens.rows:
        raise Unobserved("the sequences are full, and show no boundaries between examples")
    limit = finite(sources.setting("max_length")) or math.inf
    if 2 * tokens.tokens > _MOSTLY_FULL * tokens.texts * limit:
        raise never_reached(sources, "the examples are too long for two to share a sequence")


class Packing(Check[PackedSequences], frozen=True):
    """Examples are packed if and only if that was configured, and the texts of a packed sequence cannot see
    one another.

    Loss on the first token of a later text in a sequence is a warning.
    """

    id = "packing"
    rules_out = "Packing that did not happen, or an attention mask that erases its boundaries."
    cannot_see = "An attention kernel that ignores the position ids which mark the boundaries."
    next_step = "Feed packed sequences with position ids and without a plain attention mask."
    excuses = (_packing_is_not_configured, _packing_may_leave_no_trace)
    doubts = (_packing_is_not_configured,)

    def gather(self, sources: Sources) -> PackedSequences:
        for_training = sources.field.setting != "eval_packing"
        sets = [one for one in probes.maybe(sources, PreparedRows) if (one.label == "train") == for_training]
        if not for_training and (sources.request is None or not sets):
            raise NotApplicable("no evaluation set was prepared with this setting")
        return PackedSequences(
            prepared_packed=any(one.packed for one in sets),
            tokens=tokens_fed(sources) if for_training else Tokens(),
            boundaries_forwarded=all(one.boundaries for one in probes.maybe(sources, PackedInput)),
            is_meant_to_isolate=IN_FORCE + "packing_isolates" not in sources.context.record.seen,
        )

    def judge(self, request: Any, evidence: PackedSequences) -> Outcome:
        if exposed := evidence.without_boundaries():
            return Outcome(False, f"{exposed:,} packed sequences reached the model without their boundaries")
        tokens, packed = evidence.tokens, evidence.is_packed()
        if tokens.rows:
            observed = f"{tokens.texts:,} examples in {tokens.rows:,} sequences"
        else:
            observed = "packed sequences" if packed else "unpacked sequences"
        crossing = f"{tokens.boundaries_supervised:,} texts are predicted from the end of the one before"
        return Outcome(request == packed, observed, crossing if tokens.boundaries_supervised else None)
