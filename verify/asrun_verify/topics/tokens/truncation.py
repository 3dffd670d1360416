"""The length limit, and the examples that were lost to it."""

from typing import Any

from asrun_schema.probe_evidence.data import PreparedRows
from asrun_schema.probe_evidence.tokens import Tokens
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.checks.fraction import Fraction, FractionCheck
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.examples import causal_tokens, never_reached, tokens_fed
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.values.numbers import finite

_ENOUGH_TEXTS = 200


class LengthLimit(Check[Tokens], frozen=True):
    """The longest text that was fed is exactly as long as the limit. A limit that none reached is
    unobserved."""

    id = "length_limit"
    rules_out = "A limit that was not applied, or a lower one that cut the texts instead."
    cannot_see = "Limits on a part of a text, such as the prompt."
    next_step = "Check the key's name for this version, and any limit in the tokenizer or the collator."

    def gather(self, sources: Sources) -> Tokens:
        limit, tokens = amount_of(sources.request), tokens_fed(sources)
        if not tokens.lengths:
            raise Unobserved("no batch held any text")
        ((longest, count),) = tokens.lengths.items()
        # Many texts of one length that lack the ending which the others have were cut there.
        cut = count >= max(8, tokens.texts / 5) and tokens.ends_in_eos <= tokens.texts - 0.8 * count
        if longest < limit and not (
            cut and tokens.ends_in_eos and not tokens.packed_rows and not sources.setting("packing")
        ):
            raise never_reached(
                sources, f"no example reached the length limit; the longest had {longest:,} tokens"
            )
        if longest != limit and _may_limit_another_part(tokens.parts, limit):
            raise Unobserved("the batches have several parts, and the limit may be on one or on their sum")
        if sources.field.origin == "default" and longest != limit:
            raise Unobserved("left at its default, and the script prepared the examples itself")
        return tokens

    def judge(self, request: Any, evidence: Tokens) -> Outcome:
        ((longest, count),) = evidence.lengths.items()
        return Outcome(
            0 <= longest - float(request) <= 1,
            f"{count:,} of {evidence.texts:,} examples at the longest length, {longest:,} tokens",
        )

    def is_final(self, sources: Sources) -> bool:
        """Call a text above the limit final."""
        longest = max(tokens_fed(sources).lengths, default=0)
        return longest > (finite(sources.request) or longest)


def _may_limit_another_part(parts: dict[str, int], limit: float) -> bool:
    """A prompt is joined to its answer, and then cut, after the batch was seen."""
    return limit in parts.values() or any("prompt" in name for name in parts)


class RowsKept(FractionCheck, frozen=True):
    """Few examples were dropped by TRL's preparation, or were fed with no token that carries loss."""

    id = "rows_kept"
    guard = True
    tolerated = 0.25
    noted = 0.02
    rules_out = "A length limit that cuts off the whole answer."
    cannot_see = "Examples that the script filters out itself."
    next_step = "Raise the length limit, or shorten the prompts."
    is_final = finality.if_fair_sample_all_flawed

    def gather(self, sources: Sources) -> Fraction:
        prepared = [p for p in probes.maybe(sources, PreparedRows) if p.label == "train" and not p.packed]
        if prepared and prepared[-1].after < prepared[-1].before:
            sources.cite("seen in SFTTrainer's prepared dataset")
            return Fraction(
                prepared[-1].before - prepared[-1].after, prepared[-1].before, "examples were dropped"
            )
        tokens = causal_tokens(sources)
        if tokens.texts < _ENOUGH_TEXTS:
            probes.ending(sources)
        return Fraction(tokens.without_loss, tokens.texts, "examples had no token that carries loss")
