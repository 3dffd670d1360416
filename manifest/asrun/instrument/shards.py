"""Finds the part of each parameter that this rank holds, under FSDP, ZeRO-3 or tensor parallelism.

Nothing here talks to another rank.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from asrun.instrument.tensors import is_whole

Array = np.ndarray[Any, Any]


class Piece(NamedTuple):
    """Describes the box of a parameter that this rank holds. One cut after flattening has a single axis."""

    parameter: Any
    """What the optimizer holds, and the gradient goes to."""
    shape: tuple[int, ...]
    local: Callable[[], Any]
    cut: tuple[int, ...]
    """The shape that was cut."""
    start: tuple[int, ...]
    size: tuple[int, ...]
    holders: int | None = 1
    """How many ranks hold this very box. None for all of them."""

    def locate(self, positions: range) -> tuple[Array, Array]:
        """Return which of the whole's flat positions lie here, and where they are in the local tensor."""
        inside = np.array(np.unravel_index(np.array(positions), self.cut)).T - self.start
        own = np.flatnonzero(((inside >= 0) & (inside < self.size)).all(axis=1))
        return own, np.asarray(np.ravel_multi_index(tuple(inside[own].T), self.size) if len(own) else own)


def is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor") and hasattr(tensor, "placements")


def pieces_of(model: Any) -> dict[str, Piece] | None:
    """Return this rank's piece of each parameter, or None if a trained one is held in an unknown way."""
    pieces = {
        name: piece for path, module in model.named_modules() for name, piece in _flattened(path, module)
    }
    for name, p in model.named_parameters():
        if hasattr(p, "_fsdp_flattened") or hasattr(p, "_is_flat_param"):
            continue
        if piece := _piece(p):
            pieces[name] = piece
        elif p.requires_grad:
            return None
    return {name: piece for name, piece in pieces.items() if math.prod(piece.shape)}


def whole_piece(tensor: Any) -> Piece:
    """Describe a tensor of which every rank holds all."""
    shape = tuple(tensor.shape) or (1,)
    return Piece(tensor, tuple(tensor.shape), lambda: tensor, shape, (0,) * len(shape), shape, None)


def _piece(p: Any) -> Piece | None:
    if is_whole(p):
        return whole_piece(p)
    if not p.is_floating_point() or p.element_size() < 2:
        return None
    if is_distributed(p):
        return _of_a_mesh(p)
    if hasattr(p, "ds_is_replaced_module"):
        return None if hasattr(p, "ds_id") else _of_autotp(p)
    if hasattr(p, "ds_id"):
        length, rank = p.ds_tensor.ds_numel, torch.distributed.get_rank(p.ds_process_group)
        piece = Piece(p, tuple(p.ds_shape), lambda: p.ds_tensor, (p.ds_numel,), (rank * length,), (length,))
        return piece if p.ds_tensor.numel() == length else None  # Not one that is swapped out to disk.
    return None


def _of_a_mesh(p: Any) -> Piece | None:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if not p.ndim or any(each.is_partial() for each in p.placements) or not is_whole(p._local_tensor):
        return None
    size, start = compute_local_shape_and_global_offset(p.shape, p.device_mesh, p.placements)
    shape, holders = tuple(p.shape), holders_of(p)
    return Piece(
        p, shape, lambda: p._local_tensor, shape, tuple(start) or (0,) * p.ndim, tuple(size), holders
    )


def holders_of(tensor: Any) -> int:
    """Count the ranks that hold the same local part of a distributed tensor."""
    cuts = (
        tensor.device_mesh.size(axis) for axis, how in enumerate(tensor.placements) if not how.is_replicate()
    )
    return int(torch.distributed.get_world_size() // math.prod(cuts))


def _of_autotp(p: Any) -> Piece | None:
    """Read the cut that DeepSpeed's tensor parallelism describes for its checkpoints.

    A fused matrix is cut in several places, and so has no one piece.
    """
    cut = getattr(p, "ds_autotp_universal_checkpoint_meta", None)
    if not cut or cut.get("sub_param_shape") or not cut.get("original_shape"):
        return None
    shape, axis, start = tuple(cut["original_shape"]), cut["partition_dim"], [0] * p.ndim
    if axis is not None:
        if not cut.get("partition_sizes"):
            return None
        start[axis] = sum(cut["partition_sizes"][: p.gather_params.__self__.tp_index])
    return Piece(p, shape, lambda: p, shape, tuple(start), tuple(p.shape))


def _flattened(path: str, module: Any) -> Iterator[tuple[str, Piece]]:
    """Yield a module's pieces under FSDP 1, which gives each rank a stretch of its joined parameters."""
    handle: Any = vars(module).get("_handle")
    flat: Any = getattr(handle, "flat_param", None)
    if flat is None or not flat.is_floating_point():
        return
    holders = torch.distributed.get_world_size() // (handle.world_size if handle.uses_sharded_strategy else 1)
    for index, (name, shape, info) in enumerate(
        zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True)
    ):
        at, length = (info.offset_in_shard, info.numel_in_shard) if info.in_shard else (0, 0)
        yield (
            f"{path}.{name}".lstrip("."),
            Piece(
                flat._params[index] if flat._params else flat,
                tuple(shape),
                lambda at=at, length=length: flat._local_shard[at : at + length],  # type: ignore[misc]
                (math.prod(shape),),
                (info.intra_param_start_idx or 0,),
                (length,),
                holders,
            ),
        )
