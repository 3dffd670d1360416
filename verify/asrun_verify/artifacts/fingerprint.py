"""Identifies weights known by a sample of their content, whatever their files are called and however they are
cut.

A fingerprint maps each tensor's name to `[dtype, shape, sample]`. One that was read from files has a fourth
item, the sample that a model loaded in float16 would give: that cast rounds in its own way.
"""

import hashlib
import math
import re
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

from asrun_verify.errors import Unobserved, Unreadable
from asrun_verify.readers.tensors.safetensors import ITEM_BYTES, Tensor, read_header
from asrun_verify.storage.parsed_files import Files

Fingerprint = dict[str, list[Any]]
MOST_POSITIONS = 256
FEW_POSITIONS = 32
_STORED_AS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_FLOAT = re.compile(r"(torch\.)?b?f(loat)?(16|32|64)", re.IGNORECASE)
_HALF = re.compile(r"(torch\.)?f(loat)?16", re.IGNORECASE)
_READ_WHOLE = 1 << 20
_LARGEST_SPREAD = 1 << 16
_WINDOW = 1024
WINDOWED = "w"
"""Begins the sample of a `window`."""


def positions(numel: int) -> range:
    """Choose the elements of a tensor that are sampled.

    The stride is odd, so that it does not keep to one column of a matrix.
    """
    return range(0, numel, -(-numel // MOST_POSITIONS) | 1)


def few_positions(numel: int) -> range:
    """Return those of `positions` whose values are recorded, and not only their digest."""
    every = positions(numel)
    return every[:: -(-len(every) // FEW_POSITIONS)]


def sample(values: Sequence[float]) -> str:
    """Return the digest of the values rounded to bfloat16, so that a cast at load time does not change it."""
    import numpy as np

    with np.errstate(all="ignore"):
        floats = np.asarray(values, dtype="<f4") + np.float32(0)  # The sum turns −0 into 0.
    bits = floats.view("<u4").astype("<u8")
    rounded = np.where(np.isnan(floats), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return hashlib.sha256(rounded.astype("<u2").tobytes()).hexdigest()[:16]


def weight_files(files: Files) -> list[str]:
    """Return the safetensors at the top of a directory.

    An adapter counts only where there is no whole model.
    """
    paths = [path for path in files.tree.sizes if path.endswith(".safetensors") and "/" not in path]
    loaded = [path for path in paths if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", path)]
    return loaded or paths


def of_directory(files: Files) -> Fingerprint:
    """Take the fingerprint of a directory's safetensors, which is empty if it has none. Raises `Unobserved`
    when one cannot be read.
    """
    return {name: row for path in weight_files(files) for name, row in files.stream(path, of_file).items()}


def window(numel: int) -> range | None:
    """Return the one stretch of a large tensor that stands for it in a base model's fingerprint."""
    return range(numel // 2, numel // 2 + _WINDOW) if numel > _LARGEST_SPREAD else None


def has_spread_samples(known: Fingerprint) -> bool:
    """Tell whether a stored fingerprint sampled large tensors from end to end, as those of the first release
    did.
    """
    return any(
        is_sampled(row) and window(math.prod(row[1])) and row[2][0] != WINDOWED for row in known.values()
    )


def of_base(files: Files) -> Fingerprint:
    """Take a base model's fingerprint from one short range of each tensor, however large the model is and
    wherever it lies.
    """
    found: Fingerprint = {}
    for path in weight_files(files):
        tensors = files.stream(path, read_header)
        floats = [tensor for tensor in tensors if is_float(tensor)]
        try:
            parts = dict(
                zip((t.name for t in floats), files.tree.ranges(path, map(_range, floats)), strict=True)
            )
        except (Unreadable, OSError) as error:
            raise Unobserved(f"{path} cannot be read: {error}") from None
        for t in tensors:
            found[t.name] = [
                t.dtype,
                list(t.shape),
                *(_of_range(t, parts[t.name]) if t.name in parts else [""]),
            ]
    return found


def _range(tensor: Tensor) -> tuple[int, int]:
    part, width = window(math.prod(tensor.shape)), ITEM_BYTES[tensor.dtype]
    return (
        (tensor.start + part.start * width, tensor.start + part.stop * width)
        if part
        else (tensor.start, tensor.end)
    )


def _of_range(tensor: Tensor, data: bytes) -> list[str]:
    values, numel = _as_floats(data, tensor), math.prod(tensor.shape)
    if window(numel):
        return [WINDOWED + each for each in samples_of(values)]
    return samples_of(values[:: positions(numel).step])


def of_file(file: BinaryIO, size: int) -> Fingerprint:
    return {t.name: [t.dtype, list(t.shape), *_samples(file, t)] for t in read_header(file, size)}


def _samples(file: BinaryIO, tensor: Tensor) -> list[str]:
    return samples_of(values_of(file, tensor)) if is_float(tensor) else [""]


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype in _STORED_AS


def values_of(file: BinaryIO, tensor: Tensor) -> Any:
    """Return a floating-point tensor's values at `positions`, as an array."""
    return _as_floats(_picked(file, tensor), tensor)


def _as_floats(data: bytes, tensor: Tensor) -> Any:
    import numpy as np

    values: Any = np.frombuffer(data, _STORED_AS[tensor.dtype])
    return (values.astype("<u4") << 16).view("<f4") if tensor.dtype == "BF16" else values


def samples_of(values: Any) -> list[str]:
    """Digest the values as they are, and as a model that was loaded in float16 would have them."""
    import numpy as np

    with np.errstate(all="ignore"):
        return [sample(values), sample(values.astype("<f2"))]


def _picked(file: BinaryIO, tensor: Tensor) -> bytes:
    width = ITEM_BYTES[tensor.dtype]
    offsets = [tensor.offset(position) for position in positions(math.prod(tensor.shape))]
    if tensor.end - tensor.start <= _READ_WHOLE:
        file.seek(tensor.start)
        data = file.read(tensor.end - tensor.start)
        return b"".join(data[offset : offset + width] for offset in offsets)
    picked = []
    for offset in offsets:
        file.seek(tensor.start + offset)
        picked.append(file.read(width))
    return b"".join(picked)


class Likeness(NamedTuple):
    """Holds the names of the tensors that could be compared."""

    same: list[str]
    different: list[str]


def compare(first: Fingerprint, second: Fingerprint) -> Likeness:
    """Sort the tensors of two fingerprints into equal and different ones.

    Tensors that only one side has (a new head, a tied copy) and quantized ones are left out.
    """
    likeness = Likeness([], [])
    unprefixed = {name.partition(".")[2]: row for name, row in second.items()}
    for name, row in first.items():
        # A model with a head puts one more component before the names of the same model without one.
        other = second.get(name) or second.get(name.partition(".")[2]) or unprefixed.get(name)
        if other and is_sampled(row) and is_sampled(other) and _comparable(row, other):
            (likeness.same if _alike(row, other) else likeness.different).append(name)
    return likeness


def is_sampled(row: list[Any]) -> bool:
    """Tell whether a fingerprint has a tensor's sample. It has none for a quantized one, or one whose values
    were not available.
    """
    return bool(_FLOAT.fullmatch(row[0]) and row[2])


def _comparable(first: list[Any], second: list[Any]) -> bool:
    return list(first[1]) != list(second[1]) or (first[2][0] == WINDOWED) == (second[2][0] == WINDOWED)


def _alike(first: list[Any], second: list[Any]) -> bool:
    cast = any(_HALF.fullmatch(a[0]) and a[2] in b[3:] for a, b in ((first, second), (second, first)))
    return list(first[1]) == list(second[1]) and (first[2] == second[2] or cast)
