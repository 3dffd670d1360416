"""Counts what a batch of token rows holds. It works on copies in host memory."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from asrun_schema.probe_evidence import Tokens

IGNORED = -100
Array = np.ndarray[Any, Any]
_END_OF_TURN = re.compile(r"<\|?(end_of_turn|eot(_id)?|im_end|end|return)\|?>")


class Vocabulary:
    """The ids that mark a text's edges."""

    def __init__(self, tokenizer: Any = None) -> None:
        self.pad, self.eos = (getattr(tokenizer, f"{name}_token_id", None) for name in ("pad", "eos"))
        added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
        ends = {self.eos, *(token_id for token, token_id in added.items() if _END_OF_TURN.fullmatch(token))}
        self.ends = np.array([end for end in ends if end is not None], dtype=np.int64)
        self.size = len(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else None
        self.starts = {getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "cls")} - {None}


def real_positions(batch: dict[str, Array], vocabulary: Vocabulary) -> Array:
    """True for tokens and False for padding. With no attention mask, trailing pad ids are padding."""
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    if mask is not None and mask.shape == ids.shape:
        return np.asarray(mask != 0)
    if vocabulary.pad is None:
        return np.ones(ids.shape, bool)
    filler = ids == vocabulary.pad
    if "labels" in batch and batch["labels"].shape == ids.shape:
        filler &= (batch["labels"] == IGNORED) | (vocabulary.pad != vocabulary.eos)
    return np.asarray(~np.logical_and.accumulate(filler[:, ::-1], axis=1)[:, ::-1])


def _labels(batch: dict[str, Array]) -> Array | None:
    """Labels that line up with the ids, if the batch has any."""
    ids = batch["input_ids"]
    if "shift_labels" in batch and batch["shift_labels"].shape == ids.shape:
        return np.concatenate([np.full_like(ids[:, :1], IGNORED), batch["shift_labels"][:, :-1]], axis=1)
    if "labels" not in batch and batch.get("completion_mask", ids[:0]).shape == ids.shape:
        return np.where(batch["completion_mask"] != 0, ids, IGNORED)
    return batch["labels"] if "labels" in batch and batch["labels"].shape == ids.shape else None


def _spans(batch: dict[str, Array], row: int, real: Array) -> Iterator[Array]:
    """The positions of each text of a row. Packing restarts the position ids, or numbers the mask."""
    places = np.flatnonzero(real)
    starts = np.zeros(len(places), bool)
    if batch.get("position_ids", real).shape == batch["input_ids"].shape:
        starts |= batch["position_ids"][row, places] == 0
    if batch.get("attention_mask", real).shape == batch["input_ids"].shape:
        starts[1:] |= np.diff(batch["attention_mask"][row, places].astype(np.int64)) != 0
    starts[:1] = False
    yield from (span for span in np.split(places, np.flatnonzero(starts)) if len(span))


def count(batch: dict[str, Array], real: Array, vocabulary: Vocabulary, seq2seq: bool, into: Tokens) -> None:
    ids, labels = batch["input_ids"], None if seq2seq else _labels(batch)
    into.rows += len(ids)
    into.tokens += int(real.sum())
    if vocabulary.size and ids.size:
        into.beyond_vocabulary = max(into.beyond_vocabulary, int(ids.max()) + 1 - vocabulary.size)
    into.padding += int(real.size - real.sum())
    if labels is not None and vocabulary.pad is not None:
        into.padding_supervised += int((~real & (labels == vocabulary.pad) & (ids == vocabulary.pad)).sum())
    has_mask = batch.get("attention_mask", real[:0]).shape == ids.shape
    for row in range(len(ids)):
        spans = list(_spans(batch, row, real[row]))
        into.packed_rows += len(spans) > 1
        into.packed_under_mask += bool(
            len(spans) > 1 and has_mask and batch["attention_mask"][row].max() == 1
        )
        for index, span in enumerate(spans):
            _count_text(ids[row, span], vocabulary, into)
            if labels is not None:
                into.boundaries_supervised += bool(index and labels[row, span[0]] != IGNORED)
                _count_loss(ids[row, span], labels[row, span], vocabulary, into)
    if seq2seq and batch.get("labels", real[0]).ndim == 2:
        _count_targets(batch["labels"], vocabulary, into)


def _count_text(ids: Array, vocabulary: Vocabulary, into: Tokens) -> None:
    into.texts += 1
    prefixed = int(ids[0]) in vocabulary.starts
    into.prefixed += prefixed
    into.doubled_prefix += bool(prefixed and len(ids) > 2 and ids[1] == ids[0] != ids[2])
    into.ends_in_eos += bool((ids[-2:, None] == vocabulary.ends).any())
    longest = max(into.lengths, default=0)
    if len(ids) >= longest:
        into.lengths = {len(ids): into.lengths.get(len(ids), 0) + 1}


def _count_loss(ids: Array, labels: Array, vocabulary: Vocabulary, into: Tokens) -> None:
    kept = labels != IGNORED
    own = bool((labels[kept] == ids[kept]).all())
    predicted = kept[1:] if own else kept
    into.eligible += len(predicted)
    into.supervised += int(predicted.sum())
    into.without_loss += not predicted.any()
    if own and predicted.any():
        ends = (ids[1:, None] == vocabulary.ends).any(axis=1)
        into.causal += 1
        into.prompt_masked += not predicted[0]
        into.end_supervised += bool((ends & predicted).any())
        into.end_masked += bool((ends[1:] & ~predicted[1:] & predicted[:-1] & ~ends[:-1]).any())


def _count_targets(labels: Array, vocabulary: Vocabulary, into: Tokens) -> None:
    """An encoder-decoder's labels are a sequence of their own."""
    kept = labels != IGNORED
    padding = int((labels == vocabulary.pad).sum()) if vocabulary.pad != vocabulary.eos else 0
    into.eligible += int(kept.sum()) - padding
    into.supervised += int(kept.sum()) - padding
    into.padding_supervised += padding
    into.without_loss += int((~kept.any(axis=1)).sum())
