"""Measures how far llama.cpp's quantiser moves a real model's weights, beside the limits that asrun allows.

    python benchmarks/quantisation.py libggml-base.so model-f16.gguf imatrix.gguf

The library is in llama.cpp's `lib` folder, and `llama-imatrix -m model-f16.gguf -f TEXT` writes the matrix.
It calls the quantiser's own function on some rows of every matrix that the importance matrix covers, with
that matrix and without. A row is cut to a whole number of blocks, so that every type can take it. The worst
block of a large model lies further out than that of these rows, which the limits must leave room for.
"""

import ctypes
import sys

import gguf
import numpy as np

from asrun_verify.tensors.gguf.distances import block_distances
from asrun_verify.tensors.gguf.limits import limits_of

NEED_IMPORTANCE = ("IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M")


def rounded_rows(library, kind, matrix, importance):
    """Return some rows after quantising, and before."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = 3 if kind.name.startswith(("IQ1", "IQ2", "IQ3")) else 16  # These search a grid, which is slow.
    width = matrix.shape[1] // block * block
    rows = np.ascontiguousarray(matrix[:: len(matrix) // count][:count, :width], "f4")
    weights = None if importance is None else np.ascontiguousarray(importance.ravel()[:width], "f4")
    packed = np.zeros(rows.size // block * block_bytes, "u1")
    pointer = None if weights is None else weights.ctypes.data
    library.ggml_quantize_chunk(kind, rows.ctypes.data, packed.ctypes.data, 0, count, width, pointer)
    return gguf.dequantize(packed, kind), rows.ravel()


def can_decode(kind):
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], "u1"), kind)
    except NotImplementedError:
        return False
    return True


def main(library_path, model_path, importance_path):
    library, pointer = ctypes.CDLL(library_path), ctypes.c_void_p
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, *[ctypes.c_int64] * 3, pointer]
    sums = {each.name: each.data for each in gguf.GGUFReader(importance_path).tensors}
    tensors = [each for each in gguf.GGUFReader(model_path).tensors if f"{each.name}.in_sum2" in sums]
    print("| Type | Importance matrix | Whole | Worst block | Worst element |\n|---|---|---|---|---|")
    for kind in (kind for kind in gguf.GGMLQuantizationType if limits_of(kind.name)):
        if not can_decode(kind):
            print(f"| {kind.name} | | the installed `gguf` cannot decode it | | |")
            continue
        for is_weighted in (True,) if kind.name in NEED_IMPORTANCE else (False, True):
            pairs = (
                rounded_rows(library, kind, each.data, sums[f"{each.name}.in_sum2"] if is_weighted else None)
                for each in tensors
            )
            found = block_distances(pairs, gguf.GGML_QUANT_SIZES[kind][0])
            limits = limits_of(kind.name, is_weighted)
            cells = (
                f"{getattr(found, k):.3f} of {getattr(limits, k):.3f}" for k in ("whole", "block", "element")
            )
            print(f"| {kind.name} | {'yes' if is_weighted else 'no'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
