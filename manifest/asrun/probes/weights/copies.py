"""Measures what a save call is given in place of the live tensors: an average, or an earlier state."""

import math
from typing import Any

import torch

from asrun.instrument.checksums import dtype_name
from asrun.instrument.probe import TrainingState
from asrun.instrument.tensors import in_parts, plain_data_of, sampled
from asrun.probes.weights.live_tensors import Live
from asrun_schema.probe_evidence.checksums import Copy
from asrun_verify.tensors.names import Names


def place_of(tensor: Any) -> object:
    """Return a value that is equal for two tensors which are the same view of the same memory."""
    data = plain_data_of(tensor)
    return None if data is None else (data.device, data.data_ptr(), data.dtype, data.shape, data.stride())


def of_other_modules(training: TrainingState) -> set[object]:
    """Return the places of the tensors of the modules that were there all along, and are not the model's."""
    model = training.model()
    own = set() if model is None else set(map(id, model.modules()))
    modules = (m for held in training.earlier_modules if (m := held()) is not None and id(m) not in own)
    tables = (table for module in modules for table in (module._parameters, module._buffers))
    return {place_of(tensor) for table in tables for tensor in table.values()} - {None}


class Counterparts:
    """Finds the live tensor for which a saved one stands: by its memory, or else by its name and shape."""

    def __init__(self, tensors: list[Live]) -> None:
        self._by_place = {place_of(each.find()): each for each in tensors}
        self._by_name = {name: each for each in tensors for name in (each.row.name, *each.row.tied)}
        self._names = Names(
            {name: each.row.shape for name, each in self._by_name.items() if each.row.kind != "outside"}
        )

    def of(self, name: str, tensor: Any) -> Live | None:
        if live := self._by_place.get(place_of(tensor)):
            return live
        found = self._names.counterpart(name, tensor.shape)
        return self._by_name[found] if found else None


@torch.no_grad()  # type: ignore[untyped-decorator]
def copy_of(live: Live, given: Any, checksum: int, first: Any, last: Any) -> Copy:
    """Measure how far a given tensor is from the live one.

    `first` and `last` are that one's sampled values. The last stand in for it once its model has been freed.
    """
    copy, own = Copy(live.row.name, dtype_name(given), f"{checksum:x}", math.inf), plain_data_of(live.find())
    if given.is_complex() or list(given.shape) != live.row.shape:
        return copy
    if own is not None and own.shape == given.shape:
        last = sampled([own])[0]
    elif last is not None:
        own, given = torch.from_numpy(last), torch.from_numpy(sampled([given])[0])
    else:
        return copy
    squares = [
        torch.stack(
            [(theirs.to(ours.device).float() - ours.float()).square().sum(), ours.float().square().sum()]
        )
        for ours, theirs in zip(in_parts(own), in_parts(given), strict=True)
    ]
    copy.distance, copy.size = (_short(each / own.numel()) for each in torch.stack(squares).sum(0).tolist())
    if first is not None and len(first) == len(last):
        copy.travelled = _short(float(torch.from_numpy(last - first).square().mean()))
    return copy


def _short(mean_square: float) -> float:
    """Return the root in three digits, which keeps the record small."""
    return float(f"{math.sqrt(mean_square):.3g}")
