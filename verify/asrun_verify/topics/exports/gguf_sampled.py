"""Judges the stored records that hold only the first values of a converted model's matrices."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.chain import Converted
from asrun_verify.artifacts.gguf_files import GgufModel, parts_by_model
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.topics.exports.gguf_models import cited_models
from asrun_verify.values.wording import counted, listed

_ROUNDING = {"F32": 2**-9, "F16": 2**-9, "BF16": 2**-7, "Q8_0": 0.03}
"""How far each type's rounding may move the first values, relative to their norm."""
_COARSE = 0.7
"""The same for any other type. Unrelated values are √2 apart."""
_TOO_COARSE = ("IQ1", "IQ2", "TQ", "Q1", "Q2")


class Sample(NamedTuple):
    """The first values of a matrix in the source, and in the GGUF file."""

    name: str
    type: str
    source: list[float]
    converted: list[float]

    def fits(self) -> bool:
        allowed = _ROUNDING.get(self.type, _COARSE) * math.hypot(*self.source)
        return math.dist(self.source, self.converted) <= allowed + (1e-6 if self.type in _ROUNDING else 0.01)


class Samples(NamedTuple):
    """The matrices that could be sampled, out of so many, and the tensors that the files lack."""

    samples: list[Sample]
    matrices: int = 0
    missing: tuple[str, ...] = ()
    damage: str | None = None


def _sampled(source: Converted, model: GgufModel) -> Samples:
    from asrun_verify.tensors.gguf.originals import Original, names_in_gguf
    from asrun_verify.tensors.gguf.stored import tensors_of_gguf

    tensors = tensors_of_gguf(model)
    layers = Original("", dict.fromkeys(source.tensors), {}).layers  # type: ignore[arg-type]
    names = names_in_gguf(source.tensors, model.architecture, layers)
    samples, missing = [], []
    for own, name in names.items():
        head, tensor = source.tensors[own][1], tensors.get(name)
        if tensor is None:
            is_tied = name == "output.weight" and sum(each == head for _, each in source.tensors.values()) > 1
            missing += (
                [] if is_tied or not tensors.keys() <= {*names.values(), "rope_freqs.weight"} else [name]
            )
        elif head and len(head) <= tensor.size and not tensor.dtype.startswith(_TOO_COARSE):
            samples.append(Sample(name, tensor.dtype, head, tensor.values(0, len(head)).tolist()))
    return Samples(samples, sum(len(shape) > 1 for shape, _ in source.tensors.values()), tuple(missing))


def _too_few_were_sampled(judged: Judged[Samples]) -> None:
    samples, matrices, *_ = judged.evidence
    if not samples or len(samples) < 0.9 * matrices - 1:
        left = f"{matrices - len(samples):,} others could not be decoded or matched"
        raise Unobserved(f"{judged.outcome.observed}, but {left}")


class SampledGgufTensors(Check[Samples], frozen=True):
    """Each matrix of the source is in the GGUF file, and begins with its values, to within what the type
    rounds away. Only older records have this version."""

    id = "gguf_tensors"
    rules_out = "A file that is cut short, lacks a layer or a head, or holds an unrelated model."
    cannot_see = "Values past the first 32 of a matrix, and so a fine-tune's base in its place."
    next_step = "Convert again from the folder that was meant, and read the converter's warnings."
    doubts = (_too_few_were_sampled,)

    def gather(self, sources: Sources) -> Samples:
        try:
            models = cited_models(sources)
        except Unobserved as reason:
            if not parts_by_model(sources.files.damaged):
                raise
            return Samples([], damage=str(reason))
        each = [_sampled(probes.latest(sources, Converted), model) for model in models]
        return Samples(
            [sample for one in each for sample in one.samples],
            sum(one.matrices for one in each),
            tuple(name for one in each for name in one.missing),
        )

    def judge(self, request: Any, evidence: Samples) -> Outcome:
        if evidence.damage or evidence.missing:
            return Outcome(False, evidence.damage or f"a file without {listed(evidence.missing, 3)}")
        if wrong := [sample.name for sample in evidence.samples if not sample.fits()]:
            return Outcome(False, f"other values than the source's in {listed(wrong, 2)}")
        return Outcome(
            True,
            f"sampled: the source's first values in {counted(len(evidence.samples), 'tensor')}",
            "only the first 32 values of each matrix were sampled; convert again to compare them all",
        )

    def failures(self, request: Any, evidence: Samples) -> Iterable[Failure]:
        # Values at a right angle to their own, as independent ones nearly are.
        turned = [
            each._replace(converted=[(-1) ** at * value for at, value in enumerate(each.converted[::-1])])
            for each in evidence.samples
        ]
        yield Failure("another model's values", request, evidence._replace(samples=turned))
