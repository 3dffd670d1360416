"""Padding and packing."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec

from asrun_schema.probe_evidence.base import IN_FORCE
from asrun_schema.probe_evidence.data import Loader, PreparedRows
from asrun_schema.probe_evidence.tokens import PackedInput, Tokens
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.fraction import Fraction, FractionCheck
from asrun_verify.context import probes
from asrun_verify.context.examples import doubt_other_token, never_reached, tokens_fed
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.numbers import finite

_MOSTLY_PADDING = 0.75
_MOSTLY_FULL = 0.8
"""Texts that are joined and cut into blocks leave a short block now and then."""


def _joins_examples(sources: Sources) -> bool:
    """Whether the collator makes one sequence of the examples that the sampler drew."""
    loader = probes.latest(sources, Loader)
    return set(loader.fed_sizes) == {1} and max(loader.sizes, default=1) > 1


class PaddingMasked(FractionCheck, frozen=True):
    """Padding carries no loss. Batches that are over three quarters padding are a warning."""

    id = "padding_masked"
    tolerated = 0.1
    noted = 0.0
    rules_out = "Labels that were copied from the padded ids."
    cannot_see = "A loss that ignores the pad id by itself, so outside Trainer this only warns."
    next_step = "Set the labels to -100 wherever the attention mask is 0."
    is_final = finality.if_fair_sample_all_flawed

    def gather(self, sources: Sources) -> Fraction:
        tokens = tokens_fed(sources)
        padding = max(tokens.padding, tokens.padding_supervised)
        if not padding:
            raise never_reached(sources, "no batch had padding")
        if not tokens.eligible:
            raise Unobserved("no batch with labels had padding")
        doubt_other_token(sources)
        excused = bool(tokens.padding_supervised) and not probes.plan(sources).can(Ability.LOSS_FROM_LABELS)
        share = (
            f"padding tokens carry loss ({tokens.padding / (tokens.padding + tokens.tokens):.0%} "
            "of the input is padding)"
        )
        return Fraction(tokens.padding_supervised, padding, share, excused)


class PaddingShare(Check[Tokens], frozen=True):
    """With padding turned off, almost none is left. Otherwise, input that is over 75% padding is a
    warning. With `only_warns`, it is a guard.
    """

    id = "padding_share"
    rules_out = "Padding-free batches that are padded."
    cannot_see = "Padding in batches that have neither an attention mask nor a pad id."
    next_step = "Check that the collator is the trainer's own."

    only_warns: bool = False

    def is_guard(self) -> bool:
        return self.only_warns

    def gather(self, sources: Sources) -> Tokens:
        if sources.field.setting == "padding_free" and not sources.request:
            raise NotApplicable("padding is allowed")
        tokens = tokens_fed(sources)
        if sources.request is True and not (tokens.padding or tokens.packed_rows or _joins_examples(sources)):
            raise never_reached(sources, "no batch held examples of different lengths")
        return tokens

    def judge(self, request: Any, evidence: Tokens) -> Outcome:
        share = evidence.padding / max(1, evidence.padding + evidence.tokens)
        observed = f"{share:.0%} of the input is padding"
        flat = evidence.packed_rows > 0 or share < 0.01
        return Outcome(request is not True or flat, observed, observed if share > _MOSTLY_PADDING else None)

    def failures(self, request: Any, evidence: Tokens) -> Iterable[Failure]:
        yield Failure(
            "padded sequences",
            request,
            msgspec.structs.replace(evidence, padding=evidence.tokens, packed_rows=0),
        )


class BoundariesFed(FractionCheck, frozen=True):
    """Examples that were joined into one sequence came with position ids, or other marks of their
    boundaries.
    """

    id = "boundaries_fed"
    guard = True
    rules_out = "A collator that flattens a batch and drops its boundaries, so that texts see one another."
    cannot_see = "Batches of one example, and an attention kernel that ignores the marks."
    next_step = "Keep the position ids that the flattening collator returns, and add no attention mask."
    is_final = finality.always

    def gather(self, sources: Sources) -> Fraction:
        if sources.request is not True:
            raise NotApplicable("nothing is configured")
        tokens = tokens_fed(sources)
        if not _joins_examples(sources) or IN_FORCE + "boundary_marks" in sources.subject.record.seen:
            raise NotApplicable("the examples were not joined, or their boundaries are marked in another way")
        return Fraction(
            tokens.rows - tokens.packed_rows,
            tokens.rows,
            "flattened batches do not mark where each example starts",
        )


class Packing(Check[tuple[bool, Tokens]], frozen=True):
    """Examples are packed if and only if that was configured, and the texts of a packed sequence cannot see
    one another.

    Loss on the first token of a later text in a sequence is a warning.
    """

    id = "packing"
    rules_out = "Packing that did not happen, or an attention mask that erases its boundaries."
    cannot_see = "An attention kernel that ignores the position ids which mark the boundaries."
    next_step = "Feed packed sequences with position ids and without a plain attention mask."

    def gather(self, sources: Sources) -> tuple[bool, Tokens]:
        label = "eval" if sources.field.setting == "eval_packing" else "train"
        prepared = [
            p for p in probes.maybe(sources, PreparedRows) if (p.label == "train") == (label == "train")
        ]
        if label == "eval" and (sources.request is None or not prepared):
            raise NotApplicable("no evaluation set was prepared with this setting")
        tokens = tokens_fed(sources) if label == "train" else Tokens()
        packed = any(p.packed for p in prepared) or bool(tokens.packed_rows)
        if any(not one.boundaries for one in probes.maybe(sources, PackedInput)):
            tokens.packed_under_mask = tokens.packed_rows
        if IN_FORCE + "packing_isolates" in sources.subject.record.seen:
            tokens.packed_under_mask = 0  # The framework keeps texts apart only under a key of its own.
        if not isinstance(sources.request, bool) or (
            packed and not sources.request and not any(p.packed for p in prepared)
        ):
            if not tokens.packed_under_mask:
                raise NotApplicable("nothing is configured")
        elif sources.request and not packed and tokens.rows:
            if not tokens.padding or sum(tokens.lengths.values()) >= _MOSTLY_FULL * tokens.rows:
                raise Unobserved("the sequences are full, and show no boundaries between examples")
            if 2 * tokens.tokens > _MOSTLY_FULL * tokens.texts * (
                finite(sources.setting("max_length")) or math.inf
            ):
                raise never_reached(sources, "the examples are too long for two to share a sequence")
        elif sources.request and not packed:
            raise Unobserved("no evaluation set was seen to be packed")
        return packed, tokens

    def judge(self, request: Any, evidence: tuple[bool, Tokens]) -> Outcome:
        packed, tokens = evidence
        if tokens.packed_under_mask:
            return Outcome(
                False,
                f"{tokens.packed_under_mask:,} packed sequences reached the model without their boundaries",
            )
        crossing = f"{tokens.boundaries_supervised:,} texts are predicted from the end of the one before"
        observed = (
            f"{tokens.texts:,} examples in {tokens.rows:,} sequences"
            if tokens.rows
            else "packed sequences"
            if packed
            else "unpacked sequences"
        )
        return Outcome(request == packed, observed, crossing if tokens.boundaries_supervised else None)
