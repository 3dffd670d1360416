"""Presents a base model plus an adapter as the tensors that PEFT's merge gives, without reading them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from asrun_verify.artifacts.saved_models import plain_name
from asrun_verify.errors import Unobserved
from asrun_verify.tensors.adapter_parts import AdapterParts, Parts
from asrun_verify.tensors.difference import is_equal
from asrun_verify.tensors.experts import Changes, ExpertUpdate, is_of_the_same_layer
from asrun_verify.tensors.module_merges import merged_bias, merged_weights
from asrun_verify.tensors.names import Names, indices_of
from asrun_verify.tensors.source import TensorSource
from asrun_verify.tensors.updates import Replaced

Tensors = Mapping[str, TensorSource]
_HEADS = ("lm_head", "embed_out", "output", "decoder", "proj_out")
_FITS_NOTHING = "the base has no tensor that it fits"


@dataclass
class Expected:
    """The tensors that a step should write, under the names that its source has for them."""

    tensors: dict[str, TensorSource]
    before: dict[str, TensorSource | None] = field(default_factory=dict)
    """For each tensor that an adapter changes, the base's own, or None if the adapter brings it."""
    unknown: set[str] = field(default_factory=set)
    """The tensors that an adapter may change in a way that cannot be worked out."""
    gaps: list[str] = field(default_factory=list)
    """Why parts of the adapter are left out."""
    changes_shared_matrix: bool = False
    """Whether the adapter is merged into a matrix that the embedding and the output head share."""


def with_adapter(
    base: Tensors,
    adapter: Tensors,
    config: Mapping[str, Any],
    found: Tensors | None = None,
    is_tied: bool = False,
) -> Expected:
    """Work out base plus adapter. `config` is the adapter's, and `is_tied` the base's tie_word_embeddings.

    PEFT names a module as the loaded model does, and the files may call it otherwise. Given the merged model
    as `found`, its content chooses among the base's tensors that fit. Otherwise the likeliest name does.
    """
    return _Merge(base, AdapterParts(adapter, config), found or {}, is_tied).work_out()


