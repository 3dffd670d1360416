"""Counts the tokens that were fed: padding, packing, special tokens and those that carry loss."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from asrun.instrument.batches import IGNORED, Array, Batch, BatchPart, SpecialTokens
from asrun.instrument.evidence import emit, record_effective
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun.instrument.session import SESSION
from asrun.probes.tokens.saved_tokenizers import TokenizerSaves
from asrun.probes.tokens.texts import Texts, joined_texts
from asrun.recorder.trial_texts import trials_of
from asrun_schema.probe_evidence.base import effective
from asrun_schema.probe_evidence.tokens import Tokens, Vocabulary


def _marked(values: Array) -> int:
    return int(np.count_nonzero(values))


def _count(texts: Texts, special: SpecialTokens, seq2seq: bool, into: Tokens) -> None:
    """Add the rows, the padding and the texts of some batches to the counts."""
    padded, has_labels = texts.padded, texts.labels is not None and not seq2seq
    ids, real = padded["input_ids"], padded["real"]
    into.rows += texts.rows
    into.tokens += len(texts.ids)
    into.padding += len(ids) - len(texts.ids)
    into.unknown += 0 if special.unknown is None else _marked(texts.ids == special.unknown)
    if special.size and ids.size:
        into.beyond_vocabulary = max(into.beyond_vocabulary, int(ids.max()) + 1 - special.size)
    if has_labels and special.pad is not None:
        into.padding_supervised += _marked(~real & (padded["labels"] == special.pad) & (ids == special.pad))
    if len(texts.ids):
        is_end = _is_among(texts.ids, special.ends.tolist())
        _count_packing(texts, into)
        _count_edges(texts, is_end, special, into)
        if has_labels:
            _count_loss(texts, is_end, into)


def _is_among(ids: Array, wanted: Iterable[int | None]) -> Array:
    found = np.zeros(ids.shape, bool)
    for each in wanted:
        found |= ids == each
    return found


def _count_packing(texts: Texts, into: Tokens) -> None:
    """Count the rows that hold several texts, and those of them whose attention mask is a plain one."""
    packed = np.flatnonzero(np.bincount(texts.row_of_text) > 1)
    into.packed_rows += len(packed)
    if len(packed) and (mask := texts.padded.get("attention_mask")) is not None:
        bounds = np.searchsorted(texts.row_of_padded, [packed, packed + 1]).T.tolist()
        into.packed_under_mask += sum(bool(mask[start:end].max() == 1) for start, end in bounds)


def _count_edges(texts: Texts, is_end: Array, special: SpecialTokens, into: Tokens) -> None:
    """Count how the texts begin and end, and keep their greatest length if no earlier text was longer."""
    ids, starts, lengths = texts.ids, texts.starts, texts.lengths
    into.texts += len(starts)
    prefixed = _is_among(ids[starts], special.starts)
    into.prefixed += _marked(prefixed)
    into.unprefixed += _marked(~prefixed) if special.starts else 0
    at = starts[prefixed & (lengths > 2)]
    into.doubled_prefix += _marked((ids[at] == ids[at + 1]) & (ids[at] != ids[at + 2]))
    last = starts + lengths - 1
    into.ends_in_eos += _marked(is_end[last] | is_end[np.maximum(last - 1, starts)])
    into.end_unknown += 0 if special.ends.size else len(starts)
    if (longest := int(lengths.max())) >= max(into.lengths, default=0):
        into.lengths = {longest: into.lengths.get(longest, 0) + _marked(lengths == longest)}


def _count_loss(texts: Texts, is_end: Array, into: Tokens) -> None:
    """Count the tokens that carry loss, and the texts whose prompt and whose end token do."""
    starts, predicted = texts.starts, np.asarray(texts.labels != IGNORED)
    into.boundaries_supervised += _marked(predicted[starts[1:]] & (np.diff(texts.row_of_text) == 0))
    own = ~texts.have(predicted & (texts.labels != texts.ids))
    predicted[starts[own]] = False  # Where the labels are the ids, nothing predicts a text's first token.
    has_loss = texts.have(predicted)
    into.eligible += len(predicted) - _marked(own)
    into.supervised += _marked(predicted)
    into.without_loss += _marked(~has_loss)
    causal = own & has_loss
    into.causal += _marked(causal)
    into.prompt_masked += _marked(~predicted[starts[causal] + 1])
    into.end_supervised += _marked(causal & texts.have(is_end & predicted))
    follows_loss = np.roll(predicted & ~is_end, 1) & ~texts.is_first
    into.end_masked += _marked(causal & texts.have(is_end & ~predicted & follows_loss))


def _count_targets(labels: Array, special: SpecialTokens, into: Tokens) -> None:
    """Count the loss of an encoder-decoder, whose labels are a sequence of their own."""
    kept = labels != IGNORED
    padding = int((labels == special.pad).sum()) if special.pad != special.eos else 0
    into.eligible += int(kept.sum()) - padding
    into.supervised += int(kept.sum()) - padding
    into.padding_supervised += padding
    into.without_loss += int((~kept.any(axis=1)).sum())


def _marks_boundaries(batch: Batch) -> bool:
    """Tell whether a batch separates packed texts by other means than position ids or a numbered mask."""
    named = any(re.search("cu_seq|seq_idx|seq_?len|segment|block_mask", str(key)) for key in batch.keys)
    return named or any(part.mask_dimensions > 2 for part in batch.parts)


class TokenProbe(Probe):
    """Counts the tokens of every batch. It does so between steps, once the batch has reached the host."""

    evidence = (Tokens, *effective("boundary_marks", "padding_side", "widths"))

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._waiting: list[Batch] = []
        self._tokens = Tokens()
        self._seq2seq = False
        self._common_width = 0
        self._sides: set[str] = set()
        self._shapes: set[tuple[int, ...]] = set()

    def on_start(self, model: Any) -> None:
        modules = () if model is None else model.modules()
        self._seq2seq = any(getattr(vars(m).get("config"), "is_encoder_decoder", False) for m in modules)

    def on_batch(self, batch: Batch) -> None:
        if not batch.has_tokens:
            return
        if not self._shapes and _marks_boundaries(batch):
            record_effective("boundary_marks", True, "batches fed")
        self._waiting.append(batch)
        self._common_width = math.gcd(self._common_width, batch.shape[1])
        if len(self._shapes) < 100:
            self._shapes.add(batch.shape)

    def on_read(self) -> None:
        waiting, self._waiting = self._waiting, []
        parts, special = [part for batch in waiting for part in batch.parts], self.training.special_tokens
        for texts in joined_texts(parts):
            _count(texts, special, self._seq2seq, self._tokens)
        for part in parts if self._seq2seq else ():
            if (labels := part.arrays.get("labels")) is not None and labels.ndim == 2:
                _count_targets(labels, special, self._tokens)
        for batch in waiting:
            if len(batch.parts) > 1 or "prompt" in batch.parts[0].name:
                self._note_parts(batch.parts)
            elif (real := batch.real).size:
                is_left_full, is_right_full = all(real[:, 0].tolist()), all(real[:, -1].tolist())
                if is_left_full != is_right_full:
                    self._sides.add("right" if is_left_full else "left")

    def _note_parts(self, parts: list[BatchPart]) -> None:
        """Note the longest text of each part, such as prompt and completion.

        Each part may have a limit, a padding side and a tokenizer of its own.
        """
        tokens = self._tokens
        tokens.beyond_vocabulary = 0
        for part in parts:
            longest = int(part.real.sum(axis=1).max(initial=0))
            tokens.parts[part.name] = max(tokens.parts.get(part.name, 0), longest)

    def on_report(self, moment: Moment) -> None:
        if self._tokens.rows:
            emit(self._tokens, "batches fed")
            self._tokens = Tokens()
        for side in sorted(self._sides):
            record_effective("padding_side", side, "batches fed")
        if moment is Moment.LAST and self._shapes:
            widths = {shape[1] for shape in self._shapes}
            record_effective("widths", [self._common_width, len(widths)], "batches fed")


class VocabularyProbe(Probe):
    """Records the vocabulary and the special tokens of the training's tokenizer, and how it cuts texts."""

    evidence = (Vocabulary,)

    def on_start(self, model: Any) -> None:
        tokenizer = self.training.tokenizer
        if hasattr(tokenizer, "backend_tokenizer") and not self.training.log.stamp.rank:
            ids = tokenizer.backend_tokenizer.get_vocab()
            vocabulary = Vocabulary.of(ids, tokenizer.eos_token)
            vocabulary.start, vocabulary.pad = tokenizer.bos_token, tokenizer.pad_token
            vocabulary.trials = trials_of(tokenizer.backend_tokenizer)
            emit(vocabulary, "the training's tokenizer")
            for saved in SESSION.watcher(TokenizerSaves).so_far.values():
                emit(saved, "save_pretrained")
