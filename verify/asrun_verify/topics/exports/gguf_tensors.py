"""Compares the tensors of a GGUF file with those of the model that it was made from."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.chain import Converted
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.storage.parsed_files import Files
from asrun_verify.topics.exports.gguf_models import GgufModel, cited_models, name_in_gguf
from asrun_verify.values.wording import counted, listed

_ROUNDING = {"F32": 2**-9, "F16": 2**-9, "BF16": 2**-7, "Q8_0": 0.03}
"""How far each type's rounding may move the values, relative to their norm."""
_COARSE = 0.7
"""The same for any other type. Unrelated values are √2 apart."""
_TOO_COARSE = ("IQ1", "IQ2", "TQ", "Q2")


class SourceTensor(NamedTuple):
    """A tensor of the model that was converted."""

    name: str | None
    """Its name in GGUF, if asrun knows it."""
    shape: list[int]
    head: list[float]
    """Its first values, if it is a matrix and they are known."""


class ConvertedTensor(NamedTuple):
    """A tensor of a GGUF file."""

    type: str
    shape: tuple[int, ...]
    head: list[float]
    """Its first values, if it comes from a matrix and they can be decoded."""


class ConvertedModel(NamedTuple):
    """The tensors of one model in GGUF, beside those of its source."""

    source: list[SourceTensor]
    tensors: dict[str, ConvertedTensor]

    def matrices(self) -> dict[str, SourceTensor]:
        """Return the source's matrices that the file has, by their names there."""
        return {t.name: t for t in self.source if t.name and t.name in self.tensors and len(t.shape) == 2}

    def compared(self) -> int:
        return sum(_can_compare(source, self.tensors[name]) for name, source in self.matrices().items())

    def wrong(self) -> list[str]:
        return [name for name, source in self.matrices().items() if not _fits(source, self.tensors[name])]

    def missing(self) -> list[str]:
        """List the source's tensors that the file lacks, unless one of unknown origin may stand for them."""
        known = {tensor.name for tensor in self.source}
        others = [name for name in self.tensors if name not in known and "rope_f" not in name]
        absent = (
            t.name for t in self.source if t.name and t.name not in self.tensors and not self._is_tied(t)
        )
        return [name for name in absent if not any(_is_beside(name, other) for other in others)]

    def _is_tied(self, tensor: SourceTensor) -> bool:
        return tensor.name == "output.weight" and sum(other.head == tensor.head for other in self.source) > 1


class Conversion(NamedTuple):
    """The models in a directory's GGUF files, or the reader's error for a file that is damaged."""

    models: list[ConvertedModel]
    damage: str | None = None


def _can_compare(source: SourceTensor, converted: ConvertedTensor) -> bool:
    return bool(source.head and converted.head) and not converted.type.startswith(_TOO_COARSE)


def _fits(source: SourceTensor, converted: ConvertedTensor) -> bool:
    """Tell whether a matrix has its source's row length and, if they can be compared, its first values."""
    if converted.shape[1:] != tuple(source.shape[1:]):
        return False
    if not _can_compare(source, converted):
        return True
    size, kind = min(len(source.head), len(converted.head)), converted.type
    apart, length = math.dist(source.head[:size], converted.head[:size]), math.hypot(*source.head[:size])
    return apart <= _ROUNDING.get(kind, _COARSE) * length + (1e-6 if kind in _ROUNDING else 0.01)


def _is_beside(name: str, other: str) -> bool:
    """Tell whether two tensors lie in the same layer, or both outside the layers."""
    return name.split(".")[:2] == other.split(".")[:2] if name.startswith("blk.") else "blk." not in other


def _read(files: Files, source: Converted, model: GgufModel) -> ConvertedModel:
    keeps_names = any(name in model.tensors for name in source.tensors)
    originals = [
        SourceTensor(name if keeps_names else name_in_gguf(name), shape, head)
        for name, (shape, head) in source.tensors.items()
    ]
    if not any(original.name in model.tensors for original in originals):
        raise Unobserved("asrun does not know this architecture's names in GGUF")
    matrices = {original.name for original in originals if len(original.shape) == 2}
    tensors = {
        name: ConvertedTensor(tensor.type, tensor.shape, model.head(files, name) if name in matrices else [])
        for name, (_, tensor) in model.tensors.items()
    }
    return ConvertedModel(originals, tensors)


def _too_few_were_compared(judged: Judged[Conversion]) -> None:
    for model in reversed(judged.evidence.models):
        matrices, compared = sum(len(tensor.shape) > 1 for tensor in model.source), model.compared()
        if compared < 0.9 * matrices - 1:
            left = f"{matrices - compared:,} others could not be decoded or matched"
            raise Unobserved(f"{judged.outcome.observed}, but {left}")


class GgufTensors(Check[Conversion], frozen=True):
    """Each matrix of the source is in the GGUF file, with its shape, and begins with its values, to within
    what the type rounds away. Types coarser than Q8_0 are decoded by llama.cpp's `gguf` package, if it is
    installed."""

    id = "gguf_tensors"
    rules_out = "A file that is cut short, lacks a layer or a head, or holds another model."
    cannot_see = (
        "Values past the first 32 of a matrix, a difference that quantising hides, the order of rows, and "
        "tensors that are stacked or named otherwise than Llama's."
    )
    next_step = "Convert again from the folder that was meant, and read the converter's warnings."
    doubts = (_too_few_were_compared,)

    def gather(self, sources: Sources) -> Conversion:
        try:
            models = cited_models(sources)
        except Unobserved as reason:
            if not any(path.endswith(".gguf") for path in sources.files.damaged):
                raise
            return Conversion([], str(reason))
        source = probes.latest(sources, Converted)
        return Conversion([_read(sources.files, source, model) for model in models])

    def judge(self, request: Any, evidence: Conversion) -> Outcome:
        if evidence.damage:
            return Outcome(False, evidence.damage)
        worst = max(evidence.models, key=lambda model: len(model.wrong() + model.missing()))
        if missing := worst.missing():
            return Outcome(False, f"a file without {listed(missing, 3)}")
        if wrong := worst.wrong():
            return Outcome(False, f"other values or shapes than the source's in {listed(wrong, 2)}")
        return Outcome(True, f"the source's values in {counted(worst.compared(), 'tensor')}")

    def failures(self, request: Any, evidence: Conversion) -> Iterable[Failure]:
        for model in evidence.models:
            yield Failure("a file without a layer", request, Conversion([_without_a_layer(model)]))
            yield Failure("another model's values", request, Conversion([_with_unrelated_values(model)]))


def _without_a_layer(model: ConvertedModel) -> ConvertedModel:
    """Drop one numbered layer of the source, or every tensor outside the layers if it has none."""
    names = [tensor.name for tensor in model.source if tensor.name and tensor.name in model.tensors]
    dropped = max(names, key=lambda name: name.startswith("blk."))
    kept = {name: tensor for name, tensor in model.tensors.items() if not _is_beside(dropped, name)}
    return model._replace(tensors=kept)


def _with_unrelated_values(model: ConvertedModel) -> ConvertedModel:
    """Give each matrix values at a right angle to its own, as independent ones nearly are."""

    def turned(head: list[float]) -> list[float]:
        return [value for x, y in zip(head[::2], head[1::2], strict=False) for value in (-y, x)]

    return model._replace(
        tensors={name: t._replace(head=turned(t.head)) for name, t in model.tensors.items()}
    )
