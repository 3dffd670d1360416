"""Takes a tensor's checksum where the tensor lies, a small piece at a time, and with no other rank."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from asrun.instrument.shards import Piece
from asrun_verify.storage.checksum import PERIODS, WORD, Checksum

_SPELLINGS = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "complex64": "C64",
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_CASTS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_NARROWER = {"F64": ("F32", "BF16", "F16"), "F32": ("BF16", "F16"), "BF16": ("F16",), "F16": ("BF16",)}
_ON_THE_HOST, _ON_A_DEVICE = 1 << 18, 1 << 22
"""The elements of one piece. The host is fastest within its cache, and a device with few calls."""


def dtype_name(tensor: Any) -> str:
    """Spell a tensor's dtype as safetensors does."""
    name = str(tensor.dtype).removeprefix("torch.")
    return _SPELLINGS.get(name, name)


def casts_of(dtype: str) -> tuple[str, ...]:
    """List a dtype and those that a save may round it to. The verifier undoes a cast to a wider one."""
    return dtype, *_NARROWER.get(dtype, ())


@torch.no_grad()  # type: ignore[untyped-decorator]
def checksums(piece: Piece, dtypes: Iterable[str]) -> dict[str, int]:
    """Return what this rank's piece adds to the checksum of the whole tensor, when cast to each dtype."""
    local, found = piece.local().detach(), {dtype: Checksum() for dtype in dtypes}
    own, at_once = dtype_name(local), _ON_THE_HOST if local.is_cpu else _ON_A_DEVICE
    if len(piece.cut) == 1:  # An engine pads the last rank's part.
        local = local.reshape(-1)[: elements_in(piece)]
    for first, values in _runs(local, piece.cut, piece.start, at_once) if local.numel() else ():
        for dtype, checksum in found.items():
            cast = values if dtype == own else values.to(_CASTS[dtype])
            add = _add_on_the_host if cast.is_cpu else add_on_the_device
            add(checksum, cast.view(torch.uint8), first * cast.element_size())
    return {dtype: checksum.value for dtype, checksum in found.items()}


def elements_in(piece: Piece) -> int:
    """Count the elements of the whole tensor that lie in this piece."""
    edges = zip(piece.size, piece.cut, piece.start, strict=True)
    return math.prod(max(0, min(size, length - start)) for size, length, start in edges)


def _runs(local: Any, cut: Sequence[int], start: Sequence[int], at_once: int) -> Iterator[tuple[int, Any]]:
    """Yield flat runs of the whole tensor with the place of each. What other ranks hold is zeros in them."""
    row = math.prod(cut[1:])
    if row > at_once:
        for index in range(len(local)):
            for first, values in _runs(local[index], cut[1:], start[1:], at_once):
                yield (start[0] + index) * row + first, values
        return
    margins = [
        margin
        for axis in range(len(cut) - 1, 0, -1)
        for margin in (start[axis], cut[axis] - start[axis] - local.shape[axis])
    ]
    for index in range(0, len(local), at_once // row):
        rows = local[index : index + at_once // row]
        flat = (pad(rows, margins) if any(margins) else rows).reshape(-1)
        yield (
            (start[0] + index) * row,
            flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format),
        )


def _add_on_the_host(checksum: Checksum, data: Any, offset: int) -> None:
    """Add bytes without `Tensor.numpy`, which would forbid resizing their storage from then on."""
    checksum.add(np.from_dlpack(data).data, offset)


def add_on_the_device(checksum: Checksum, data: Any, offset: int) -> None:
    """Fold bytes where they lie, so that only the folds, of 17 KB each, are copied to the host."""
    before = offset % WORD
    for index, period in enumerate(PERIODS):
        padded = data.new_zeros(-(-(before + len(data)) // (WORD * period)) * WORD * period)
        padded[before : before + len(data)] = data
        rows = padded.view(torch.int64).reshape(-1, period)
        while (half := len(rows) // 2) > 0:
            rows[:half].bitwise_xor_(rows[-half:])
            rows = rows[:-half]
        checksum.add_folded(index, rows[0].cpu().numpy().view("<u8"), offset // WORD)
