"""Finds the turns in the texts that are fed: whether they follow the template, and which carry loss."""

import copy
import os
import re
from bisect import bisect_right
from collections import Counter
from functools import cache, cached_property, partial
from itertools import accumulate, chain, islice
from typing import Any

from asrun.capture.requests import value_of
from asrun.instrument.batches import IGNORED, Array, Batch
from asrun.instrument.evidence import emit, record_effective
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun.instrument.session import SESSION
from asrun.probes.randomness import undisturbed
from asrun.probes.tokens.data_roles import DataRoles
from asrun.probes.tokens.openings import Opening
from asrun.probes.tokens.roles import Render, RoleFinder, published
from asrun.probes.tokens.templates import Conversation, TemplateRenderer, squeezed
from asrun.probes.tokens.texts import texts_of
from asrun_schema.probe_evidence.base import effective
from asrun_schema.probe_evidence.tokens import NamedTemplate, OtherRoles, Turns
from asrun_schema.values import Content
from asrun_verify.values.numbers import count

_IN_TEMPLATES = "system user human instruction assistant model response think"
"""Templates contain these words. A part of one of them could run into the header before it."""
_ABOUT_TURNS = ("mask_history", "roles_to_train", "train_on_inputs", "system_prompt")
"""These settings are judged turn by turn. Without one, or a framework's own template, no turn is counted."""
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
    """Counts the turns of every text, and those of them that carry loss, if a setting is about that."""

    evidence = (Turns, OtherRoles, NamedTemplate, *effective("system_prompt"))

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._waiting: list[Batch] = []
        self._has_looked = False
        self._marker: _Marker | None = None
        self._opening: Opening | None = None
        self._roles: RoleFinder | None = None
        self._data = SESSION.watcher(DataRoles)
        self._pairs_known = 0
        """How many pairs of roles the data had shown when the turns were learnt. A stream may add more."""
        self._limit: int | None = None
        self._system: Any = None
        """The configured system prompt, until it has been found."""
        self._turns = Turns()
        self._others, self._others_with_loss = Counter[str](), Counter[str]()
        self._piece = cache(lambda token: squeezed(training.tokenizer.decode([token])))

    def on_batch(self, batch: Batch) -> None:
        if batch.has_tokens:
            self._waiting.append(batch)

    def on_read(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting and not self._has_looked:
            self._look_at_settings()
        elif waiting and self._roles and len(self._data.pairs) > self._pairs_known:
            self._roles = self._find_roles()
            vars(self).pop("_encoder", None)
        for batch in waiting if self._marker or self._roles else ():
            for part in batch.parts if self._roles else batch.parts[:1]:
                for ids, labels in texts_of([part]):
                    self._add(ids, labels, counts_turns=part is batch.parts[0])

    def on_report(self, moment: Moment) -> None:
        if self._turns.texts:
            emit(self._turns, "the examples fed")
        if self._roles and (self._others or moment is Moment.LAST):
            seen = OtherRoles(dict(self._others), dict(+self._others_with_loss))
            seen.untold = sorted(set(map(published, self._roles.untold)))
            seen.unsure = sorted(set(map(published, self._data.speakers().unsure)))
            seen.roles_unknown = not self._pairs_known
            emit(seen, "the examples fed")
        self._turns, self._others, self._others_with_loss = Turns(), Counter(), Counter()

    def _look_at_settings(self) -> None:
        """Work out from the settings and the templates what is to be found in the texts."""
        self._has_looked, requests = True, self.training.requests
        if self.training.tokenizer is not None:
            has_own = any(each.chat_format and each.chat_format() for each in SESSION.frameworks)
            if has_own or any(value_of(setting, requests) is not None for setting in _ABOUT_TURNS):
                self._marker = marker if (marker := self._find_marker()).text else None
                self._limit = count(value_of("max_length", requests))
                self._system = value_of("system_prompt", requests)
            if value_of("assistant_only_loss", requests) is True:
                self._data.note_dataset(self.training.dataset())
                self._roles = self._find_roles()
            vars(self).pop("_encoder", None)
        if not self._marker and not self._roles:
            self.training.stop_sending(self.on_batch, self.on_read)

    def _add(self, ids: Array, labels: Array | None, counts_turns: bool) -> None:
        pieces = list(map(self._piece, ids.tolist()))
        text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
        if self._marker and counts_turns:
            _count(
                text, ends, self._marker, None if labels is None else labels == ids, self._limit, self._turns
            )
            self._turns.other_opening += self._opening is not None and not self._opening.begins(text)
        if isinstance(self._system, str) and squeezed(self._system) in text:
            record_effective("system_prompt", self._system, "the examples fed")
            self._system = None
        if self._roles and labels is not None:
            for role, start, end in self._roles.turns(text):
                said = labels[bisect_right(ends, start) : bisect_right(ends, end - 1) + 1]
                self._others[role] += 1
                self._others_with_loss[role] += 2 * int((said != IGNORED).sum()) > len(said)

    def _find_roles(self) -> RoleFinder:
        """Learn the turns of the configured template, the tokenizer's, and any that encoded examples here."""
        tokenizer, renderer = self.training.tokenizer, SESSION.watcher(TemplateRenderer)
        configured = renderer.text_of(value_of("chat_template", self.training.requests))
        known = (configured, vars(tokenizer).get("chat_template"), *renderer.rendered())
        templates = {each for each in known if isinstance(each, str)}
        renderers = (partial(renderer.render, each, tokenizer) for each in templates)
        self._pairs_known = len(self._data.pairs)
        return RoleFinder(renderers, self._as_fed, self._data.speakers())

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
        start = tokenizer.special_tokens_map.get("bos_token")

        def by_framework(messages: Conversation) -> str:
            return "".join(map(self._piece, own.encode(messages)))

        def by_tokenizer(messages: Conversation) -> str:
            return self._as_fed(render(messages))

        with undisturbed():
            marker = _Marker(by_framework, *words)
            self._opening = Opening(by_framework, words[0], words[1], start)
        if own.name:
            other = _Marker(by_tokenizer, *words).text if template else ""
            alike = (other.startswith(marker.text) or marker.text.startswith(other)) if other else None
            digest = Content.of_text(template).sha256 if template else None
            opening = Opening(by_tokenizer, words[0], words[1], start).text if other else None
            opens_alike = None if opening is None else opening == self._opening.text
            emit(NamedTemplate(own.name, digest, alike, opens_alike), "the framework's template")
        return marker

    @cached_property
    def _encoder(self) -> Any:
        """Copy the tokenizer, because encoding resets its truncation and padding, which are saved with it."""
        return copy.deepcopy(self.training.tokenizer)

    def _as_fed(self, text: str | None) -> str:
        """Return a text as it reads once it has been encoded, and decoded token by token."""
        return "".join(map(self._piece, self._encoder.encode(text or "", add_special_tokens=False)))


def _count(
    text: str, ends: list[int], marker: _Marker, loss: Array | None, limit: int | None, into: Turns
) -> None:
    """Add the turns of one text to the counts. `ends` says where in the text each of its tokens ends."""
    found = list(re.finditer(re.escape(marker.text), text))
    into.texts += 1
    into.with_answer += bool(found)
    into.cut += not found and limit is not None and len(ends) >= limit - 1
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
