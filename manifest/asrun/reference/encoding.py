"""Encodes the fixed chats with a tokenizer of transformers, and leaves the tokenizer as it was."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any

from asrun.reference.texts import CHATS
from asrun_schema.probe_evidence.replay import Encoded, FixedInput, ReferenceInputs

Messages = list[dict[str, str]]
_CLOCK = "strftime_now"
"""The function through which a template learns the date."""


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

    def prompt(self, messages: Messages, as_chat: bool, template: str | None = None) -> list[int] | None:
        """Return the ids of a prompt, or None if there is no template or it refuses the conversation."""
        if not as_chat:
            return list(self._tokenizer(messages[-1]["content"])["input_ids"])
        text = self._render(messages, template)
        return None if text is None else self._ids(text)

    def fixed_input(self, messages: Messages, answer: str) -> FixedInput | None:
        if not (prompt := self.prompt(messages, self.is_chat)):
            return None
        text = self._render(messages) or messages[-1]["content"]
        before, whole = self._ids(text), self._ids(text + ("" if self.is_chat else "\n") + answer)
        rest = whole[len(before) :] if whole[: len(before)] == before else self._ids(answer)
        pieces = self.pieces(prompt + rest)
        encoded = Encoded(prompt, pieces[: len(prompt)]), Encoded(rest, pieces[len(prompt) :])
        return FixedInput(messages, *encoded, self._dated(messages, prompt) if self.is_chat else None)

    def _dated(self, messages: Messages, prompt: list[int]) -> tuple[int, int] | None:
        """Find the tokens that change when the template is given other dates."""
        if _CLOCK not in (template := self._tokenizer.get_chat_template(self._template)):
            return None
        clocks = (f"{{% macro {_CLOCK}(format) %}}{date}{{% endmacro %}}" for date in (1, 2))
        prompts = [prompt, *(self.prompt(messages, True, clock + template) or prompt for clock in clocks)]
        if all(each == prompt for each in prompts):
            return None
        start = _shared_length(prompts)
        return start, len(prompt) - _shared_length([each[start:][::-1] for each in prompts])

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

    def _render(self, messages: Messages, template: str | None = None, is_prompt: bool = True) -> str | None:
        """Return None if there is no template, or it refuses a system turn or this form of content."""
        options = {"chat_template": template or self._template, "add_generation_prompt": is_prompt}
        with suppress(Exception):
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        return None


def _shared_length(rows: list[list[int]]) -> int:
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False)))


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
