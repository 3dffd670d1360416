"""Finds what each tensor of a GGUF file was made from.

llama.cpp's name for a tensor says where to look first, and the values decide. Only some rows are read here:
enough to choose among the layouts, one of which is then compared in every element.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from asrun_schema.probe_evidence.exports import Match
from asrun_verify.artifacts.gguf_files import GgufModel
from asrun_verify.errors import Unobserved
from asrun_verify.readers.tensors.elements import Values
from asrun_verify.tensors.difference import is_equal
from asrun_verify.tensors.gguf.layouts import Layout, Wanted, fused, layouts_of
from asrun_verify.tensors.gguf.limits import limits_of
from asrun_verify.tensors.gguf.originals import Original, as_converted, layer_in, names_in_gguf
from asrun_verify.tensors.gguf.stored import GgufSource, tensors_of_gguf
from asrun_verify.tensors.names import Names, pattern_of
from asrun_verify.tensors.source import TensorSource

_SAMPLED_ROWS, _SAMPLED_ELEMENTS = 13, 1 << 14
_UNRELATED = 1.5
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_FUSED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up"), "up": ("gate", "up")}
"""The parts of a fused tensor in their order, by the words in llama.cpp's names."""


class Found(NamedTuple):
    """What a tensor of the file was made from."""

    match: Match
    sources: tuple[str, ...] = ()
    layout: Layout | None = None
    distance: float = _UNRELATED
    """That of the sampled rows, relative to their norm."""
    is_blank: bool = False
    """Whether those rows of the source are all zero, so that any layout would fit."""


