"""Checks the length limit, and the examples that were lost to it."""

from typing import Any

from asrun_schema.probe_evidence.data import PreparedRows
from asrun_schema.probe_evidence.tokens import Tokens
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Judged, Outcome
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.examples import causal_tokens, never_reached, tokens_fed
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.values.numbers import finite

_ENOUGH_TEXTS = 200


def _no_text_reached_the_limit(judged: Judged[Tokens]) -> None:
    """Abstain on texts that are all shorter than the limit, unless a lower limit has cut them.

    Many texts of one length that lack the ending which the others have were cut there.
    """
    sources, tokens = judged.sources, judged.evidence
    ((longest, count),) = tokens.lengths.items()
    were_cut = count >= max(8, tokens.texts / 5) and 0 < tokens.ends_in_eos <= tokens.texts - 0.8 * count
    is_packed = tokens.packed_rows or sources.setting("packing")
    if longest < amount_of(sources.request) and (is_packed or not were_cut):
        raise never_reached(
            sources, f"no example reached the length limit; the longest had {longest:,} tokens"
        )


def _limit_may_be_on_a_part(judged: Judged[Tokens]) -> None:
    """Abstain if the limit fits one part of the batches, or if they hold a prompt.

    A prompt is joined to its answer, and then cut, after the batch was seen.
    """
    tokens, limit = judged.evidence, amount_of(judged.sources.request)
    if limit in tokens.lengths:
        return
    if limit in tokens.parts.values() or any("prompt" in name for name in tokens.parts):
        raise Unobserved("the batches have several parts, and the limit may be on one or on their sum")


def _script_may_have_cut_them(judged: Judged[Tokens]) -> None:
    sources = judged.sources
    if sources.field.origin == "default" and amount_of(sources.request) not in judged.evidence.lengths:
        raise Unobserved("left at its default, and the script prepared the examples itself")


class LengthLimit(Check[Tokens], frozen=True):
    """The longest text that was fed is exactly as long as the limit. A limit that none reached is
    unobserved."""

    id = "length_limit"
    rules_out = "A limit that was not applied, or a lower one that cut the texts instead."
    cannot_see = "Limits on a part of a text, such as the prompt."
    next_step = "Check the key's name for this version, and any limit in the tokenizer or the collator."
    excuses = (_no_text_reached_the_limit, _limit_may_be_on_a_part, _script_may_have_cut_them)
    doubts = (_limit_may_be_on_a_part, _script_may_have_cut_them)

    def gather(self, sources: Sources) -> Tokens:
        amount_of(sources.request)
        tokens = tokens_fed(sources)
        if not tokens.lengths:
            raise Unobserved("no batch held any text")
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


class RowsKept(CountsFlaws[PreparedRows | Tokens], frozen=True):
    """Few examples were dropped by TRL's preparation, or were fed with no token that carries loss."""

    id = "rows_kept"
    guard = True
    tolerated = 0.25
    noted = 0.02
    rules_out = "A length limit that cuts off the whole answer."
    cannot_see = "Examples that the script filters out itself."
    next_step = "Raise the length limit, or shorten the prompts."
    is_final = finality.if_fair_sample_all_flawed

    def gather(self, sources: Sources) -> PreparedRows | Tokens:
        """Return TRL's preparation if that made the training set smaller, and otherwise the tokens fed."""
        sets = [one for one in probes.maybe(sources, PreparedRows) if one.label == "train" and not one.packed]
        if sets and sets[-1].after < sets[-1].before:
            sources.cite("seen in SFTTrainer's prepared dataset")
            return sets[-1]
        tokens = causal_tokens(sources)
        if tokens.texts < _ENOUGH_TEXTS:
            probes.ending(sources)  # So few texts are judged only once the launch has ended.
        return tokens

    def count(self, request: Any, evidence: PreparedRows | Tokens) -> Fraction:
        if isinstance(evidence, PreparedRows):
            return Fraction(evidence.before - evidence.after, evidence.before, "examples were dropped")
        return Fraction(evidence.without_loss, evidence.texts, "examples had no token that carries loss")
