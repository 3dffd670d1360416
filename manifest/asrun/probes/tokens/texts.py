"""Finds the texts in the rows of batches, without padding. A packed row holds several."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from asrun.instrument.batches import IGNORED, Array, BatchPart

_TOKENS_AT_ONCE = 1 << 16
"""Small batches are joined up to this size, since a call of numpy costs more than their tokens do."""


def _labels(batch: dict[str, Array]) -> Array | None:
    """Return labels that line up with the ids, if the batch has any."""
    ids = batch["input_ids"]
    if "shift_labels" in batch and batch["shift_labels"].shape == ids.shape:
        return np.concatenate([np.full_like(ids[:, :1], IGNORED), batch["shift_labels"][:, :-1]], axis=1)
    if "labels" not in batch and batch.get("completion_mask", ids[:0]).shape == ids.shape:
        return np.where(batch["completion_mask"] != 0, ids, IGNORED)
    return batch["labels"] if "labels" in batch and batch["labels"].shape == ids.shape else None


def _columns(part: BatchPart) -> dict[str, Array]:
    """Return those arrays of a part that have one value for each of its ids."""
    arrays = part.arrays
    found = {"input_ids": arrays["input_ids"], "real": part.real}
    if (labels := _labels(arrays)) is not None:
        found["labels"] = labels
    for key in ("attention_mask", "position_ids"):
        if key in arrays and arrays[key].shape == part.shape:
            found[key] = arrays[key]
    return found


class Texts:
    """Holds the tokens of some batches' texts end to end, and says where each text begins."""

    def __init__(self, parts: list[dict[str, Array]]) -> None:
        self.padded = {key: np.concatenate([part[key] for part in parts], axis=None) for key in parts[0]}
        """Each column of the batches, with their rows end to end and their padding still in."""
        heights, widths = zip(*(part["real"].shape for part in parts), strict=True)
        self.rows = sum(heights)
        self.row_of_padded = np.repeat(np.arange(self.rows), np.repeat(widths, heights))
        real = self.padded["real"]
        row, self.ids = self.row_of_padded[real], self.padded["input_ids"][real]
        self.labels = self.padded["labels"][real] if "labels" in self.padded else None
        self.is_first = np.ones(len(row), bool)
        """Marks each text's first token. Packing restarts the position ids, or numbers the mask."""
        self.is_first[1:] = row[1:] != row[:-1]
        if "position_ids" in self.padded:
            self.is_first |= self.padded["position_ids"][real] == 0
        if "attention_mask" in self.padded:
            self.is_first[1:] |= np.diff(self.padded["attention_mask"][real].astype(np.int64)) != 0
        self.starts = np.flatnonzero(self.is_first)
        self.lengths = np.diff(self.starts, append=len(row))
        self.row_of_text = row[self.starts]

    def have(self, marked: Array) -> Array:
        """Tell for each text whether any of its tokens is marked."""
        return np.asarray(np.logical_or.reduceat(marked, self.starts))


def joined_texts(parts: Iterable[BatchPart]) -> Iterator[Texts]:
    """Yield the texts of these parts, with those of small parts that have the same columns together."""
    group: list[dict[str, Array]] = []
    size = 0
    for columns in map(_columns, parts):
        if group and (size >= _TOKENS_AT_ONCE or columns.keys() != group[0].keys()):
            yield Texts(group)
            group, size = [], 0
        group.append(columns)
        size += columns["real"].size
    if group:
        yield Texts(group)


def texts_of(parts: Iterable[BatchPart]) -> Iterator[tuple[Array, Array | None]]:
    """Yield the ids and the labels of each text."""
    for texts in joined_texts(parts):
        for start, end in pairwise([*texts.starts.tolist(), len(texts.ids)]):
            yield texts.ids[start:end], None if texts.labels is None else texts.labels[start:end]
