"""Counts the tokens that were fed: padding, packing, special tokens and those that carry loss."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from asrun.instrument.batches import IGNORED, Array, Batch, BatchPart, SpecialTokens
from asrun.instrument.evidence import emit, record_effective
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun_schema.probe_evidence.base import effective
from asrun_schema.probe_evidence.tokens import Tokens, Vocabulary


def _labels(batch: dict[str, Array]) -> Array | None:
    """Return labels that line up with the ids, if the batch has any."""
    ids = batch["input_ids"]
    if "shift_labels" in batch and batch["shift_labels"].shape == ids.shape:
        return np.concatenate([np.full_like(ids[:, :1], IGNORED), batch["shift_labels"][:, :-1]], axis=1)
    if "labels" not in batch and batch.get("completion_mask", ids[:0]).shape == ids.shape:
        return np.where(batch["completion_mask"] != 0, ids, IGNORED)
    return batch["labels"] if "labels" in batch and batch["labels"].shape == ids.shape else None


def _spans(batch: dict[str, Array], row: int, real: Array) -> Iterator[Array]:
    """Yield the positions of each text in a row. Packing restarts the position ids, or numbers the mask."""
    places = np.flatnonzero(real)
    starts = np.zeros(len(places), bool)
    if batch.get("position_ids", real).shape == batch["input_ids"].shape:
        starts |= batch["position_ids"][row, places] == 0
    if batch.get("attention_mask", real).shape == batch["input_ids"].shape:
        starts[1:] |= np.diff(batch["attention_mask"][row, places].astype(np.int64)) != 0
    starts[:1] = False
    yield from (span for span in np.split(places, np.flatnonzero(starts)) if len(span))


def texts_of(part: BatchPart) -> Iterator[tuple[Array, Array | None]]:
    """Yield the ids and the labels of each text, packed or not."""
    ids, labels = part.arrays["input_ids"], _labels(part.arrays)
    for row in range(len(ids)):
        for span in _spans(part.arrays, row, part.real[row]):
            yield ids[row, span], None if labels is None else labels[row, span]


def _count(batch: dict[str, Array], real: Array, special: SpecialTokens, seq2seq: bool, into: Tokens) -> None:
    """Add a batch's rows, padding and texts to the counts. `real` marks the tokens that are not padding."""
    ids, labels = batch["input_ids"], None if seq2seq else _labels(batch)
    into.rows += len(ids)
    into.tokens += int(real.sum())
    into.unknown += 0 if special.unknown is None else int((real & (ids == special.unknown)).sum())
    if special.size and ids.size:
        into.beyond_vocabulary = max(into.beyond_vocabulary, int(ids.max()) + 1 - special.size)
    into.padding += int(real.size - real.sum())
    if labels is not None and special.pad is not None:
        into.padding_supervised += int((~real & (labels == special.pad) & (ids == special.pad)).sum())
    has_mask = batch.get("attention_mask", real[:0]).shape == ids.shape
    for row in range(len(ids)):
        spans = list(_spans(batch, row, real[row]))
        into.packed_rows += len(spans) > 1
        into.packed_under_mask += bool(
            len(spans) > 1 and has_mask and batch["attention_mask"][row].max() == 1
        )
        for index, span in enumerate(spans):
            _count_text(ids[row, span], special, into)
            if labels is not None:
                into.boundaries_supervised += bool(index and labels[row, span[0]] != IGNORED)
                _count_loss(ids[row, span], labels[row, span], special, into)
    if seq2seq and batch.get("labels", real[0]).ndim == 2:
        _count_targets(batch["labels"], special, into)


def _count_text(ids: Array, special: SpecialTokens, into: Tokens) -> None:
    """Count how one text begins and ends, and keep its length if no text was longer."""
    into.texts += 1
    prefixed = int(ids[0]) in special.starts
    into.prefixed += prefixed
    into.unprefixed += bool(special.starts and not prefixed)
    into.doubled_prefix += bool(prefixed and len(ids) > 2 and ids[1] == ids[0] != ids[2])
    into.ends_in_eos += bool((ids[-2:, None] == special.ends).any())
    into.end_unknown += not special.ends.size
    longest = max(into.lengths, default=0)
    if len(ids) >= longest:
        into.lengths = {len(ids): into.lengths.get(len(ids), 0) + 1}


def _count_loss(ids: Array, labels: Array, special: SpecialTokens, into: Tokens) -> None:
    """Count the tokens of one text that carry loss, and whether its prompt and its end token do."""
    kept = labels != IGNORED
    own = bool((labels[kept] == ids[kept]).all())
    predicted = kept[1:] if own else kept
    into.eligible += len(predicted)
    into.supervised += int(predicted.sum())
    into.without_loss += not predicted.any()
    if own and predicted.any():
        ends = (ids[1:, None] == special.ends).any(axis=1)
        into.causal += 1
        into.prompt_masked += not predicted[0]
        into.end_supervised += bool((ends & predicted).any())
        into.end_masked += bool((ends[1:] & ~predicted[1:] & predicted[:-1] & ~ends[:-1]).any())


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
        for batch in waiting:
            for part in batch.parts:
                _count(part.arrays, part.real, self.training.special_tokens, self._seq2seq, self._tokens)
            if len(batch.parts) > 1 or "prompt" in batch.parts[0].name:
                self._note_parts(batch.parts)
            elif (real := batch.real).size and real[:, 0].all() != real[:, -1].all():
                self._sides.add("right" if real[:, 0].all() else "left")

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
    """Records the vocabulary and the special tokens of the training's tokenizer."""

    evidence = (Vocabulary,)

    def on_start(self, model: Any) -> None:
        tokenizer = self.training.tokenizer
        if hasattr(tokenizer, "backend_tokenizer") and not self.training.log.stamp.rank:
            ids = tokenizer.backend_tokenizer.get_vocab()
            vocabulary = Vocabulary.of(ids, tokenizer.eos_token)
            vocabulary.start, vocabulary.pad = tokenizer.bos_token, tokenizer.pad_token
            emit(vocabulary, "the training's tokenizer")
