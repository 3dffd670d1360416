"""Finds tensors that are several others joined: experts that were stacked, or matrices that were fused."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

from asrun_verify.readers.tensors.safetensors import ITEM_BYTES
from asrun_verify.storage.checksum import shifted
from asrun_verify.tensors.names import Indices, indices_of, is_in_order, pattern_of

_MOST_KINDS = 3
"""A fused tensor is looked for as up to this many kinds of part, such as q, k and v."""
_MOST_CANDIDATES = 16
"""Among more kinds of unmatched tensors in one layer, nothing is searched, and they stay unmatched."""


class Candidate(NamedTuple):
    """A tensor that nothing has matched yet."""

    name: str
    shape: tuple[int, ...]
    sums: dict[str, int]


class Join(NamedTuple):
    """A tensor whose bytes are those of its parts, one after another."""

    whole: str
    parts: list[str]
    is_in_order: bool
    """Whether the parts lie as their names say, and as those of the other layers do."""


def joins(wholes: list[Candidate], parts: list[Candidate]) -> list[Join]:
    """Find the wholes whose checksum is that of some parts in a row. The names only choose what is tried."""
    layers: dict[Indices, dict[str, list[Candidate]]] = defaultdict(lambda: defaultdict(list))
    for part in sorted(parts, key=lambda part: indices_of(part.name)):
        indices = indices_of(part.name)
        for layer in {indices, indices[:-1]}:
            layers[layer][pattern_of(part.name)].append(part)
    found = [
        (whole, kinds)
        for whole in wholes
        if (kinds := next(_that_make(whole, list(layers[indices_of(whole.name)].values())), None))
    ]
    ways = Counter((pattern_of(whole.name), _patterns(kinds)) for whole, kinds in found)
    count_of_ways = Counter(pattern for pattern, _ in ways)
    return [
        Join(
            whole.name,
            [part.name for part in _interleaved(kinds)],
            count_of_ways[pattern_of(whole.name)] == 1 and is_in_order(whole.name, _patterns(kinds)),
        )
        for whole, kinds in found
    ]


def _patterns(kinds: tuple[list[Candidate], ...]) -> tuple[str, ...]:
    return tuple(pattern_of(series[0].name) for series in kinds)


def _interleaved(kinds: tuple[list[Candidate], ...]) -> list[Candidate]:
    """List the first expert's parts, then the second's, and so on."""
    return [part for parts in zip(*kinds, strict=True) for part in parts]


def _that_make(whole: Candidate, kinds: list[list[Candidate]]) -> Iterator[tuple[list[Candidate], ...]]:
    """Yield the orders of these kinds of part that give the whole's checksum."""
    kinds = [series for series in kinds if all(_has_its_rows(whole, part) for part in series)]
    sizes = {id(series): sum(math.prod(part.shape) for part in series) for series in kinds}
    for count in range(1, _MOST_KINDS + 1) if len(kinds) <= _MOST_CANDIDATES else ():
        for chosen in permutations(kinds, count):
            is_its_size = sum(sizes[id(series)] for series in chosen) == math.prod(whole.shape)
            if is_its_size and len(set(map(len, chosen))) == 1 and _adds_up(whole, _interleaved(chosen)):
                yield chosen


def _has_its_rows(whole: Candidate, part: Candidate) -> bool:
    """Tell whether a part is smaller than the whole, and has the same axes after its first."""
    rest = part.shape[1:]
    is_smaller = 0 < len(part.shape) <= len(whole.shape) and math.prod(part.shape) < math.prod(whole.shape)
    return is_smaller and whole.shape[len(whole.shape) - len(rest) :] == rest


def _adds_up(whole: Candidate, parts: list[Candidate]) -> bool:
    for dtype, wanted in whole.sums.items():
        if dtype in ITEM_BYTES and all(dtype in part.sums for part in parts):
            checksum = offset = 0
            for part in parts:
                checksum ^= shifted(part.sums[dtype], offset)
                offset += math.prod(part.shape) * ITEM_BYTES[dtype]
            if checksum == wanted:
                return True
    return False
