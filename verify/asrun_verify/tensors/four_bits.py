"""Recognises a merge into a base that was loaded in four bits, as some recipes for QLoRA make on purpose."""

import numpy as np

from asrun_verify.readers.tensors.elements import EPSILON
from asrun_verify.tensors.source import TensorSource

_BLOCK = 64
_NF4 = (
    *(-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0),
    *(0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1),
)
_FP4 = tuple(sign * size / 12 for sign in (-1, 1) for size in (0, 0.0625, 2, 3, 4, 6, 8, 12))
_NEARER = 0.3
"""The share of the quantiser's error that may remain, from its quantised scales and the merge's rounding."""


def went_through_four_bits(found: TensorSource, expected: TensorSource) -> bool:
    """Tell whether a matrix's first values are off by just what bitsandbytes' NF4 or FP4 does to the base."""
    count = min(found.size, 64 * _BLOCK) // _BLOCK * _BLOCK
    if len(found.shape) != 2 or not count or found.dtype not in EPSILON:
        return False
    block = expected.block(0, count)
    base = (block.values if block.base is None else block.base).reshape(-1, _BLOCK)
    error = (found.values(0, count) - block.values).reshape(base.shape)
    scales = np.abs(base).max(axis=1, keepdims=True) + 1e-30
    for levels in map(np.array, (_NF4, _FP4)):
        caused = levels[np.abs((base / scales)[..., None] - levels).argmin(axis=-1)] * scales - base
        if np.median(np.abs(error - caused)) < _NEARER * np.median(np.abs(caused)):
            return True
    return False
