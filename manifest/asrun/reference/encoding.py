"""Encodes the fixed chats with a tokenizer of transformers, and leaves the tokenizer as it was."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from asrun.reference.texts import CHATS
from asrun_schema.probe_evidence.replay import Encoded, FixedInput, ReferenceInputs

Messages = list[dict[str, str]]
_TWO_DATES = (datetime(2011, 1, 1, 1, 1, 1), datetime(1999, 12, 28, 22, 48, 57))
"""They differ in every part, so that whatever a template writes of the date differs too."""


def encode_inputs(tokenizer: Any, rendered: Sequence[str] = ()) -> ReferenceInputs:
    """Encode the fixed chats. `rendered` are the templates that the training data was encoded with."""
    with _settings_kept(tokenizer):
        encoder = Encoder(tokenizer)
        encoder.prefer(rendered)
        inputs = [found for messages, answer in CHATS if (found := encoder.fixed_input(messages, answer))]
        return ReferenceInputs(inputs, encoder.is_chat, encoder.end_token(), _ranges(encoder.added))


class Encoder:
    """Turns a conversation into the tokens that a model is prompted with."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._template: str | None = None
        self.added = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}

    @property
    def is_chat(self) -> bool:
        return bool(self._template or self._tokenizer.chat_template)

    def prefer(self, rendered: Sequence[str]) -> None:
        """Use the template that encoded the data, if it prompts otherwise than the tokenizer's own."""
        if len(set(rendered)) == 1:
            first = CHATS[0][0]
            if self._render(first, template=rendered[0]) not in (None, self._render(first)):
                self._template = rendered[0]

    def prompt(self, messages: Messages, as_chat: bool, now: datetime | None = None) -> list[int] | None:
        """Return the ids of a prompt, or None if there is no template or it refuses the conversation."""
        if not as_chat:
            return list(self._tokenizer(messages[-1]["content"])["input_ids"])
        text = self._render(messages, now=now)
        return None if text is None else self._ids(text)

    def fixed_input(self, messages: Messages, answer: str) -> FixedInput | None:
        if not (prompt := self.prompt(messages, self.is_chat)):
            return None
        text = self._render(messages) or messages[-1]["content"]
        before, whole = self._ids(text), self._ids(text + ("" if self.is_chat else "\n") + answer)
        rest = whole[len(before) :] if whole[: len(before)] == before else self._ids(answer)
        pieces = self.pieces(prompt + rest)
        found = FixedInput(
            messages, Encoded(prompt, pieces[: len(prompt)]), Encoded(rest, pieces[len(prompt) :])
        )
        others = [self.prompt(messages, self.is_chat, now) or prompt for now in _TWO_DATES]
        if any(other != prompt for other in others):
            start = len(os.path.commonprefix([prompt, *others]))  # noqa: RUF071 - these are not paths
            after = len(os.path.commonprefix([each[start:][::-1] for each in (prompt, *others)]))  # noqa: RUF071
            found.dated = start, len(prompt) - after
        return found

    def end_token(self) -> Encoded | None:
        """Find the first special token after an answer in the template, or else the tokenizer's end."""
        messages, answer = CHATS[0]
        text = self._render([*messages, {"role": "assistant", "content": answer}], is_prompt=False) or ""
        after = self._ids(text.partition(answer)[2])
        marks = [each for each in after if each in self.added and self.pieces([each])[0].strip()]
        end = next(iter(marks), self._tokenizer.eos_token_id)
        return None if end is None else Encoded([end], self.pieces([end]))

    def pieces(self, ids: list[int]) -> list[str]:
        """Give each token's text. It is decoded after the one before, since a first token loses its space."""

        def text(part: list[int]) -> str:
            return str(self._tokenizer.decode(part, clean_up_tokenization_spaces=False))

        pairs = ((ids[max(at - 1, 0) : at], token) for at, token in enumerate(ids))
        return [text([*before, token]).removeprefix(text(before)) for before, token in pairs]

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def _render(
        self,
        messages: Messages,
        is_prompt: bool = True,
        template: str | None = None,
        now: datetime | None = None,
    ) -> str | None:
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                chat_template=template or self._template,
                add_generation_prompt=is_prompt,
                tokenize=False,
                **{"strftime_now": now.strftime} if now else {},
            )
        except (
            Exception
        ):  # There is no template, or it refuses a system turn or wants another form of content.
            return None
        return str(text)


@contextmanager
def _settings_kept(tokenizer: Any) -> Iterator[None]:
    """Put back a fast tokenizer's truncation and padding, which each call sets and a save writes out."""
    backend = vars(tokenizer).get("_tokenizer")
    kept = {name: getattr(backend, name, None) for name in ("truncation", "padding")}
    try:
        yield
    finally:
        for name, options in kept.items():
            if options:
                getattr(backend, f"enable_{name}")(**options)


def _ranges(ids: set[int]) -> list[tuple[int, int]]:
    starts = sorted(each for each in ids if each - 1 not in ids)
    return list(zip(starts, sorted(each + 1 for each in ids if each + 1 not in ids), strict=True))
