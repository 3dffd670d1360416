"""Copies a batch into the form in which the probes see it.

Feeding only copies a batch's ids on their own device. They are read later, many at a time, so no
micro-batch waits for the device.
"""

import math
import re
import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import groupby
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

IGNORED = -100
MOST_WAITING = 32
"""How many copies a probe lets wait on the device before it reads them."""
Array = np.ndarray[Any, Any]
_KEYS = ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids", "completion_mask")
_END_OF_TURN = re.compile(r"<\|?(end_of_turn|eot(_id)?|im_end|end|return)\|?>")
_ELEMENTS_AN_EXAMPLE = 128
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_MOST_LABELS = 8
_MOST_EVALUATED = 2000


class SpecialTokens:
    """Holds the ids of the tokens that begin, end and pad a text."""

    def __init__(self) -> None:
        self.read(None)

    def read(self, tokenizer: Any) -> None:
        self.pad, self.eos = (getattr(tokenizer, f"{name}_token_id", None) for name in ("pad", "eos"))
        added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
        ends = {self.eos, *(token_id for token, token_id in added.items() if _END_OF_TURN.fullmatch(token))}
        self.ends = np.array([end for end in ends if end is not None], dtype=np.int64)
        self.size = len(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else None
        unknown = getattr(tokenizer, "unk_token_id", None)
        self.starts = {getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "cls")} - {None}
        self.unknown = None if unknown in (self.pad, self.eos, *self.starts) else unknown


def _real_positions(batch: dict[str, Array], special: SpecialTokens) -> Array:
    """Mark tokens as True and padding as False. With no attention mask, trailing pad ids are padding."""
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    if mask is not None and mask.shape == ids.shape:
        is_packed = "position_ids" in batch and batch["position_ids"].shape == ids.shape
        return np.asarray((mask != 0) & ~_packing_filler(batch, special) if is_packed else mask != 0)
    if special.pad is None:
        return np.ones(ids.shape, bool)
    filler = ids == special.pad
    if "labels" in batch and batch["labels"].shape == ids.shape:
        filler &= (batch["labels"] == IGNORED) | (special.pad != special.eos)
    return ~_trailing(filler)


def _trailing(marked: Array) -> Array:
    return np.asarray(np.logical_and.accumulate(marked[:, ::-1], axis=1)[:, ::-1])


def _packing_filler(batch: dict[str, Array], special: SpecialTokens) -> Array:
    """Mark the pad ids that a packer filled a sequence with. They have a mask of one, and position 0."""
    ids, positions = batch["input_ids"], batch["position_ids"]
    return _trailing(((ids == special.pad) & (positions == 0)) | (batch["attention_mask"] == 0))


def _is_readable(tensor: Any) -> bool:
    if type(tensor) is not Tensor or tensor.is_nested:
        return False
    layout = tensor.layout
    return layout is torch.strided or (layout is torch.sparse_coo and tensor.ndim == tensor.sparse_dim() == 2)


def _items_of(batch: Any) -> Iterable[Any]:
    return batch if isinstance(batch, (list, tuple)) else batch.values()


def _tensors_of(items: Iterable[Any], least_dimensions: int, depth: int = 0) -> list[Any]:
    found = []
    for item in items:
        if isinstance(item, Tensor):
            if item.ndim >= least_dimensions and _is_readable(item):
                found.append(item)
        elif depth < 2 and isinstance(item, (list, tuple, Mapping)):
            found += _tensors_of(_items_of(item), least_dimensions, depth + 1)
    return found


def _hides_inputs(batch: Any, depth: int = 0) -> bool:
    """Tell whether the batch holds texts, or objects of its own such as graphs, which no digest covers."""
    if isinstance(batch, (list, tuple, Mapping)) and depth < 2:
        return any(_hides_inputs(item, depth + 1) for item in _items_of(batch))
    return (
        not _is_readable(batch)
        if isinstance(batch, Tensor)
        else not isinstance(batch, (int, float, NoneType))
    )


