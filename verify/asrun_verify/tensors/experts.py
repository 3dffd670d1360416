"""Places an adapter for a stack of experts in a base, whose files may hold each expert's matrices apart."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from asrun_verify.artifacts import lora
from asrun_verify.errors import Unobserved
from asrun_verify.tensors.adapter_parts import AdapterParts, Parts
from asrun_verify.tensors.module_merges import lora_matrices
from asrun_verify.tensors.names import Names, indices_of
from asrun_verify.tensors.source import TensorSource
from asrun_verify.tensors.updates import Factors, PlusProduct
from asrun_verify.tensors.views import item_of, stacked

Changes = dict[str, TensorSource]
"""What some of a base's tensors become, by their names."""


class ExpertUpdate:
    """LoRA on a parameter that `target_parameters` names. The adapter names only the module that holds it."""

    def __init__(self, adapter: AdapterParts, module: str, parts: Parts) -> None:
        self._adapter, self._module = adapter, module.replace(".base_layer", "")
        self._down, self._up = lora_matrices(parts)
        self._outputs, self._inputs = self._up.shape[0], self._down.width
        targets = lora.names_of(adapter.config.get("target_parameters")) or []
        parameters = {f"{self._module}.{target.rpartition('.')[2]}" for target in targets}
        self._targets = sorted(each for each in parameters if lora.matches(targets, each))

    def placements(self, base: Mapping[str, TensorSource], names: Names) -> Iterator[Changes]:
        """Yield the ways in which the update fits the base's tensors, the likeliest first."""
        for target in self._targets:
            rank = lora.for_module(
                self._adapter.config.get("rank_pattern"), target, self._adapter.config.get("r")
            )
            if type(rank) is not int or rank < 1 or self._down.shape[0] % rank:
                continue
            if self._adapter.initial(rank, 1.0, False):
                raise Unobserved("asrun cannot repeat PiSSA or OLoRA on a stack of experts")
            count = self._down.shape[0] // rank
            yield from self._in_one_tensor(base, names, target, count)
            yield from self._expert_by_expert(base, names, target, count)

    def _in_one_tensor(
        self, base: Mapping[str, TensorSource], names: Names, target: str, count: int
    ) -> Iterator[Changes]:
        for is_transposed in (False, True):
            matrix = (self._outputs, self._inputs)[:: -1 if is_transposed else 1]
            if count == 1 and (name := _named_alike(names, target, matrix)):
                yield {name: self._of_expert(base[name], target, 1, 0, is_transposed)}
            if name := _named_alike(names, target, (count, *matrix)):
                experts = [
                    self._of_expert(item_of(base[name], index), target, count, index, is_transposed)
                    for index in range(count)
                ]
                yield {name: stacked(name, experts)}

    def _expert_by_expert(
        self, base: Mapping[str, TensorSource], names: Names, target: str, count: int
    ) -> Iterator[Changes]:
        words = matrices_in(target)
        height, changes = self._outputs // len(words), {}
        for index in range(count):
            for place, word in enumerate(words):
                name = names.likeliest(f"{self._module}.{index}.{word}.weight", (height, self._inputs))
                if name is None or name in changes:
                    return
                rows = slice(place * height, (place + 1) * height)
                changes[name] = self._of_expert(base[name], target, count, index, False, rows)
        yield changes

    def _of_expert(
        self,
        base: TensorSource,
        target: str,
        count: int,
        index: int,
        is_transposed: bool,
        rows: slice = slice(None),
    ) -> TensorSource:
        factors = partial(self._factors, target, count, index, is_transposed, rows)
        return PlusProduct(base, factors, self._up.dtype)

    def _factors(self, target: str, count: int, index: int, is_transposed: bool, rows: slice) -> Factors:
        """Cut out one expert's factors. Its rows of A lie together, and its columns of B are interleaved."""
        rank, values = self._down.shape[0] // count, self._adapter.values
        left = values(self._up)[rows, index::count] * np.float32(self._adapter.scale(target, rank))
        factors = Factors(left, values(self._down)[index * rank : (index + 1) * rank])
        return factors.transposed() if is_transposed else factors


def _named_alike(names: Names, target: str, shape: tuple[int, ...]) -> str | None:
    """Find the tensor of this shape and layer that has the parameter's own name, under any module."""
    name = next(iter(names.same(target, shape)), None) or names.likeliest(target, shape)
    return name if name and name.rpartition(".")[2] == target.rpartition(".")[2] else None


def matrices_in(stack: str) -> list[str]:
    """Name the matrices of each expert in a stack: `gate_up_proj` has `gate_proj`, then `up_proj`."""
    *words, ending = stack.removesuffix(".weight").rpartition(".")[2].split("_")
    return [f"{word}_{ending}" for word in words] or [ending]


def is_of_the_same_layer(first: str, second: str) -> bool:
    """Tell whether the indices in one name begin with the other's, as an expert's do with its layer's."""
    return all(left == right for left, right in zip(indices_of(first), indices_of(second), strict=False))
