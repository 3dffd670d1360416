"""The batches that the training was fed.

Feeding only copies a batch's ids on their own device. They are looked at later, many at a time, so no
micro-batch waits for the device.
"""

import hashlib
import math
import re
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from asrun.probes import loaders, tokens
from asrun.probes.loaders import Feed
from asrun.probes.patching import emit, in_force
from asrun_schema.probe_evidence import Evaluation, Loader, Samples, Tokens

_KEYS = ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids", "completion_mask")
_ELEMENTS_A_ROW = 128
_MOST_REMEMBERED = 500_000
_MOST_EVALUATED = 2000
_FIRST_ROWS = 16
Copy = dict[str, Any]


def tensors_of(batch: Any, depth: int = 0) -> list[Any]:
    if type(batch) is torch.Tensor:
        return [batch] if batch.ndim and batch.layout is torch.strided and not batch.is_nested else []
    items = (
        batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (list, tuple)) else ()
    )
    return [found for item in list(items)[:16] for found in tensors_of(item, depth + 1)] if depth < 2 else []


def is_packed(batch: Any) -> bool:
    return isinstance(batch, Mapping) and "position_ids" in batch and "attention_mask" not in batch


def _marks_boundaries(batch: Any) -> bool:
    """By something other than position ids or a numbered mask."""
    named = any(re.search("cu_seq|seq_idx|seq_?len|segment|block_mask", str(key)) for key in batch)
    return named or getattr(batch.get("attention_mask"), "ndim", 2) > 2


def copy_of(batch: Any) -> Copy:
    """The token tensors, or else a sample of each row of the first few tensors."""
    if isinstance(batch, Mapping) and getattr(batch.get("input_ids"), "ndim", 0) == 2:
        copy = {key: batch[key].detach().clone() for key in _KEYS if getattr(batch.get(key), "ndim", 3) < 3}
        if len(others := [t for t in tensors_of(batch) if t.ndim > 2 and t.is_floating_point()]):
            copy["rows"] = _sampled(others[:1], len(copy["input_ids"]))
        return copy
    found = tensors_of(batch)[:4]
    return {"rows": _sampled(found, len(found[0]))} if found and len(found[0]) else {}


