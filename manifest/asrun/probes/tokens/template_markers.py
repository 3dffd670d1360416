"""Looks for the configured chat template in the examples fed, which may have been encoded earlier."""

from functools import cache, partial

from asrun.capture.requests import value_of
from asrun.instrument.batches import Array, Batch
from asrun.instrument.evidence import emit, guarded
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun.instrument.session import SESSION
from asrun.probes.tokens.openings import Opening
from asrun.probes.tokens.templates import TemplateRenderer, squeezed
from asrun.probes.tokens.texts import texts_of
from asrun_schema.probe_evidence.tokens import Template, TemplateMarkers
from asrun_schema.probe_evidence.training import Ending
from asrun_schema.values import Content
from asrun_verify.values.numbers import count

_ENOUGH = 16


class TemplateProbe(Probe):
    """Counts the examples that have the text which the template puts between a question and its answer.

    It reads every example for as long as they could confirm the template.
    """

    evidence = (Template, TemplateMarkers)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._waiting: list[Batch] = []
        self._renderer = SESSION.watcher(TemplateRenderer)
        self._renderer.paused = False
        self._has_looked = self._was_rendered = False
        self._marker = self._digest = ""
        self._limit: int | None = None
        self._rows = self._found = self._cut = 0
        self._opening: Opening | None = None
        self._opened = self._without_system = 0
        self._reported = (0, 0, 0, 0, 0)
        self._piece = cache(lambda token: squeezed(training.tokenizer.decode([token])))

    def on_batch(self, batch: Batch) -> None:
        if batch.has_tokens:
            self._waiting.append(batch)

    def on_read(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not self._has_looked:
            self._look_at_template(has_tokens=bool(waiting))
        for ids, _ in texts_of(batch.parts[0] for batch in waiting):
            if self._has_seen_enough():
                break
            self._add(ids)
        if self._has_seen_enough():
            self.training.stop_sending(self.on_batch, self.on_read)

    def on_report(self, moment: Moment) -> None:
        counts = self._rows, self._found, self._cut, self._opened, self._without_system
        if counts != self._reported:
            new = (now - before for now, before in zip(counts, self._reported, strict=True))
            emit(TemplateMarkers(self._digest, *new), "the examples fed")
            self._reported = counts

    def on_end(self, ending: Ending | None) -> None:
        self._renderer.paused = True

    def _look_at_template(self, has_tokens: bool) -> None:
        self._has_looked, training = True, self.training
        if not (template := self._renderer.text_of(value_of("chat_template", training.requests))):
            return
        self._renderer.report(template, "known")
        self._digest = Content.of_text(template).sha256
        self._was_rendered = self._renderer.was_rendered(template)
        self._limit = count(value_of("max_length", training.requests))
        if has_tokens and training.tokenizer is not None:
            with guarded(TemplateMarkers):
                self._marker = self._renderer.marker_of(template, training.tokenizer)
                render = partial(self._renderer.render, template, training.tokenizer)
                start = training.tokenizer.special_tokens_map.get("bos_token")
                self._opening = Opening(render, "Qzuser", "Qzanswer", start)
                self._opening.learn_system_turn("Qzsystem")

    def _has_seen_enough(self) -> bool:
        """Tell whether the rest is not needed: the template was seen being applied, or examples lack it."""
        settled = (
            self._rows if self._was_rendered or not self._found else self._rows - self._found - self._cut
        )
        return not self._marker or settled >= _ENOUGH

    def _add(self, ids: Array) -> None:
        tokens = ids.tolist()
        # Known pieces are much faster to join than to decode, but garble a character of several tokens.
        text = "".join(map(self._piece, tokens)) if self._rows >= _ENOUGH else ""
        if self._marker not in text:
            text = squeezed(self.training.tokenizer.decode(tokens))
        is_found = self._marker in text
        if self._opening and self._opening.begins(text):
            self._opened += 1
        elif self._opening and is_found:
            self._without_system += self._opening.lacks_system_turn(text)
        self._rows += 1
        self._found += is_found
        self._cut += not is_found and self._limit is not None and len(tokens) >= self._limit - 1
