"""Measures how far tensors are from a base model's, one block at a time."""

import math
from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple

import numpy as np

from asrun_verify.artifacts import lora
from asrun_verify.artifacts.weights import Stored
from asrun_verify.readers.tensors.elements import ELEMENTS, EPSILON, Values, blocks, rounded, whole
from asrun_verify.storage.parsed_files import Files
from asrun_verify.topics.lora.adapter import SavedAdapter, counterpart
from asrun_verify.values.numbers import finite


class MergeError(NamedTuple):
    """How far a tensor is from base plus adapter, and how much of that rounding can explain.

    Both are squared norms for an adapted matrix, and numbers of elements for any other tensor.
    """

    measured: float
    tolerated: float


class TensorChange(NamedTuple):
    """The measured difference between a saved tensor and its counterpart in the base model."""

    elements: int
    moved: int
    """The number of elements that differ."""
    relative: float
    """The norm of the change, divided by the norm of the base tensor."""
    matrix: bool
    adapted: bool = False
    merge_error: MergeError | None = None
    """None if no adapter was given, or if its effect on this tensor cannot be computed."""

    @property
    def share(self) -> float:
        return self.moved / self.elements

    @property
    def unmerged(self) -> bool | None:
        """Tell whether the tensor is something other than base plus adapter, or None if that is unknown."""
        error = self.merge_error
        return None if error is None else not error.measured <= error.tolerated


class _Update(NamedTuple):
    """An adapter's change to one matrix, as `left @ right`."""

    left: Values
    right: Values

    def blocks(self, elements: int) -> Iterator[Values]:
        rows = elements // self.right.shape[1]
        return ((self.left[at : at + rows] @ self.right).ravel() for at in range(0, len(self.left), rows))


def _update(adapter: SavedAdapter, module: str, shape: tuple[int, ...]) -> _Update | None:
    """Return the adapter's scaled change to a module's matrix, or None if it is not plain LoRA."""
    parts, config = adapter.modules[module], adapter.config
    if parts.keys() != {"A", "B"} or any(
        len(t.shape) != 2 or t.dtype not in EPSILON for _, t in parts.values()
    ):
        return None
    with adapter.files.tree.open(adapter.path) as file:
        down, up = whole(file, parts["A"].tensor), whole(file, parts["B"].tensor)
    if not down.size or len(down) != up.shape[1]:
        return None
    alpha = finite(lora.for_module(config.get("alpha_pattern"), module, config.get("lora_alpha", 8)))
    if alpha is None:
        return None
    up = up * np.float32(alpha / (math.sqrt(len(down)) if config.get("use_rslora") else len(down)))
    flipped = config.get("fan_in_fan_out") or "lora_embedding" in parts["A"].tensor.name
    updates = [_Update(up, down), _Update(down.T, up.T)][:: -1 if flipped else 1]
    return next((one for one in updates if (len(one.left), one.right.shape[1]) == shape), None)


def _blocks(files: Files, stored: Stored, elements: int) -> Iterator[Values]:
    with files.tree.open(stored.path) as file:
        yield from blocks(file, stored.tensor, elements)