class Matching:
    """The tensors of one GGUF file, each with its counterpart in another model."""

    def __init__(self, model: GgufModel, original: Original, is_a_relative: bool = False) -> None:
        """`is_a_relative` says that the other model is only near the file's source, as its base is."""
        self.tensors, self.theirs = tensors_of_gguf(model), as_converted(original)
        self._model, self._original, self._is_a_relative = model, original, is_a_relative
        self._names = {name: name for name in self.theirs}
        if not original.is_gguf:
            self._names = names_in_gguf(self.theirs, model.architecture, original.layers)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._by_layer: dict[int | None, list[str]] = defaultdict(list)
        for name in self.theirs:
            self._by_layer[layer_in(name)].append(name)
            if name in self._names:
                self._by_name[self._names[name]].append(name)
        self._used: dict[str, dict[tuple[int, int], int]] = defaultdict(dict)
        """For each of their tensors, the number of its elements in each part that was found."""
        self.found: dict[str, Found] = {}
        for name in sorted(self.tensors, key=lambda name: name not in self._by_name):
            self._add(name, self._find(self.tensors[name]))
        self._mark_swaps()

    def _add(self, name: str, found: Found) -> None:
        self.found[name] = found
        for source in found.sources:
            if found.layout and "split" in found.layout.changes:
                self._used[source][found.layout.part] = self.tensors[name].size
            else:
                self._used[source][0, 0] = self.theirs[source].size

    def _is_used_up(self, name: str) -> bool:
        return sum(self._used.get(name, {}).values()) >= self.theirs[name].size

    def _find(self, tensor: GgufSource) -> Found:
        named = self._by_name.get(tensor.name, [])
        if self._original.is_gguf:  # A quantiser changes no name and no shape.
            if named and self.theirs[tensor.name].shape == tensor.shape:
                return Found("compared", (tensor.name,), Layout(self.theirs[tensor.name]), 0.0)
            return Found("misshapen", (tensor.name,)) if named else Found("unmatched")
        if tensor.name == _HEAD and not named:
            named = self._by_name.get(_EMBEDDING, [])
        try:
            sample = _sample(tensor, tensor)
        except Unobserved:
            return Found("undecoded", tuple(named))
        by_name = self._best(tensor, sample, [*self._layouts(tensor, named), *self._fusions(tensor)])
        if by_name and by_name.distance <= self._near(tensor):
            return by_name
        others = self._others(tensor, named, with_used=by_name is not None)
        by_content = self._best(tensor, sample, self._layouts(tensor, others))
        if by_content and by_content.distance <= self._near(tensor, is_unnamed=True):
            if by_name and by_name.layout and "split" not in by_name.layout.changes:
                return by_name if by_content.is_blank else by_name._replace(match="misplaced")
            return by_content
        return by_name or (Found("misshapen", tuple(named)) if named else Found("unmatched"))

    def _near(self, tensor: GgufSource, is_unnamed: bool = False) -> float:
        """Return the distance within which sampled rows are taken to come from the same tensor."""
        if limits := limits_of(tensor.dtype):
            return max(0.3, min(1.5 * limits.usual, 0.95))
        return 0.01 if is_unnamed and len(tensor.shape) < 2 and not self._is_a_relative else 0.3

    def _others(self, tensor: GgufSource, named: list[str], with_used: bool) -> list[str]:
        """List the other tensors that this one may come from: those of its layer, and its like elsewhere."""
        near = self._by_layer[layer_in(tensor.name)] if "blk." in tensor.name else self.theirs
        shapes = {
            name: self.theirs[name].shape
            for name in near
            if name not in named and (with_used or not self._is_used_up(name))
            if "blk." in tensor.name or self.theirs[name].size in (tensor.size, 2 * tensor.size)
        }
        roles = set(map(pattern_of, named))
        in_other_layers = (
            name for name in self.theirs if roles and pattern_of(name) in roles and name not in named
        )
        return [*Names(shapes).ranked(tensor.name), *in_other_layers]

    def _wanted(self, tensor: GgufSource) -> Wanted:
        config, model = self._original.config, self._model
        heads, width = model.setting("attention.head_count"), model.setting("embedding_length")
        heads = heads if type(heads) is int and heads > 0 else 1
        sizes = [config.get("head_dim"), model.setting("attention.key_length")]
        sizes.append(width // heads if type(width) is int and not any(sizes) else None)
        if not any(sizes):  # An adapter's file does not say, and its base may not be at hand.
            sizes = list(range(4, 513, 4)) if tensor.name.endswith("lora_b") else []
        tokens = None
        if tensor.name in (_EMBEDDING, _HEAD, "output.bias"):
            tokens = 0 if self._is_a_relative else self._original.tokens or 1 << 62
        return Wanted(tensor.shape, list({size: 0 for size in sizes if type(size) is int}), heads, tokens)

    def _layouts(self, tensor: GgufSource, names: list[str]) -> Iterator[tuple[tuple[str, ...], Layout]]:
        wanted = self._wanted(tensor)
        return (((name,), layout) for name in names for layout in layouts_of(self.theirs[name], wanted))

    def _fusions(self, tensor: GgufSource) -> Iterator[tuple[tuple[str, ...], Layout]]:
        """Yield the layouts that join several tensors, which are found by the names that they have alone."""
        for word, parts in _FUSED.items():
            apart = [re.sub(rf"(?<=attn_|.ffn_){word}(?=[._])", part, tensor.name) for part in parts]
            if apart[0] != apart[1] and all(map(self._by_name.get, apart)):
                names = tuple(self._by_name[each][0] for each in apart)
                for layout in fused([self.theirs[name] for name in names], Wanted(tensor.shape)):
                    yield names, layout

    def _best(
        self, tensor: GgufSource, sample: Values, layouts: Iterable[tuple[tuple[str, ...], Layout]]
    ) -> Found | None:
        """Choose the layout that is nearest to the sampled rows. A matrix takes the first that is near."""
        best = None
        for sources, layout in layouts:
            try:
                theirs = _sample(layout.values, tensor)
            except Unobserved:
                continue
            found = Found("compared", sources, layout, _distance(sample, theirs), not theirs.any())
            if best is None or found.distance < best.distance:
                best = found
            if best.distance <= (self._near(tensor) if len(tensor.shape) > 1 else 0):
                break
        return best

    def _mark_swaps(self) -> None:
        """Mark the matrices that were found by their content alone, and lie where they do not belong."""
        pairs = [
            (found.sources[0], name)
            for name, found in self.found.items()
            if found.layout and len(self.tensors[name].shape) > 1 and name != _HEAD
            if not {"split", "fused"} & {*found.layout.changes} and not self._original.is_gguf
        ]
        names = Names({source: self.theirs[source].shape for source, _ in pairs})
        swapped = [name for source, name in names.misplaced(pairs) if self._names.get(source) != name]
        for name in [*swapped, *filter(self._is_the_wrong_part, self.found)]:
            self.found[name] = self.found[name]._replace(match="misplaced")

    def _is_the_wrong_part(self, name: str) -> bool:
        """Tell whether the first part of `gate_up` or `qkv` is stored as a later one, or the reverse."""
        found = self.found[name]
        if not (found.layout and "split" in found.layout.changes) or found.is_blank:
            return False
        is_first = bool(re.search(r"(ffn_gate|attn_q)[._]", name))
        return bool(re.search("gate_up|qkv", found.sources[0])) and is_first != (found.layout.part[1] == 0)

    def absent(self) -> list[str]:
        """List their tensors that the file does not hold in full, apart from a head that is the embedding."""
        return [name for name in self.theirs if not self._is_used_up(name) and not self._is_tied(name)]

    def _is_tied(self, name: str) -> bool:
        if not (self._names.get(name) == _HEAD or name.endswith("lm_head.weight")) or _HEAD in self.tensors:
            return False
        embedding = self.found.get(_EMBEDDING, Found("unmatched")).sources
        return any(is_equal(self.theirs[name], self.theirs[each]) for each in embedding)

    def lost(self) -> list[str]:
        """List the absent tensors that belong in the file, by llama.cpp's name where that is known.

        One belongs there if llama.cpp has a name for it, or if the file has its like from other layers. A
        tensor of the file that has no known source may stand for those of its layer.
        """
        strays = [name for name, found in self.found.items() if not found.layout]
        open_layers = {layer_in(name) for name in strays if not self.found[name].sources}
        roles = {pattern_of(name) for name in self._used}
        layers = self._original.layers if self._model.kind == "model" else 1 << 62
        return [
            name
            for name in self.absent()
            if self._original.is_gguf
            or (name in self._names and self._names[name] not in self.tensors)
            or (pattern_of(name) in roles and (layer_in(name) or 0) < layers)
            if self._original.is_gguf or layer_in(name) not in open_layers
        ]

    def name_in_gguf(self, name: str) -> str:
        return self._names.get(name, name)


def _sample(tensor: TensorSource, like: TensorSource) -> Values:
    """Read some rows from all over a tensor, with the row length of `like`. A small one is read whole."""
    if like.size <= _SAMPLED_ELEMENTS or like.width == 1:
        return tensor.values(0, like.size).reshape(-1, like.width if like.width > 1 else like.size)
    # Steps of the golden ratio fall into step with no size of a head.
    rows = np.unique((np.arange(1, _SAMPLED_ROWS + 1) * 0.618034 % 1 * like.height).astype(int))
    return np.stack([tensor.values(row * like.width, (row + 1) * like.width) for row in rows.tolist()])


def _distance(found: Values, expected: Values) -> float:
    """Return the mean relative distance of the rows. A damaged row counts no more than an unrelated one."""
    with np.errstate(all="ignore"):
        each = np.linalg.norm(found - expected, axis=1) / (np.linalg.norm(expected, axis=1) + 1e-30)
    return float(np.fmin(each, _UNRELATED).mean())
