"""Checks the tokenizer's vocabulary, and its tokens at the start and end of a text."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.tokens import SavedTokenizer, Tokens, Vocabulary
from asrun_verify.artifacts.tokenizer import token_ids, tokenizer_config
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.context import probes
from asrun_verify.context.examples import causal_tokens, note_uncounted_token, tokens_fed
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved


class Vocabularies(NamedTuple):
    """The vocabulary of the training's tokenizer, and that of the saved one."""

    trained: Vocabulary
    saved: Vocabulary
    """The saved tokens within the size of `trained`. Those added after the training take nothing from it."""
    saved_size: int
    """The size of the whole saved vocabulary."""
    fed_size: int
    """The size that a vocabulary needs to hold `trained` and every id that was fed."""


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class ShippedVocabulary(Check[Vocabularies], frozen=True):
    """The saved tokenizer gives every token of the training tokenizer the same id, ends with the same
    one, and cuts some fixed texts into the same tokens."""

    id = "shipped_vocabulary"
    rules_out = (
        "A fresh base tokenizer that is saved, or handed to the trainer, for the one with added tokens."
    )
    cannot_see = (
        "Rules that none of the trial texts meets, those of a tokenizer.json that was copied or edited and "
        "not saved by the training's process, and a tokenizer that has no such file."
    )
    next_step = "Save the very tokenizer that encoded the examples."

    def gather(self, sources: Sources) -> Vocabularies:
        files, trained = sources.files, probes.latest(sources, Vocabulary)
        ids = token_ids(files)
        sources.cite("file tokenizer.json")
        if sources.field.setting == "tokenizer" and sources.request is not None:
            sources.gap = sources.gap or "that does not show which tokenizer was loaded"
        end = tokenizer_config(files).get("eos_token")
        end = end.get("content") if isinstance(end, dict) else end
        shared = {token: number for token, number in ids.items() if number < trained.size}
        beyond = max((tokens.beyond_vocabulary for tokens in probes.maybe(sources, Tokens)), default=0)
        saved = Vocabulary.of(shared, end or trained.end)
        if tried := {each.sha256: each.trials for each in probes.maybe(sources, SavedTokenizer)}:
            saved.trials = tried.get(files.read("tokenizer.json", _sha256), [])
        return Vocabularies(
            trained,
            saved,
            saved_size=max(ids.values(), default=-1) + 1,
            fed_size=trained.size + beyond,
        )

    def judge(self, request: Any, evidence: Vocabularies) -> Outcome:
        trained, saved, saved_size, fed_size = evidence
        if trained.end and saved.end != trained.end:
            observed = f"the saved tokenizer's EOS token is {saved.end}, but training used {trained.end}"
            return Outcome(False, observed)
        sizes = "ids for {:,} tokens in the saved tokenizer and {:,} in training"
        if fed_size > max(trained.size, saved_size):
            return Outcome(False, "other " + sizes.format(saved_size, fed_size))
        if saved.digest != trained.digest:
            return Outcome(False, "other " + sizes.format(saved.size, trained.size))
        tried = list(zip(trained.trials, saved.trials, strict=False))
        if differing := sum(was != now for was, now in tried):
            return Outcome(
                False,
                f"the saved tokenizer has the trained vocabulary, but cuts {differing} of {len(tried)} trial "
                "texts into other tokens, as after a change of its normaliser, pre-tokenizer or merges",
            )
        texts = f", and for {len(tried)} trial texts" if tried else ""
        return Outcome(True, "the same " + sizes.format(saved.size, trained.size) + texts)

    def failures(self, request: Any, evidence: Vocabularies) -> Iterable[Failure]:
        other = Vocabulary.of({"another token": evidence.saved.size - 1}, evidence.saved.end)
        yield Failure("another vocabulary", request, evidence._replace(saved=other))