class _Merge:
    def __init__(self, base: Tensors, adapter: AdapterParts, found: Tensors, is_tied: bool) -> None:
        self._base, self._adapter, self._found, self._is_tied = base, adapter, found, is_tied
        self._names = Names({name: tensor.shape for name, tensor in base.items()})
        self._modules = Names(dict.fromkeys(adapter.modules, ()))
        self._expected = Expected(dict(base))
        self._placed: dict[str, str] = {}
        """The name in the result for each of the adapter's tensors that has been given one."""
        self._whole: dict[str, TensorSource] = {}

    def work_out(self) -> Expected:
        expected = self._expected
        if reason := self._adapter.unsupported():
            expected.gaps.append(reason)
            expected.unknown.update(self._base)
            return expected
        for name, tensor in self._adapter.whole.items():
            self._put_whole(plain_name(name), tensor)
        heads = {module: self._embedding(f"{plain_name(module)}.weight") for module in self._adapter.modules}
        for module, parts in sorted(self._adapter.modules.items(), key=lambda each: bool(heads[each[0]])):
            try:
                if embedding := heads[module]:
                    self._merge_tied_head(module, parts, embedding)
                else:
                    self._merge(module, parts)
            except Unobserved as reason:
                self._give_up(module, str(reason))
        return expected

    def _own_name(self, name: str) -> str | None:
        """Find the base's tensor that has this very name, apart from wrappers and a prefix."""
        if name in self._placed:
            return self._placed[name]
        same = self._names.same(name)
        return min(same, key=lambda each: abs(len(plain_name(each)) - len(name)), default=None)

    def _embedding(self, name: str) -> str | None:
        """Return the base's embedding, if this names an output head that is tied to it, and so not stored."""
        is_a_head = name.endswith(".weight") and name.split(".")[-2] in _HEADS and not indices_of(name)
        if not (self._is_tied and is_a_head) or self._names.same(name):
            return None
        matrices = [each for each in self._names.in_layer(name) if len(self._base[each].shape) == 2]
        return max(matrices, key=lambda each: self._base[each].size, default=None)

    def _put_whole(self, name: str, tensor: TensorSource) -> None:
        own = self._own_name(name) or self._place_of_whole(name, tensor) or name
        base = self._base.get(own) or self._base.get(self._embedding(name) or "")
        is_comparable = base is not None and base.shape == tensor.shape and len(tensor.shape) > 0
        self._placed[name], self._whole[own] = own, tensor
        self._change({own: Replaced(base, tensor) if base and is_comparable else tensor})

    def _place_of_whole(self, name: str, tensor: TensorSource) -> str | None:
        """Find the tensor that a whole one replaces under another name. A new head replaces none."""
        fitting = [
            each for each in self._names.in_layer(name) if self._base[each].shape[1:] == tensor.shape[1:]
        ]
        candidates = [{each: tensor} for each in _ending_alike(name, fitting)]
        return next(iter(self._chosen(candidates)), None)

    def _merge(self, module: str, parts: Parts) -> None:
        if not (changes := self._chosen(self._placements(module, parts))):
            raise Unobserved(_FITS_NOTHING)
        for name in list(changes):
            own_bias = name.removesuffix("weight") + "bias"
            if bias := merged_bias(self._adapter, module, parts, self._expected.tensors.get(own_bias)):
                changes[own_bias] = bias
        self._change(changes)
        if (
            self._is_tied
            and "lora_embedding_A" in parts
            and not self._adapter.config.get("ensure_weight_tying")
        ):
            self._expected.changes_shared_matrix |= self._has_no_head_of_its_own(next(iter(changes)))

    def _has_no_head_of_its_own(self, embedding: str) -> bool:
        """Tell whether the merged model's output head must be this embedding, as its largest matrix."""
        size = self._expected.tensors[embedding].size
        return sum(each.size >= size for name, each in self._found.items() if not indices_of(name)) == 1

    def _placements(self, module: str, parts: Parts) -> list[Changes]:
        """List the ways in which a module's change fits the base, the likeliest first."""
        path = plain_name(module)
        if own := self._own_name(f"{path}.weight") or self._own_name(f"{path}.in_proj_weight"):
            return self._into(own, module)
        if self._adapter.config.get("target_parameters"):
            update = ExpertUpdate(self._adapter, module, parts)
            if stacks := list(update.placements(self._expected.tensors, self._names)):
                return stacks
        names = self._under_other_names(module)
        others = (other for other in self._modules.in_layer(module) if other != module)
        taken = {self._likeliest(other) for other in others} - set(names[:1]) if len(names) > 1 else set()
        return [changes for name in names if name not in taken for changes in self._into(name, module)]

    def _into(self, name: str, module: str) -> list[Changes]:
        parts, weight = self._adapter.modules[module], self._expected.tensors[name]
        return [{name: each} for each in merged_weights(self._adapter, module, parts, weight)]

    def _under_other_names(self, module: str) -> list[str]:
        """List the tensors of a module's layer that it fits and may be a new name of."""
        weight = f"{plain_name(module)}.weight"
        fitting = [name for name in self._names.in_layer(weight) if self._into(name, module)]
        return _ending_alike(weight, fitting)

    def _likeliest(self, module: str) -> str | None:
        with suppress(Unobserved):
            own = self._own_name(f"{plain_name(module)}.weight")
            return own or next(iter(self._under_other_names(module)), None)
        return None

    def _merge_tied_head(self, module: str, parts: Parts, embedding: str) -> None:
        """Merge the adapter of a tied head: into its own matrix if one was saved, or into the embedding."""
        weight, expected = f"{plain_name(module)}.weight", self._expected
        shared, own = expected.tensors[embedding], expected.tensors.get(weight, self._base[embedding])
        name, starts = weight, [own, shared]
        if self._found and not Names(dict.fromkeys(self._found, ())).same(weight):
            name, starts = embedding, [shared]
            # PEFT saves the matrix under an adapted head, which here is only a copy of the embedding.
            if weight in expected.tensors and is_equal(
                own, self._whole.get(embedding, self._base[embedding])
            ):
                del expected.tensors[weight], expected.before[weight]
            is_one_adapter = (
                self._adapter.config.get("ensure_weight_tying") or "trainable_tokens_delta" in parts
            )
            if is_one_adapter and embedding in expected.before:
                return
            expected.changes_shared_matrix = True
        merged = (each for start in starts for each in merged_weights(self._adapter, module, parts, start))
        if not (changes := self._chosen([{name: each} for each in merged])):
            raise Unobserved(_FITS_NOTHING)
        self._change(changes)

    def _chosen(self, candidates: list[Changes]) -> Changes:
        """Choose the first of the changes that the merged model holds, or else the first."""
        for changes in candidates if len(candidates) > 1 else ():
            name, tensor = next(iter(changes.items()))
            with suppress(Unobserved):
                if name in self._found and is_equal(self._found[name], tensor):
                    return changes
        return candidates[0] if candidates else {}

    def _change(self, changes: Changes) -> None:
        self._expected.tensors.update(changes)
        self._expected.before.update({name: self._base.get(name) for name in changes})

    def _give_up(self, module: str, reason: str) -> None:
        """Leave a module out, and mark every tensor that its merge may have changed."""
        weight, expected = f"{plain_name(module)}.weight", self._expected
        if own := self._own_name(weight):
            expected.unknown |= {own, own.removesuffix("weight") + "bias"}
        else:
            expected.unknown.update(name for name in self._base if is_of_the_same_layer(name, weight))
        if not any(gap.endswith(reason) for gap in expected.gaps):
            expected.gaps.append(f"{module} is left out: {reason}")


def _ending_alike(name: str, others: list[str]) -> list[str]:
    """Keep the names that end as this one does. If none does, any tensor of its layer may be the one."""
    alike = [each for each in others if each.split(".")[-2:] == name.split(".")[-2:]]
    return alike or (others if indices_of(name) else [])
