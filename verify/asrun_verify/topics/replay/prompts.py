"""Checks that a chat becomes the tokens that the training would have made of it."""

import json
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.replay import FixedInput, SeenPrompt
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.topics.replay.evidence import inputs_of, note_origin, replay_of
from asrun_verify.values.wording import counted

_TOKENS_OF_A_DATE = 6
"""Two dates are at most so many tokens apart in length."""
_TOKENS_SHOWN, _CHARACTERS_SHOWN = 5, 24


class Difference(NamedTuple):
    """Where a prompt first differs from the training's."""

    token: int
    character: int
    """The same place in the prompt's text, where only that is known."""


class PromptPair(NamedTuple):
    """One chat, as the training encoded it and as the subject did."""

    given: FixedInput
    seen: SeenPrompt

    def difference(self) -> Difference | None:
        """Find the first token that differs, or else the end of the prompt if only its length does."""
        given, seen, prompt = self.given, self.seen, self.given.prompt
        start, end = given.dated or (len(prompt.ids), len(prompt.ids))
        slack = _TOKENS_OF_A_DATE if given.dated else 0
        if seen.ids is not None:
            at = _first_difference(prompt.ids[:start], prompt.ids[end:], seen.ids, bool(given.dated))
            if at is not None:
                return Difference(at, 0)
        elif seen.text is not None:
            # A server may add the BOS token after the template. The count shows if it did not.
            first = int(not seen.text.startswith(prompt.pieces[0]) and seen.text.startswith(self._text(1, 2)))
            before, after = self._text(first, start), self._text(end, len(prompt.ids))
            if (at := _first_difference(before, after, seen.text, bool(given.dated))) is not None:
                ends = accumulate(map(len, prompt.pieces[first:]))
                return Difference(first + sum(each <= at for each in ends), at)
        is_as_long = abs(seen.count - len(prompt.ids)) <= slack
        return None if is_as_long else Difference(len(prompt.ids), len(seen.text or ""))

    def described(self, difference: Difference) -> str:
        prompt, seen, at = self.given.prompt, self.seen, difference.token
        counts = f"{counted(seen.count, 'token')}, against {len(prompt.ids):,} in training"
        if not seen.count:
            return "no prompt: it has no chat template, or one that refuses the chat"
        if (
            at >= len(prompt.ids)
            and not (seen.ids or [])[at:]
            and not (seen.text or "")[difference.character :]
        ):
            return counts + (
                "; the text is the same, as with a BOS token too many or too few" * bool(seen.text)
            )
        trained = _quoted(self._text(at, at + _TOKENS_SHOWN))
        if seen.ids is None:
            first = difference.character - self._into_token(difference)
            here = _quoted((seen.text or "")[first : difference.character + _CHARACTERS_SHOWN])
        else:
            here = _quoted("".join((seen.pieces or [])[at : at + _TOKENS_SHOWN]))
            if here in (trained, _quoted("")):
                trained, here = (f"ids {ids[at : at + _TOKENS_SHOWN]}" for ids in (prompt.ids, seen.ids))
        return f"from token {at + 1}, {here} where the training has {trained} ({counts})"

    def _into_token(self, difference: Difference) -> int:
        """Count the characters that the texts still share within the token that differs."""
        shared, piece = (
            (self.seen.text or "")[: difference.character],
            self._text(difference.token, difference.token + 1),
        )
        return next(size for size in range(len(piece), -1, -1) if shared.endswith(piece[:size]))

    def _text(self, start: int, end: int) -> str:
        return "".join(self.given.prompt.pieces[start:end])


def _first_difference(
    before: Sequence[Any], after: Sequence[Any], found: Sequence[Any], has_a_date: bool
) -> int | None:
    """Return the place at which `found` stops being `before`, any date, and `after`."""
    shared = next((at for at, (a, b) in enumerate(zip(before, found, strict=False)) if a != b), None)
    if shared is not None or len(found) < len(before):
        return len(found) if shared is None else shared
    is_rest_same = found[len(found) - len(after) :] == after if has_a_date else len(found) == len(before)
    return None if is_rest_same else len(before)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _only_counted(judged: Judged[list[PromptPair]]) -> None:
    if any(pair.seen.ids is None and pair.seen.text is None for pair in judged.evidence):
        raise Unobserved("the prompts have as many tokens as in training, but the server does not show which")


class ReplayedPrompt(Check[list[PromptPair]], frozen=True):
    """Each of a few fixed chats becomes the ids that the training's template and tokenizer gave it. Where a
    server shows no ids, it must show the same text and count as many tokens. A date may differ."""

    id = "replayed_prompt"
    rules_out = "Another chat template, a lost system prompt, a doubled BOS token, and another vocabulary."
    cannot_see = "What the template does with tools, images and other kinds of turn."
    next_step = (
        "Give the server the chat template and the tokenizer that the training saved, and no system "
        "prompt of its own."
    )
    doubts = (_only_counted,)

    def gather(self, sources: Sources) -> list[PromptPair]:
        replay = replay_of(sources)
        inputs = inputs_of(replay, "prompt_tokens").inputs
        if len(replay.prompts) != len(inputs):
            raise Unobserved(replay.missing.get("prompt_tokens", "the prompts were not seen"))
        if any(not each.prompt.ids or len(each.prompt.ids) != len(each.prompt.pieces) for each in inputs):
            raise Unobserved("the reference's prompts are damaged")
        note_origin(sources, replay.inputs_from)
        return list(map(PromptPair, inputs, replay.prompts))

    def judge(self, request: Any, evidence: list[PromptPair]) -> Outcome:
        wrong = [(pair, difference) for pair in evidence if (difference := pair.difference())]
        if wrong:
            first = wrong[0][0].described(wrong[0][1])
            return Outcome(
                False, f"{len(wrong)} of {counted(len(evidence), 'prompt')} unlike the training's: {first}"
            )
        what = "ids" if evidence[0].seen.ids is not None else "text and number of tokens"
        return Outcome(True, f"the training's {what} in {counted(len(evidence), 'prompt')}")

    def failures(self, request: Any, evidence: list[PromptPair]) -> Iterable[Failure]:
        given, seen = evidence[0]
        ids, text = (
            seen.ids and [seen.ids[0], *seen.ids],
            seen.text and given.prompt.pieces[0] * 2 + seen.text,
        )
        doubled = replace(seen, count=seen.count + 1, ids=ids, text=text)
        yield Failure("a doubled first token", request, [PromptPair(given, doubled)])
        other = replace(seen, ids=seen.ids and [*seen.ids[:-1], -1], text=seen.text and seen.text[:-1] + "\0")
        yield Failure("another start of the answer", request, [PromptPair(given, other)])
