"""Judges the measurements of a GGUF file's tensors against the model that it was made from."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from asrun_schema.probe_evidence.exports import ConvertedFile, ConvertedTensor, Distances
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.tensors.survival import size_kept
from asrun_verify.topics.exports import gguf_faults, gguf_updates
from asrun_verify.topics.exports.gguf_sampled import SampledGgufTensors
from asrun_verify.values.wording import counted, listed

__all__ = ["GgufTensors", "SampledGgufTensors"]


def _something_was_not_compared(judged: Judged[list[ConvertedFile]]) -> None:
    for file in judged.evidence:
        if file.gap:
            raise Unobserved(file.gap)
        reasons = [*gguf_faults.gaps_of(file), gguf_updates.gap_of(file)]
        judged.sources.gap = judged.sources.gap or next(filter(None, reasons), None)


class GgufTensors(Check[list[ConvertedFile]], frozen=True):
    """When the step was sealed, every element of every tensor in the GGUF file was its source's, to within
    what the tensor's type rounds away, and no tensor was missing. If the source is a fine-tune, the file is
    measurably nearer to it than to its base. Losing most of the update is a warning."""

    id = "gguf_tensors"
    version = 2
    rules_out = (
        "A file that is damaged anywhere, lacks a tensor, has rows or tensors in the wrong place, or was "
        "made from the base or another model."
    )
    cannot_see = (
        "A change that is smaller than the type's rounding, and what rounding does to the model's answers."
    )
    next_step = "Convert again from the model that was meant, and read the converter's warnings."
    doubts = (_something_was_not_compared,)

    def gather(self, sources: Sources) -> list[ConvertedFile]:
        return probes.every(sources, ConvertedFile)

    def judge(self, request: Any, evidence: list[ConvertedFile]) -> Outcome:
        for file in evidence:
            if fault := file.damage or gguf_updates.fault_of(file) or gguf_faults.fault_of(file):
                return Outcome(False, fault if len(evidence) == 1 or file.damage else f"{file.path}: {fault}")
        kept = [(file, gguf_updates.kept_in(file)) for file in evidence]
        said = [
            ("" if len(evidence) == 1 else f"{file.path}: ") + _described(file, each) for file, each in kept
        ]
        warnings = (f"{file.path}: {each.warning}" for file, each in kept if each and each.warning)
        shares = [each.overall for _, each in kept if each]
        figures = {"update_kept": size_kept(min(shares))} if shares else {}
        return Outcome(True, "; ".join(said), listed(warnings) or None, figures)

    def failures(self, request: Any, evidence: list[ConvertedFile]) -> Iterable[Failure]:
        for file in evidence:
            for name, faulty in _faulty_twins(file):
                yield Failure(name, request, [faulty])


def _described(file: ConvertedFile, kept: gguf_updates.Kept | None) -> str:
    fitting = [tensor for tensor in file.tensors if gguf_faults.fits(tensor, file)]
    how = "with the bytes" if all(tensor.match == "copied" for tensor in fitting) else "within rounding"
    text = f"{counted(len(fitting), 'tensor')} {how} of {file.source}"
    return f"{text}; {kept.text}" if kept else text


def _faulty_twins(file: ConvertedFile) -> Iterator[tuple[str, ConvertedFile]]:
    """Yield the measurements that faulty files would have given."""
    fitting = [tensor for tensor in file.tensors if gguf_faults.fits(tensor, file)]
    for tensor in {tensor.type: tensor for tensor in fitting}.values():
        # One value that is not its source's shows in plain numbers, and in bytes that were copied.
        is_exact = tensor.match == "copied" or tensor.type in gguf_faults.PLAIN_TYPES
        swapped = Distances(wrong=1) if is_exact else file.other_rows.get(tensor.type, Distances(broken=1))
        yield f"two rows swapped in a {tensor.type} tensor", _with(file, tensor, swapped)
    if file.tensors:
        yield "a file without a tensor", replace(file, tensors=file.tensors[1:], lost=[file.tensors[0].name])
    if of_the_base := gguf_updates.made_from_the_base(file):
        yield "the base in place of the fine-tune", of_the_base


def _with(file: ConvertedFile, tensor: ConvertedTensor, distances: Distances) -> ConvertedFile:
    changed = replace(tensor, match="compared", distances=distances)
    return replace(file, tensors=[changed if each is tensor else each for each in file.tensors])