class KnownTokens(CountsFlaws[Tokens], frozen=True):
    """Little of the input is the tokenizer's unknown token. Over a tenth is a warning."""

    id = "known_tokens"
    guard = True
    tolerated = 0.9
    rules_out = "A tokenizer that cannot spell the data's language, or the template's markers."
    cannot_see = "A tokenizer whose unknown token is also its pad, BOS or EOS token."
    next_step = "Decode a batch, and check that the tokenizer is the one that the model and the data need."

    def gather(self, sources: Sources) -> Tokens:
        tokens = tokens_fed(sources)
        if not tokens.unknown:
            raise NotApplicable("no unknown token was fed")
        return tokens

    def count(self, request: Any, evidence: Tokens) -> Fraction:
        return Fraction(evidence.unknown, evidence.tokens, "tokens fed are the unknown token")


class EndTokens(NamedTuple):
    tokens: Tokens
    are_required: bool
    """Whether the setting calls for an end-of-turn token in each example."""


class EndSupervised(CountsFlaws[EndTokens], frozen=True):
    """The token that ends a turn carries loss, so that the model learns to stop.

    Answers that have no such token at all are a warning: no setting calls for one.
    """

    id = "end_supervised"
    rules_out = "An end-of-turn token that is masked, as when it is also the pad token."
    cannot_see = "An end-of-turn token that the tokenizer does not mark as one."
    next_step = "Give the tokenizer a pad token of its own, and keep the end of the turn inside the mask."
    is_final = finality.if_fair_sample_all_flawed

    def gather(self, sources: Sources) -> EndTokens:
        are_required = sources.field.setting == "add_eos_token"
        if are_required and not sources.request:
            raise NotApplicable("the texts or the template may still hold the token")
        tokens = causal_tokens(sources)
        note_uncounted_token(sources)
        if not (tokens.end_supervised or tokens.end_masked):
            if tokens.end_unknown:
                raise Unobserved("no tokenizer was seen that says which token ends a turn")
            if not are_required and tokens.prompt_masked < tokens.causal / 2:
                raise Unobserved("no example has an end-of-turn token")
        return EndTokens(tokens, are_required)

    def count(self, request: Any, evidence: EndTokens) -> Fraction:
        tokens = evidence.tokens
        if tokens.end_supervised or tokens.end_masked:
            flawed = tokens.end_masked if tokens.end_supervised < tokens.end_masked / 2 else 0
            what = "examples have no loss on their end-of-turn token"
            return Fraction(flawed, flawed + tokens.end_supervised, what)
        if evidence.are_required:
            return Fraction(tokens.causal, tokens.causal, "examples have no end-of-turn token")
        what = "answers have no end-of-turn token to learn to stop from"
        return Fraction(tokens.causal, tokens.causal, what, excused=True)

    def failures(self, request: Any, evidence: EndTokens) -> Iterable[Failure]:
        tokens = evidence.tokens
        masked = replace(tokens, end_supervised=0, end_masked=max(tokens.end_supervised, tokens.end_masked))
        yield Failure("end-of-turn tokens that carry no loss", request, evidence._replace(tokens=masked))
        if evidence.are_required:
            absent = replace(tokens, end_supervised=0, end_masked=0)
            yield Failure("examples with no end-of-turn token", request, evidence._replace(tokens=absent))


class SinglePrefix(CountsFlaws[Tokens], frozen=True):
    """Texts begin with the beginning-of-sequence token once, and not twice."""

    id = "single_prefix"
    rules_out = "Templated text that was tokenized with special tokens again."
    cannot_see = "A doubled prefix that is not the tokenizer's BOS or CLS token."
    next_step = "Tokenize templated text with `add_special_tokens=False`."
    is_final = finality.if_fair_sample_all_flawed

    def gather(self, sources: Sources) -> Tokens:
        tokens = tokens_fed(sources)
        note_uncounted_token(sources)
        is_required = sources.field.setting == "add_bos_token" and sources.request
        if not tokens.prefixed and not (is_required and tokens.unprefixed):
            raise Unobserved("no example begins with a BOS token")
        return tokens

    def count(self, request: Any, evidence: Tokens) -> Fraction:
        if not evidence.prefixed:
            return Fraction(evidence.unprefixed, evidence.texts, "examples begin with no BOS token")
        return Fraction(evidence.doubled_prefix, evidence.prefixed, "examples begin with two BOS tokens")

    def failures(self, request: Any, evidence: Tokens) -> Iterable[Failure]:
        yield Failure("a doubled BOS token", request, replace(evidence, doubled_prefix=evidence.prefixed))
