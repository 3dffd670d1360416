"""Reduces tensors to a digest, which sees any change, and to a few sums, which measure one."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from asrun.ablate.messages import StageDigest
from asrun.instrument.tensors import checksum, sampled

_SUMS = 32


def _own_part(tensor: Any) -> Any:
    """Return what this rank holds of a tensor, as a plain dense one."""
    tensor = getattr(tensor, "ds_tensor", tensor).detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def measure(tensors: Iterable[Any]) -> StageDigest:
    parts = [part for part in map(_own_part, tensors) if part.numel() and not part.is_meta]
    digest = hashlib.sha256(repr([(part.shape, part.dtype, checksum(part)) for part in parts]).encode())
    values = np.concatenate([np.zeros(0, "f4"), *sampled(parts)])
    digest.update(values.tobytes())
    finite = np.nan_to_num(values.astype("f8"), posinf=1e30, neginf=-1e30)
    sums = [float(finite[first::_SUMS].sum()) for first in range(_SUMS)]
    return StageDigest(digest.hexdigest()[:16], sums)