def _block_size(shape: tuple[int, ...]) -> int:
    """Return the number of elements to read at a time, which for a matrix is a number of whole rows."""
    return max(1, ELEMENTS // shape[-1]) * shape[-1] if len(shape) == 2 else ELEMENTS


def _squares(values: Values) -> float:
    return float(np.dot(values, values))


def _relative(change: float, base: float) -> float:
    return math.sqrt(change / base) if base else float(change > 0)


def of_adapter(adapter: SavedAdapter, base: Files, theirs: dict[str, Stored]) -> dict[str, TensorChange]:
    """Measure what merging the adapter into the base model would change."""
    found = {}
    for module in adapter.modules:
        old = counterpart(f"{module}.weight", theirs)
        if old and old.tensor.dtype in EPSILON and (update := _update(adapter, module, old.tensor.shape)):
            size, moved, change, norm = _block_size(old.tensor.shape), 0, 0.0, 0.0
            for before, delta in zip(_blocks(base, old, size), update.blocks(size), strict=True):
                moved += int(np.count_nonzero(delta))
                change, norm = change + _squares(delta), norm + _squares(before)
            elements = math.prod(old.tensor.shape)
            found[f"{module}.weight"] = TensorChange(elements, moved, _relative(change, norm), True, True)
    return found


def of_model(
    files: Files,
    ours: dict[str, Stored],
    base: Files,
    theirs: dict[str, Stored],
    adapter: SavedAdapter | None,
) -> dict[str, TensorChange]:
    """Measure each saved tensor against the base model, and against base plus adapter if one is given."""
    found = {}
    for name, new in ours.items():
        old, shape = counterpart(name, theirs), new.tensor.shape
        if (
            old
            and old.tensor.shape == shape
            and 0 not in shape
            and {old.tensor.dtype, new.tensor.dtype} <= EPSILON.keys()
        ):
            module = name.removesuffix(".weight")
            adapted = adapter is not None and module in adapter.modules
            update = _update(adapter, module, shape) if adapter and adapted else None
            with np.errstate(all="ignore"):
                difference = _compare(files, new, base, old, update)
            known = adapter and (update or not adapted) and not _may_be_replaced(name, adapter)
            found[name] = difference if known else difference._replace(merge_error=None)
    return found


def _may_be_replaced(name: str, adapter: SavedAdapter) -> bool:
    """Tell whether a merge may change the tensor in another way than by adding a product.

    An adapter can carry whole tensors, and an embedding may be tied to an adapted head.
    """
    tied = "embed" in name and any("lm_head" in other for other in (*adapter.modules, *adapter.others))
    module = name.rpartition(".")[0] + "."
    whole_or_bias = any(other.startswith(module) for other in adapter.others)
    return tied or whole_or_bias or bool(adapter.config.get("target_parameters") and "expert" in name)


def _compare(files: Files, new: Stored, base: Files, old: Stored, update: _Update | None) -> TensorChange:
    shape, dtype = new.tensor.shape, new.tensor.dtype
    size, moved, change, norm, off = _block_size(shape), 0, 0.0, 0.0, 0
    epsilon = max(EPSILON[dtype], EPSILON[old.tensor.dtype], 1e-5)
    deltas: Iterator[Values | None] = update.blocks(size) if update else repeat(None)
    missed, wanted, noise = 0.0, 0.0, 0.0
    casts = ["BF16", "F16"]  # Those at load time that would explain every change so far.
    for after, raw, delta in zip(_blocks(files, new, size), _blocks(base, old, size), deltas, strict=False):
        before = raw if dtype == old.tensor.dtype else rounded(raw, dtype)
        step = after - before
        if math.isnan(squared_step := _squares(step)):
            # A mask may hold infinities. One that stayed has not moved, although the difference is NaN.
            stayed = (after == before) | (np.isnan(after) & np.isnan(before))
            step, before = np.where(stayed, 0, step), np.where(np.isfinite(before), before, 0)
            squared_step = _squares(step)
        if squared_step:
            casts = [cast for cast in casts if np.array_equal(after, rounded(rounded(raw, cast), dtype))]
        moved += int(np.count_nonzero(step))
        change, norm = change + squared_step, norm + _squares(before)
        if delta is not None:
            expected = rounded(raw + delta, dtype)
            missed, wanted = missed + _squares(after - expected), wanted + _squares(expected - before)
            noise += _squares(expected - (raw + delta))
        elif step.any():
            off += int(np.count_nonzero(~(np.abs(step) <= epsilon * np.abs(before) + 1e-7)))
    if casts and change:
        moved, change = 0, 0.0
    # A merge in 16 bits rounds its product as well as its sum, so some elements land one value away.
    slack = 0.05**2 * wanted + min(0.5 * wanted, 2 * noise + (dtype != "BF16") * epsilon**2 * norm / 4)
    error = MergeError(missed, slack + 1e-14 * norm) if update else MergeError(off, 0)
    return TensorChange(math.prod(shape), moved, _relative(change, norm), len(shape) > 1, bool(update), error)