def _parts_of(batch: Any, depth: int = 0) -> dict[str, dict[str, Any]]:
    """Return the token tensors of each part of a batch, under their plain keys.

    A part is named by what its keys have around `input_ids`, as in `chosen_input_ids` and `input_ids_j`, or
    by the place of its own mapping.
    """
    if not isinstance(batch, (Mapping, list, tuple)):
        return {}
    items = dict(batch.items() if isinstance(batch, Mapping) else enumerate(batch))
    if _is_table(items.get("input_ids")):
        return {"": {key: items[key] for key in _KEYS if key in items and isinstance(items[key], Tensor)}}
    named = [key for key, t in items.items() if isinstance(key, str) and "input_ids" in key and _is_table(t)]
    parts = {}
    for key in named:
        found = {plain: items.get(key.replace("input_ids", plain)) for plain in _KEYS}
        name = key.replace("input_ids", "").strip("_")
        parts[name] = {plain: t for plain, t in found.items() if isinstance(t, Tensor)}
    for place, item in items.items() if depth < 2 and not named else ():
        parts |= {f"{place} {name}".strip(): part for name, part in _parts_of(item, depth + 1).items()}
    return parts


def _is_table(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2


def shape_if_flat(batch: Any) -> tuple[int, ...]:
    """Return the first tensor's shape if the batch is a plain list of tensors, and otherwise an empty one.

    That is the commonest batch, and it has no keys to search.
    """
    if (type(batch) is not list and type(batch) is not tuple) or not batch:
        return ()
    for item in batch:
        if type(item) is not Tensor:
            return ()
    shape = () if batch[0].is_nested else batch[0].shape
    return shape if shape and shape[0] else ()


def _copied(tensor: Any) -> Any:
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def _sampled(tensors: list[Any], rows: int) -> list[Any]:
    """Copy each example, or sums that depend on all of its elements if it has many."""
    copies = []
    for tensor in tensors:
        if tensor.shape[0] == rows and (width := tensor.numel() // rows):
            values = tensor.detach() if tensor.requires_grad else tensor
            if values.is_sparse:
                copies.append(_sparse_sums(values))
            else:
                copies += (
                    [values.clone()] if width <= _ELEMENTS_AN_EXAMPLE else _sums(values.reshape(rows, -1))
                )
    return copies


def _bits(values: Any) -> Any:
    """View values as integers, whose sums do not depend on the order in which a device adds them."""
    kind = _INTEGERS.get(values.element_size())
    return values.view(kind) if kind else values.contiguous().view(torch.int32)


def _sums(examples: Any) -> list[Any]:
    """Lay out each example as a square, and sum its rows and its columns, which copies none of it.

    A sample of its elements would be all zeros for most sparse examples.
    """
    bits = _bits(examples)
    side = math.isqrt(bits.shape[1])
    whole = bits.shape[1] // side * side
    square = bits[:, :whole].unflatten(1, (-1, side))
    return [square.sum(1, dtype=bits.dtype), square.sum(2, dtype=bits.dtype), bits[:, whole:].clone()]


def _sparse_sums(examples: Any) -> Any:
    """Sum each row of a sparse matrix, with a weight for each column, as the four parts of one integer."""
    rows, columns = examples._indices()
    mixed = (columns + 1) * 0x2545F4914F6CDD1D
    terms = (mixed ^ (mixed >> 29)) * _bits(examples._values().float()).long()
    return terms.new_zeros(examples.shape[0], 1).index_add_(0, rows, terms[:, None]).view(torch.int16)


def _digests(copies: list[Any], rows: int) -> list[int]:
    flat = [copy.to(copies[0].device, torch.float32).reshape(rows, -1) for copy in copies if copy.numel()]
    return list(map(zlib.crc32, torch.cat(flat, dim=1).contiguous().cpu().numpy()))


def digests_of(batches: list["Batch"]) -> list[int]:
    """Digest each example. Alike batches without tokens are read as one, to wait for the device once."""
    digests = []
    for layout, alike in groupby(batches, Batch.layout):
        if layout:
            copies = [*map(torch.cat, zip(*(batch.sampled for batch in alike), strict=True))]
            digests += _digests(copies, len(copies[0]))
        else:
            digests += [digest for batch in alike for digest in batch.digests()]
    return digests


class BatchPart:
    """Holds a copy of the token tensors of a batch, or of one of its parts."""

    def __init__(self, name: str, tensors: dict[str, Any], special: SpecialTokens) -> None:
        self.name, self._special = name, special
        self._copy = {key: _copied(tensor) for key, tensor in tensors.items() if tensor.ndim < 3}
        self.shape = tuple(tensors["input_ids"].shape)
        self.mask_dimensions = getattr(tensors.get("attention_mask"), "ndim", 2)

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return {
            key: (t.float() if t.is_floating_point() else t).cpu().numpy() for key, t in self._copy.items()
        }

    @cached_property
    def real(self) -> Array:
        """Mark tokens as True and padding as False."""
        return _real_positions(self.arrays, self._special)


class Batch:
    """Holds a copy of one batch: its token tensors, or else what stands for each example in its tensors.

    Reading it waits for the device, once for all the probes.
    """

    def __init__(self, inputs: Any, epoch: int, special: SpecialTokens, samples: bool = True) -> None:
        self.epoch = epoch
        self.parts: list[BatchPart] = []
        self.keys: list[Any] = []
        if not shape_if_flat(inputs):
            if isinstance(inputs, Mapping):
                inputs = dict(inputs.items())  # A tokenizer's own mapping runs Python at each look-up.
                self.keys = list(inputs)
            self.parts = [BatchPart(*each, special) for each in _parts_of(inputs).items()]
        self.has_tokens = bool(self.parts)
        others = _tensors_of([inputs], least_dimensions=3 if self.parts else 1)
        if self.parts and others:
            others = [tensor for tensor in others if tensor.is_floating_point()][:1]
        shapes = [part.shape for part in self.parts] or [tuple(t.shape) for t in others[:1] if t.shape[0]]
        self.shape: tuple[int, ...] = shapes[0] if shapes else ()
        """The shape of its main tensor, which is empty if it has none."""
        self.size = sum(map(math.prod, shapes))
        self.sampled = (
            _sampled(others, self.shape[0]) if samples and others and shapes and self.shape[0] else []
        )

    @property
    def arrays(self) -> dict[str, Array]:
        """Return the arrays of the first part. Like `real`, it needs a batch that has tokens."""
        return self.parts[0].arrays

    @property
    def real(self) -> Array:
        return self.parts[0].real

    @property
    def is_narrow(self) -> bool:
        """Tell whether so few values stand for an example that they may be only its labels."""
        return sum(copy.numel() for copy in self.sampled) <= _MOST_LABELS * self.shape[0]

    def layout(self) -> list[Any]:
        """Describe the sampled tensors, so that batches with equal layouts can be joined."""
        return [] if self.parts else [(copy.shape, copy.dtype, copy.device) for copy in self.sampled]

    def digests(self) -> list[int]:
        """Digest each example without its padding, so that it has one digest in any batch."""
        digests = _digests(self.sampled, self.shape[0]) if self.sampled else [0] * self.shape[0]
        for part in (part for part in self.parts if part.shape[0] == len(digests)):
            ids = part.arrays["input_ids"].astype(np.int64, copy=False)
            digests = [zlib.crc32(ids[row][part.real[row]], start) for row, start in enumerate(digests)]
        return digests


class EvaluationBatches:
    """Holds the first batches of one evaluation of one set."""

    def __init__(self, label: str, special: SpecialTokens) -> None:
        self.label, self._special = label, special
        self.batches: list[Batch] = []
        self.examples = self.batch_size = 0
        self.shows_only_labels = self.is_partial = False
        self.named_set: str | None = None
        """An opaque id of the set that the script gave under this label."""
        self.named_size: int | None = None

    def add(self, inputs: Any, drawn_sizes: Iterable[int]) -> None:
        """Copy a batch. `drawn_sizes` are the sizes that the loader's sampler drew, before any collator."""
        self.is_partial = self.examples >= _MOST_EVALUATED
        if not self.is_partial and (batch := Batch(inputs, 0, self._special)).shape:
            self.batches.append(batch)
            self.shows_only_labels |= not batch.has_tokens and _hides_inputs(inputs) and batch.is_narrow
            self.examples += batch.shape[0]
            self.batch_size = max(drawn_sizes, default=batch.shape[0])
