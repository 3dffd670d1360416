"""Lists the tensors of a model that a file can hold: its parameters, frozen or not, and its saved buffers."""

import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from asrun.instrument.checksums import dtype_name, elements_in
from asrun.instrument.shards import Piece, whole_piece
from asrun.instrument.tensors import plain_data_of
from asrun.probes.weights.state_dicts import was_loaded
from asrun_schema.probe_evidence.checksums import Kind, LiveTensor


@dataclass(slots=True, eq=False)
class Live:
    """One tensor of the live model, and the way to its present values."""

    row: LiveTensor
    """How it was when it was last looked at."""
    find: Callable[[], Any]
    """Gives the tensor, or None once it is gone."""
    shard: Piece | None = None
    taken: dict[str, int] = field(default_factory=dict)
    """Its latest checksums, by dtype."""

    def now(self) -> Piece | None:
        """Return what this rank holds of it, if that can be read, and bring `row` up to date."""
        data = None if self.shard else plain_data_of(self.find())
        if piece := self.shard or (None if data is None else whole_piece(data)):
            self.row.shape, self.row.dtype = list(piece.shape), dtype_name(piece.local())
        return piece

    @property
    def size(self) -> int:
        return math.prod(self.row.shape)

    def let_go(self) -> None:
        """Stop keeping the tensor alive. A merged model may outlive the one that trained."""
        tensor = None if self.shard else self.find()
        self.find, self.shard = _gone if tensor is None else weakref.ref(tensor), None


def _gone() -> None:
    """Stand in for the way to a tensor that cannot be reached."""


def live_tensors(model: Any, pieces: dict[str, Piece]) -> list[Live]:
    """List the model's tensors. `pieces` has this rank's part of each parameter that is held as floats."""
    found = {name: _of_piece(name, piece) for name, piece in pieces.items()}
    first_names: dict[int, str] = {}
    for name, tensor, module, table, key in _held(model):
        if (first := first_names.setdefault(id(tensor), name)) != name:
            if first in found:
                found[first].row.tied.append(name)
            continue
        if name not in found and tensor.numel() and not _is_flattened(tensor):
            kind: Kind = "parameter" if table is module._parameters else "buffer"
            # A module replaces its buffers as it runs, and a merge replaces quantised parameters.
            find = partial(table.get, key) if kind == "buffer" else weakref.ref(tensor)
            found[name] = Live(LiveTensor(name, list(tensor.shape), dtype_name(tensor), kind), find)
        if name in found:
            found[name].row.loaded = was_loaded(module)
    return list(found.values())


def outside_the_model(parameter: Any, label: str) -> Live:
    """Describe a parameter that an optimizer trains beside the model. It has no name, and is held weakly."""
    row = LiveTensor(label, list(parameter.shape), dtype_name(parameter), "outside")
    return Live(row, weakref.ref(parameter))


def _of_piece(name: str, piece: Piece) -> Live:
    row = LiveTensor(name, list(piece.shape), dtype_name(piece.local()))
    if piece.holders is None:
        return Live(row, partial(_itself, piece.parameter))
    row.part = [elements_in(piece), *piece.start]
    return Live(row, _gone, piece)


def _itself(tensor: Any) -> Any:
    return tensor


def _is_flattened(tensor: Any) -> bool:
    return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_is_flat_param")


def _held(model: Any) -> Iterator[tuple[str, Any, Any, dict[str, Any], str]]:
    """Yield each parameter and saved buffer under each of its names, with the module and table that hold it.

    It does not call `state_dict`, which runs the script's hooks, and gathers from other ranks under FSDP.
    """
    for path, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                if tensor is not None and key not in module._non_persistent_buffers_set:
                    yield f"{path}.{key}".lstrip("."), tensor, module, table, key
