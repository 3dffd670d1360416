"""The tokenizer's vocabulary, and its tokens at the start and end of a text."""

from collections.abc import Iterable
from typing import Any

from asrun_schema.probe_evidence.tokens import Tokens, Vocabulary
from asrun_verify.artifacts.tokenizer import token_ids, tokenizer_config
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.fraction import Fraction, FractionCheck
from asrun_verify.context import probes
from asrun_verify.context.examples import causal_tokens, doubt_other_token, tokens_fed
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved


class ShippedVocabulary(Check[tuple[Vocabulary, Vocabulary]], frozen=True):
    """The saved tokenizer gives every token of the training tokenizer the same id, and ends with the
    same one."""

    id = "shipped_vocabulary"
    rules_out = (
        "A fresh base tokenizer that is saved, or handed to the trainer, for the one with added tokens."
    )
    cannot_see = "Merges and normalisers, and a tokenizer that has no tokenizer.json."
    next_step = "Save the very tokenizer that encoded the examples."

    def gather(self, sources: Sources) -> tuple[Vocabulary, Vocabulary]:
        files, trained = sources.files, probes.latest(sources, Vocabulary)
        ids = token_ids(files)
        sources.cite("file tokenizer.json")
        if sources.field.setting == "tokenizer" and sources.request is not None:
            sources.gap = sources.gap or "that does not show which tokenizer was loaded"
        end = tokenizer_config(files).get("eos_token")
        end = end.get("content") if isinstance(end, dict) else end
        needed = trained.size + max((t.beyond_vocabulary for t in probes.maybe(sources, Tokens)), default=0)
        if trained.size < needed and max(ids.values(), default=0) + 1 < needed:
            trained = Vocabulary(needed, "of ids that were fed", trained.end)
        # Tokens that are added after the training take nothing away from it.
        kept = {token: number for token, number in ids.items() if number < trained.size}
        return trained, Vocabulary.of(kept, end or trained.end)

    def judge(self, request: Any, evidence: tuple[Vocabulary, Vocabulary]) -> Outcome:
        trained, shipped = evidence
        if trained.end and shipped.end != trained.end:
            return Outcome(
                False, f"the saved tokenizer's EOS token is {shipped.end}, but training used {trained.end}"
            )
        same = "the same" if shipped.digest == trained.digest else "other"
        return Outcome(
            same != "other",
            f"{same} ids for {shipped.size:,} tokens in the saved tokenizer and {trained.size:,} in training",
        )

    def failures(self, request: Any, evidence: tuple[Vocabulary, Vocabulary]) -> Iterable[Failure]:
        yield Failure("another vocabulary", request, (evidence[0], Vocabulary.of({}, evidence[1].end)))


class KnownTokens(FractionCheck, frozen=True):
    """Little of the input is the tokenizer's unknown token. Over a tenth is a warning."""

    id = "known_tokens"
    guard = True
    tolerated = 0.9
    rules_out = "A tokenizer that cannot spell the data's language, or the template's markers."
    cannot_see = "A tokenizer whose unknown token is also its pad, BOS or EOS token."
    next_step = "Decode a batch, and check that the tokenizer is the one that the model and the data need."

    def gather(self, sources: Sources) -> Fraction:
        tokens = tokens_fed(sources)
        if not tokens.unknown:
            raise NotApplicable("no unknown token was fed")
        return Fraction(tokens.unknown, tokens.tokens, "tokens fed are the unknown token")


class EndSupervised(FractionCheck, frozen=True):
    """The token that ends a turn carries loss, so that the model learns to stop.

    Answers that have no such token at all are a warning: no setting calls for one.
    """

    id = "end_supervised"
    rules_out = "An end-of-turn token that is masked, as when it is also the pad token."
    cannot_see = "An end-of-turn token that the tokenizer does not mark as one."
    next_step = "Give the tokenizer a pad token of its own, and keep the end of the turn inside the mask."
    is_final = finality.if_fair_sample_all_flawed

    def gather(self, sources: Sources) -> Fraction:
        if sources.field.setting == "add_eos_token" and not sources.request:
            raise NotApplicable("the texts or the template may still hold the token")
        tokens = causal_tokens(sources)
        doubt_other_token(sources)
        if tokens.end_supervised or tokens.end_masked:
            flawed = tokens.end_masked if tokens.end_supervised < tokens.end_masked / 2 else 0
            return Fraction(
                flawed, flawed + tokens.end_supervised, "examples have no loss on their end-of-turn token"
            )
        if tokens.end_unknown:
            raise Unobserved("no tokenizer was seen that says which token ends a turn")
        if sources.field.setting == "add_eos_token":
            return Fraction(tokens.causal, tokens.causal, "examples have no end-of-turn token")
        if tokens.prompt_masked < tokens.causal / 2:
            raise Unobserved("no example has an end-of-turn token")
        return Fraction(
            tokens.causal, tokens.causal, "answers have no end-of-turn token to learn to stop from", True
        )


class SinglePrefix(FractionCheck, frozen=True):
    """Texts begin with the beginning-of-sequence token once, and not twice."""

    id = "single_prefix"
    rules_out = "Templated text that was tokenized with special tokens again."
    cannot_see = "A doubled prefix that is not the tokenizer's BOS or CLS token."
    next_step = "Tokenize templated text with `add_special_tokens=False`."
    is_final = finality.if_fair_sample_all_flawed

    def gather(self, sources: Sources) -> Fraction:
        tokens = tokens_fed(sources)
        doubt_other_token(sources)
        if not tokens.prefixed:
            if sources.field.setting == "add_bos_token" and sources.request and tokens.unprefixed:
                return Fraction(tokens.unprefixed, tokens.texts, "examples begin with no BOS token")
            raise Unobserved("no example begins with a BOS token")
        return Fraction(tokens.doubled_prefix, tokens.prefixed, "examples begin with two BOS tokens")
