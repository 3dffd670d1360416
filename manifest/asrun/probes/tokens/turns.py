"""Finds the turns in the first texts that are fed: whether they follow the template, and which carry loss."""

import copy
import os
import re
from bisect import bisect_right
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate, chain, islice
from typing import Any

from asrun.capture.requests import value_of
from asrun.instrument.batches import Array, Batch
from asrun.instrument.evidence import emit, record_effective
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun.instrument.session import SESSION
from asrun.probes.randomness import undisturbed
from asrun.probes.tokens.templates import Conversation, TemplateRenderer, squeezed
from asrun.probes.tokens.token_counts import texts_of
from asrun_schema.probe_evidence.base import effective
from asrun_schema.probe_evidence.tokens import NamedTemplate, Turns
from asrun_schema.values import Content
from asrun_verify.values.numbers import count

Render = Callable[[Conversation], str | None]
_IN_TEMPLATES = "system user human instruction assistant model response think"
"""Templates contain these words. A part of one of them could run into the header before it."""
_MOST_ROWS = 64
_MOST_TOKENS = 100_000
_ANSWER_BEGINS_WITHIN = 8
"""An answer's loss begins within this many tokens: a framework may mask an empty thought at its start."""


def _two_words(tokenizer: Any) -> list[str]:
    """Make up a question and an answer that no template contains, and that even a closed vocabulary keeps."""
    size = len(tokenizer)
    words = (tokenizer.decode([each]).strip() for each in chain(range(size // 2, size), range(size // 2)))
    plain = (word for word in words if len(word) > 2 and word.isascii() and word.isalpha())
    found = islice((word for word in plain if word.lower() not in _IN_TEMPLATES), 8)
    return [" ".join([word] * 3) for word in {word.lower(): word for word in found}.values()][:2]


class _Marker:
    """Finds the text that a template puts between a question and its answer, whatever the conversation."""

    def __init__(self, render: Render, question: str, answer: str) -> None:
        user, assistant = ({"role": "user", "content": question}, {"role": "assistant", "content": answer})
        thought = assistant | {"content": f"<think>\n{answer}\n</think>\n\n{answer}"}
        conversations = [[user, assistant] * 2, [user, assistant], [user, thought]]
        texts = [squeezed(render(messages) or "") for messages in conversations]
        rests = [text.partition(squeezed(question))[2].partition(squeezed(answer)) for text in texts]
        self.text = os.path.commonprefix([before for before, found, _ in rests if found])  # noqa: RUF071
        self.finds_turns = bool(self.text) and texts[0].count(self.text) == 2


class TurnProbe(Probe):
    """Counts the questions and answers in the first examples, and those of them that carry loss."""

    evidence = (Turns, NamedTemplate, *effective("system_prompt"))

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._waiting: list[Batch] = []
        self._rows = self._size = 0
        self._marker: _Marker | None = None
        self._piece = cache(lambda token: squeezed(training.tokenizer.decode([token])))

    def on_batch(self, batch: Batch) -> None:
        if batch.has_tokens and self._rows < _MOST_ROWS and self._size < _MOST_TOKENS:
            self._waiting.append(batch)
            self._rows, self._size = self._rows + batch.shape[0], self._size + batch.size

    def on_report(self, moment: Moment) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting or self.training.tokenizer is None or self.training.log.stamp.rank:
            return
        marker = self._marker = self._marker or self._find_marker()
        if marker.text:
            requests, turns = self.training.requests, Turns()
            limit, system = count(value_of("max_length", requests)), value_of("system_prompt", requests)
            for ids, labels in (text for batch in waiting for text in texts_of(batch.parts[0])):
                pieces = [self._piece(token) for token in ids.tolist()]
                _count(pieces, marker, None if labels is None else labels == ids, limit, turns)
                if isinstance(system, str) and squeezed(system) in "".join(pieces):
                    record_effective("system_prompt", system, "the first examples fed")
            emit(turns, "the first examples fed")

    def _find_marker(self) -> _Marker:
        """Find the marker of the framework's own template, or else that of the configured one.

        If the framework's template has a name, this also records whether the two agree.
        """
        tokenizer, renderer = self.training.tokenizer, SESSION.watcher(TemplateRenderer)
        formats = (each.chat_format() for each in SESSION.frameworks if each.chat_format)
        own = next(filter(None, formats), None)
        template = renderer.text_of(value_of("chat_template", self.training.requests))
        if not own and not template:
            return _Marker(lambda _: None, "?", "!")
        words = _two_words(tokenizer)
        render = partial(renderer.render, template or "", tokenizer)
        if not own:
            return _Marker(render, *words)
        with undisturbed():
            marker = _Marker(lambda messages: "".join(map(self._piece, own.encode(messages))), *words)
        if own.name:
            other = _Marker(self._through_tokenizer(render), *words).text if template else ""
            alike = (other.startswith(marker.text) or marker.text.startswith(other)) if other else None
            digest = Content.of_text(template).sha256 if template else None
            emit(NamedTemplate(own.name, digest, alike), "the framework's template")
        return marker

    def _through_tokenizer(self, render: Render) -> Render:
        """Return a renderer whose text has been encoded and decoded again.

        It uses a copy, because encoding resets a tokenizer's truncation and padding, which are saved with it.
        """
        tokenizer = copy.deepcopy(self.training.tokenizer)
        return lambda messages: "".join(
            map(self._piece, tokenizer.encode(render(messages) or "", add_special_tokens=False))
        )


def _count(pieces: list[str], marker: _Marker, loss: Array | None, limit: int | None, into: Turns) -> None:
    """Add the turns of one text, given as its decoded tokens, to the counts."""
    ends = list(accumulate(map(len, pieces)))
    found = list(re.finditer(re.escape(marker.text), "".join(pieces)))
    into.texts += 1
    into.with_answer += bool(found)
    into.cut += not found and limit is not None and len(pieces) >= limit - 1
    if loss is None or not marker.finds_turns:
        return
    for match in found:
        question, answer = bisect_right(ends, match.start() - 1), bisect_right(ends, match.end())
        answered = bool(loss[answer : answer + _ANSWER_BEGINS_WITHIN].any())
        into.turns += 1
        into.prompts_with_loss += bool(loss[question])
        into.answers_with_loss += answered
        into.earlier += match is not found[-1]
        into.earlier_with_loss += answered and match is not found[-1]
