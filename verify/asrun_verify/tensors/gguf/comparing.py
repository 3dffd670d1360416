"""Compares one GGUF file with its source and with that source's base, and returns the evidence."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from asrun_schema.probe_evidence.exports import ConvertedFile, ConvertedTensor, Distances
from asrun_verify.artifacts.gguf_files import GgufModel
from asrun_verify.errors import Unobserved
from asrun_verify.readers.tensors.elements import is_numeric
from asrun_verify.tensors.gguf.distances import block_distances, distances_of, update_in
from asrun_verify.tensors.gguf.matching import Found, Matching
from asrun_verify.tensors.gguf.originals import Original
from asrun_verify.tensors.gguf.stored import GgufSource

_THREADS = min(8, os.cpu_count() or 1)
_MERGE_ROUNDING = 2.0**-7
"""How far a merge in bfloat16 may move a value, over the largest in its row."""


def compared(model: GgufModel, sources: list[Original], base: Original | None = None) -> ConvertedFile:
    """Compare a file with the nearest of the models that it may have been made from."""
    source, matching = min(
        ((each, Matching(model, each)) for each in sources),
        key=lambda pair: sum(found.distance for found in pair[1].found.values()),
    )
    of_base = Matching(model, base, is_a_relative=True).found if base else {}

    def measured(name: str) -> ConvertedTensor:
        return _measured(matching.tensors[name], matching.found[name], of_base.get(name), source)

    with ThreadPoolExecutor(_THREADS if source.is_gguf else 1) as pool:
        tensors = list(pool.map(measured, matching.tensors))
    lost = matching.lost()
    return ConvertedFile(
        model.path,
        source.name,
        model.architecture,
        tensors,
        lost=[matching.name_in_gguf(name) for name in lost],
        left_out=sorted({*matching.absent()} - {*lost}),
        other_rows=_other_rows(matching),
        is_loadable=model.kind == "adapter" or model.setting("attention.head_count") is not None,
        has_importance_matrix=any(key.startswith("quantize.imatrix.") for key in model.values),
        base="compared" if base else "none",
    )


def _measured(tensor: GgufSource, found: Found, of_base: Found | None, source: Original) -> ConvertedTensor:
    if not found.layout:
        return ConvertedTensor(tensor.name, tensor.dtype, found.match)
    expected, changes = found.layout.values, None if found.is_blank else list(found.layout.changes)
    try:
        if tensor.is_copy_of(expected):
            return ConvertedTensor(tensor.name, tensor.dtype, "copied")
        distances, update = distances_of(tensor, expected), None
        if source.is_computed and distances.wrong and not distances.broken:
            distances = Distances() if distances.element <= _MERGE_ROUNDING else distances
        if of_base and of_base.layout:
            update = update_in(tensor, expected, of_base.layout.values)
    except Unobserved:
        return ConvertedTensor(tensor.name, tensor.dtype, "undecoded")
    return ConvertedTensor(tensor.name, tensor.dtype, found.match, changes, distances, update)


def _other_rows(matching: Matching) -> dict[str, Distances]:
    """Measure, for each type, what two rows of its largest matrix would show if they were swapped."""
    measured: dict[str, Distances] = {}
    for tensor in sorted(matching.tensors.values(), key=lambda each: -each.size):
        layout = matching.found[tensor.name].layout
        if layout and not is_numeric(tensor.dtype) and tensor.dtype not in measured and tensor.height > 1:
            with suppress(Unobserved):
                ours, theirs = (
                    [
                        each.values(row * tensor.width, (row + 1) * tensor.width)
                        for row in (0, tensor.height // 2)
                    ]
                    for each in (tensor, layout.values)
                )
                swapped = np.concatenate(ours[::-1]), np.concatenate(theirs)
                worst = block_distances([swapped], tensor.block_size)
                measured[tensor.dtype] = Distances(0.0, worst.block, worst.element)
    return measured