def _sampled(tensors: list[Any], rows: int) -> Any:
    flat = [tensor.detach().reshape(rows, -1) for tensor in tensors if len(tensor) == rows and tensor.numel()]
    parts = [rows_of[:, :: -(-rows_of.shape[1] // _ELEMENTS_A_ROW) | 1].float() for rows_of in flat]
    return torch.cat([part.to(parts[0].device) for part in parts], dim=1) if parts else torch.zeros(rows, 0)


def _on_host(copy: Copy) -> dict[str, tokens.Array]:
    return {key: (t.float() if t.is_floating_point() else t).cpu().numpy() for key, t in copy.items()}


def _digests(batch: dict[str, tokens.Array], real: tokens.Array | None) -> list[int]:
    """Padding is left out, so that a row has one digest in any batch."""
    digests = [zlib.crc32(row.tobytes()) for row in batch.get("rows", ())]
    if real is None:
        return digests
    rows = zip(batch["input_ids"].astype(np.int64), real, digests or [0] * len(real), strict=True)
    return [zlib.crc32(ids[kept].tobytes(), start) for ids, kept, start in rows]


class Batches:
    """One training's batches."""

    def __init__(self) -> None:
        self.vocabulary = tokens.Vocabulary()
        self.seq2seq = False
        self.feed: Feed | None = None
        self.pass_of: object = None
        self.mixed = 0
        self.epoch = 0
        self.waiting: list[tuple[int, Copy]] = []
        self.first_rows: list[list[int]] = []
        self.fed_sizes: Counter[int] = Counter()
        self._tokens = Tokens()
        self._samples = Samples(0, [], 0)
        self._reported = 0
        self._trained_on: set[int] = set()
        self._widths = 0
        self._sides: set[str] = set()
        self._shapes: set[tuple[int, ...]] = set()
        self._evaluations: dict[str, tuple[Evaluation, list[int]]] = {}

    def feed_one(self, batch: Any) -> tuple[int, ...]:
        """Returns the shape of its main tensor."""
        copy = copy_of(batch)
        if not copy:
            return ()
        self.waiting.append((self.epoch, copy))
        if not self.fed_sizes and "input_ids" in copy and _marks_boundaries(batch):
            in_force("boundary_marks", True, "batches fed")
        shape = tuple((copy["input_ids"] if "input_ids" in copy else tensors_of(batch)[0]).shape)
        self.fed_sizes[shape[0]] += 1
        if "input_ids" in copy:
            self._widths = math.gcd(self._widths, shape[1])
            if len(self._shapes) < 100:
                self._shapes.add(shape)
        return shape

    def look(self) -> None:
        waiting, self.waiting = self.waiting, []
        for epoch, copy in waiting:
            batch = _on_host(copy)
            real = tokens.real_positions(batch, self.vocabulary) if "input_ids" in batch else None
            if real is not None:
                tokens.count(batch, real, self.vocabulary, self.seq2seq, self._tokens)
                if real.size and real[:, 0].all() != real[:, -1].all():
                    self._sides.add("right" if real[:, 0].all() else "left")
                room = _FIRST_ROWS - len(self.first_rows)
                self.first_rows += [
                    ids[kept].tolist() for ids, kept in zip(batch["input_ids"][:room], real, strict=False)
                ]
            self._note(epoch, _digests(batch, real))

    def _note(self, epoch: int, digests: list[int]) -> None:
        """Later passes keep fewer rows, and after 200 none, so that the evidence is bounded."""
        if epoch != self._samples.epoch:
            self._samples.whole = True
            self._report_samples()
            self._samples, self._reported = Samples(epoch, [], 0), 0
        room = (2048 if epoch <= 3 else 64) - len(self._samples.rows)
        self._samples.rows += digests[:room]
        self._samples.count += len(digests)
        if len(self._trained_on) < _MOST_REMEMBERED:
            self._trained_on.update(digests)

    def _report_samples(self) -> None:
        """Each report holds only the rows that the last one did not."""
        samples = self._samples
        if samples.count and samples.epoch <= 200:
            emit(
                Samples(samples.epoch, samples.rows[self._reported :], samples.count, samples.whole),
                "batches fed",
            )
            self._reported = len(samples.rows)

    def report(self, last: bool) -> None:
        self.look()
        if self._tokens.rows:
            emit(self._tokens, "batches fed")
            self._tokens = Tokens()
        self._report_samples()
        if feed := self.feed:
            feed.report()
            sizes, fed = (dict(counts.most_common(8)) for counts in (feed.sizes, self.fed_sizes))
            alone = 2 * self.mixed < self.fed_sizes.total()
            emit(
                Loader(
                    sizes,
                    fed,
                    feed.rows,
                    feed.order == "random",
                    feed.streams,
                    feed.workers,
                    self.epoch,
                    alone,
                    feed.streams or feed.order not in (None, "weighted"),
                ),
                "the data loader",
            )
        for side in sorted(self._sides):
            in_force("padding_side", side, "batches fed")
        if last and self._shapes:
            in_force("widths", [self._widths, len({shape[1] for shape in self._shapes})], "batches fed")
        for evaluation, rows in self._evaluations.values() if last else ():
            evaluation.trained_on = round(
                evaluation.rows * sum(row in self._trained_on for row in rows) / len(rows)
            )
            emit(evaluation, "batches evaluated")

    def evaluated(self, label: str, copies: list[Copy], named: str | None, named_rows: int | None) -> None:
        """Sets are reported at the end, when all the rows that were trained on are known."""
        rows = []
        for batch in map(_on_host, copies):
            rows += _digests(
                batch, tokens.real_positions(batch, self.vocabulary) if "input_ids" in batch else None
            )
        if rows and len(self._evaluations) < 100:
            digest = hashlib.sha256(repr(sorted(rows)).encode()).hexdigest()[:16]
            self._evaluations[label] = Evaluation(label, len(rows), digest, 0, named, named_rows), rows


class Evaluating:
    """Collects the first batches of one evaluation."""

    def __init__(self) -> None:
        self.copies: list[Copy] = []
        self.rows = self.size = 0

    def add(self, batch: Any) -> None:
        if self.rows < _MOST_EVALUATED and (copy := copy_of(batch)):
            size = len(next(iter(copy.values())))
            self.copies.append(copy)
            drawn = loaders.last.sizes if loaders.last else ()
            self.rows, self.size = self.rows + size, max(drawn, default=size)
