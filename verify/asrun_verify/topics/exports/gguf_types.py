"""Checks that a GGUF file's tensors have the types that its command names."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_verify.artifacts import lora
from asrun_verify.artifacts.gguf_files import GgufModel
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached
from asrun_verify.readers.tensors.gguf import GgufTensor, known_types
from asrun_verify.topics.exports.gguf_models import cited_models
from asrun_verify.values.wording import listed

QUANTIZATION = re.compile(r"b?f16|f32|[it]?q\d(_[a-z0-9]+){1,2}|mxfp4(_moe)?|nvfp4", re.IGNORECASE)
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_ALL_KINDS = ("model", "adapter", "projector")
_FALLBACKS = {"Q2_K": ("Q4_0", "IQ4_NL"), "Q3_K": ("Q4_0", "IQ4_NL"), "Q4_K": ("Q5_0",), "Q5_K": ("Q5_1",)}
_FALLBACKS |= {"Q6_K": ("Q8_0",), "TQ1_0": ("Q4_0",), "TQ2_0": ("Q4_0",)}
"""What the quantiser takes for rows that do not divide into a type's blocks. For `IQ` types it is IQ4_NL."""


def _main_type(mix: str) -> str:
    """Return the type after which a mix is named. Of the `IQ` mixes, only the number of bits is certain."""
    return mix[:3] if mix.startswith("IQ") else re.sub(r"(?<=_K)_.*|_MOE$", "", mix)


def _can_take(tensor: GgufTensor, wanted: str) -> tuple[str, ...]:
    """List the types that stand for the wanted one in a tensor. There are none if no type fits its rows."""
    blocks = [kind.block for kind in known_types().values() if kind.name.startswith(wanted)]
    if tensor.shape[-1] % max(blocks, default=1) == 0:
        return (wanted,)
    fallbacks = ("IQ4_NL",) if wanted.startswith("IQ") else _FALLBACKS.get(wanted, ())
    return fallbacks if tensor.shape[-1] % 32 == 0 else ()


def _stated_mix(model: GgufModel) -> str | None:
    import gguf

    names = {each.value: each.name.partition("_")[2] for each in gguf.LlamaFileType}
    number = model.values.get("general.file_type")
    return (names.get(number) or None) if type(number) is int else None


def _is_named(name: str, patterns: Iterable[str]) -> bool:
    """Tell whether `--tensor-type` selects a tensor. It takes regular expressions for a part of the name."""
    return any(
        name == each if each in (EMBEDDING, HEAD) else lora.matches(f".*(?:{each}).*", name)
        for each in patterns
    )


class Matrices(NamedTuple):
    """A file's matrices, by name, and the mix that its header states."""

    tensors: dict[str, GgufTensor]
    stated: str | None = None

    def __str__(self) -> str:
        types = Counter(tensor.type.name for tensor in self.tensors.values())
        return listed(
            f"{n:,} {'matrix' if n == 1 else 'matrices'} in {kind}" for kind, n in types.most_common()
        )

    def left_in_another_type(self, configured: Any) -> "Matrices":
        other = known_types()[0 if str(configured).upper() == "F16" else 1]
        return self._replace(tensors={name: each._replace(type=other) for name, each in self.tensors.items()})


def _matrices(model: GgufModel) -> dict[str, GgufTensor]:
    return {name: entry.tensor for name, entry in model.tensors.items() if len(entry.tensor.shape) > 1}


class GgufQuantization(Check[list[Matrices]], frozen=True):
    """A file's header states the configured mix, if any, and at least a quarter of its layers' weights have
    that mix's type. A mix such as Q4_K_M gives some matrices a finer one. Rows that do not divide into the
    type's blocks count with the type that the quantiser falls back on."""

    id = "gguf_quantization"
    rules_out = "A file that was left in 16 bits, or quantised to another type or mix than its command says."
    cannot_see = "Which matrices a mix gives a finer type."
    next_step = "Quantise again, and check which argument the tool takes the type from."

    apart_from: tuple[str, ...] = ()
    """The tensors for which the command names types of their own."""

    def gather(self, sources: Sources) -> list[Matrices]:
        mix, found = str(sources.request).upper(), []
        for model in cited_models(sources, _ALL_KINDS):
            tensors = {
                name: tensor
                for name, tensor in _matrices(model).items()
                if _can_take(tensor, _main_type(mix)) and not _is_named(name, self.apart_from)
                if not mix.endswith("_MOE") or len(tensor.shape) > 2
            }
            in_layers = {name: tensor for name, tensor in tensors.items() if "blk." in name}
            found += [Matrices(in_layers or tensors, _stated_mix(model))] if tensors else []
        if not found:
            raise NeverReached(f"no matrix has rows that {mix} can store")
        return found

    def judge(self, request: Any, evidence: list[Matrices]) -> Outcome:
        mix = str(request).upper()

        def has_mix(file: Matrices) -> bool:
            sizes = Counter[bool]()
            for each in file.tensors.values():
                sizes[each.type.name.startswith(_can_take(each, _main_type(mix)))] += math.prod(each.shape)
            # The quantiser has short names for the medium mixes. Other tools add mixes such as Q4_K_XL.
            is_stated = file.stated in (None, mix, f"{mix}_M") or (
                mix.endswith(("_XL", "_K_L")) and mix != "Q3_K_L" and _main_type(file.stated or "") == mix[:4]
            )
            return is_stated and sizes[True] >= sizes.total() / 4

        best = max(evidence, key=has_mix)
        stated = f"{best.stated}: " if best.stated not in (None, mix) else ""
        return Outcome(has_mix(best), f"{stated}{best}")

    def failures(self, request: Any, evidence: list[Matrices]) -> Iterable[Failure]:
        left = [file.left_in_another_type(request) for file in evidence]
        yield Failure("a file that was not quantised so", request, left)


class GgufTensorType(Check[list[Matrices]], frozen=True):
    """The tensors that an option such as `--token-embedding-type` or `--tensor-type` names have the
    configured type, or the one that the quantiser falls back on for their rows."""

    id = "gguf_tensor_type"
    rules_out = "An embedding, a head or other tensors that were quantised like the rest."
    cannot_see = "Which of two options won, where both name one tensor."
    next_step = "Quantise again, with the option before the files' names."

    tensors: str = EMBEDDING
    """The name of the embedding or of the head, or a regular expression for a part of the names."""
    apart_from: tuple[str, ...] = ()
    """The tensors that other options name."""

    def gather(self, sources: Sources) -> list[Matrices]:
        wanted, found = str(sources.request).upper(), []
        for model in cited_models(sources):
            # A model whose head is its embedding has one tensor for both.
            pattern = EMBEDDING if self.tensors == HEAD and HEAD not in model.tensors else self.tensors
            named = {
                name: tensor
                for name, tensor in _matrices(model).items()
                if _is_named(name, [pattern]) and _can_take(tensor, wanted) and "_inp" not in name
                if name == self.tensors or not _is_named(name, self.apart_from)
            }
            found += [Matrices(named)] if named else []
        if not found:
            raise NeverReached("the file has no such matrix, or another option decides its type")
        return found

    def judge(self, request: Any, evidence: list[Matrices]) -> Outcome:
        def has_type(file: Matrices) -> bool:
            return all(
                each.type.name in _can_take(each, str(request).upper()) for each in file.tensors.values()
            )

        best = max(evidence, key=has_type)
        return Outcome(has_type(best), str(best))

    def failures(self, request: Any, evidence: list[Matrices]) -> Iterable[Failure]:
        left = [file.left_in_another_type(request) for file in evidence]
        yield Failure("tensors that were not quantised so", request, left)
