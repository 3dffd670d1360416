"""A batch as the probes see it.

Feeding only copies a batch's ids on their own device. They are read later, many at a time, so no
micro-batch waits for the device.
"""

import re
import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

IGNORED = -100
MOST_WAITING = 32
"""How many copies a probe lets wait on the device before it reads them."""
Array = np.ndarray[Any, Any]
_KEYS = ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids", "completion_mask")
_END_OF_TURN = re.compile(r"<\|?(end_of_turn|eot(_id)?|im_end|end|return)\|?>")
_ELEMENTS_AN_EXAMPLE = 128
_MOST_EVALUATED = 2000


class SpecialTokens:
    """The ids that mark a text's edges."""

    def __init__(self) -> None:
        self.read(None)

    def read(self, tokenizer: Any) -> None:
        self.pad, self.eos = (getattr(tokenizer, f"{name}_token_id", None) for name in ("pad", "eos"))
        added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
        ends = {self.eos, *(token_id for token, token_id in added.items() if _END_OF_TURN.fullmatch(token))}
        self.ends = np.array([end for end in ends if end is not None], dtype=np.int64)
        self.size = len(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else None
        self.starts = {getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "cls")} - {None}


def _real_positions(batch: dict[str, Array], special: SpecialTokens) -> Array:
    """True for tokens and False for padding. With no attention mask, trailing pad ids are padding."""
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    if mask is not None and mask.shape == ids.shape:
        return np.asarray(mask != 0)
    if special.pad is None:
        return np.ones(ids.shape, bool)
    filler = ids == special.pad
    if "labels" in batch and batch["labels"].shape == ids.shape:
        filler &= (batch["labels"] == IGNORED) | (special.pad != special.eos)
    return np.asarray(~np.logical_and.accumulate(filler[:, ::-1], axis=1)[:, ::-1])


def _tensors_of(batch: Any, depth: int = 0) -> list[Any]:
    if type(batch) is torch.Tensor:
        return [batch] if batch.ndim and batch.layout is torch.strided and not batch.is_nested else []
    items = (
        batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (list, tuple)) else ()
    )
    return [found for item in list(items)[:16] for found in _tensors_of(item, depth + 1)] if depth < 2 else []


def _copy_of(batch: Any) -> dict[str, Any]:
    """The token tensors, or else a sample of each example in the first few tensors."""
    if isinstance(batch, Mapping) and getattr(batch.get("input_ids"), "ndim", 0) == 2:
        copy = {key: batch[key].detach().clone() for key in _KEYS if getattr(batch.get(key), "ndim", 3) < 3}
        if len(others := [t for t in _tensors_of(batch) if t.ndim > 2 and t.is_floating_point()]):
            copy["sampled"] = _sampled(others[:1], len(copy["input_ids"]))
        return copy
    found = _tensors_of(batch)[:4]
    return {"sampled": _sampled(found, len(found[0]))} if found and len(found[0]) else {}


def _sampled(tensors: list[Any], rows: int) -> Any:
    flat = [tensor.detach().reshape(rows, -1) for tensor in tensors if len(tensor) == rows and tensor.numel()]
    parts = [rows_of[:, :: -(-rows_of.shape[1] // _ELEMENTS_AN_EXAMPLE) | 1].float() for rows_of in flat]
    return torch.cat([part.to(parts[0].device) for part in parts], dim=1) if parts else torch.zeros(rows, 0)


class Batch:
    """A copy of one batch. Its cached properties wait for the device, once for all the probes."""

    def __init__(self, inputs: Any, epoch: int, special: SpecialTokens) -> None:
        self.epoch, self._special = epoch, special
        self._copy = copy = _copy_of(inputs)
        self.has_tokens = "input_ids" in copy
        main = copy["input_ids"] if self.has_tokens else _tensors_of(inputs)[0] if copy else None
        self.shape: tuple[int, ...] = () if main is None else tuple(main.shape)
        """Of its main tensor. Empty if it has none."""
        self.keys = list(inputs) if isinstance(inputs, Mapping) else []
        self.mask_dimensions = getattr(inputs.get("attention_mask"), "ndim", 2) if self.has_tokens else 2

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return {
            key: (t.float() if t.is_floating_point() else t).cpu().numpy() for key, t in self._copy.items()
        }

    @cached_property
    def real(self) -> Array:
        """True for tokens and False for padding. Only for a batch that has tokens."""
        return _real_positions(self.arrays, self._special)

    def digests(self) -> list[int]:
        """Padding is left out, so that an example has one digest in any batch."""
        digests = [zlib.crc32(example.tobytes()) for example in self.arrays.get("sampled", ())]
        if not self.has_tokens:
            return digests
        all_ids = self.arrays["input_ids"].astype(np.int64)
        examples = zip(all_ids, self.real, digests or [0] * len(all_ids), strict=True)
        return [zlib.crc32(ids[kept].tobytes(), start) for ids, kept, start in examples]


class EvaluationBatches:
    """The first batches of one evaluation of one set."""

    def __init__(self, label: str, special: SpecialTokens) -> None:
        self.label, self._special = label, special
        self.batches: list[Batch] = []
        self.examples = self.batch_size = 0
        self.named_set: str | None = None
        """An opaque id of the set that the script gave under this label."""
        self.named_size: int | None = None

    def add(self, inputs: Any, drawn_sizes: Iterable[int]) -> None:
        """`drawn_sizes` are the batch sizes that the loader's sampler drew, before any collator."""
        if self.examples < _MOST_EVALUATED and (batch := Batch(inputs, 0, self._special)).shape:
            self.batches.append(batch)
            self.examples += batch.shape[0]
            self.batch_size = max(drawn_sizes, default=batch.shape[0])
