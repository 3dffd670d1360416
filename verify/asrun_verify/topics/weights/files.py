"""Checks the saved tensors on their own: their values and their dtype."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.weights import (
    paths_of,
    scanned,
    shipped_paths,
    tensors_in,
)
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context.directory import directory_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.storage.scan import SCRIPT_WEIGHTS, TensorScan
from asrun_verify.values.dtypes import dtype_of
from asrun_verify.values.wording import counted, listed

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_OWN_NAME = re.compile(rf"[^/]*\.safetensors|{SCRIPT_WEIGHTS}")
# Buffers that hold an infinity on purpose.
_MAY_BE_INFINITE = re.compile(r"(mask(s|ed_bias|_value)?(_?\d+)?|attn\.bias)$|(^|[._])(min|max)_val")


def _weight_paths(directory: Directory) -> list[str]:
    """List the files that a loader would take, or else those that a script saved under names of its own."""
    paths = shipped_paths(directory.files, directory.home)
    paths = paths or list(filter(_OWN_NAME.fullmatch, directory.files.tree.sizes))
    if not paths and directory.lightning_checkpoint:
        return [directory.lightning_checkpoint.path]
    return paths


class FiniteWeights(Check[list[TensorScan]], frozen=True):
    """No saved tensor holds a NaN or an infinity."""

    id = "finite_weights"
    guard = True
    rules_out = "A run that diverged, or a cast that overflowed."
    cannot_see = "Values that are finite and absurd, and integer-quantized tensors."
    next_step = "Go back to a checkpoint from before the divergence, and keep the weights in float32."

    def gather(self, sources: Sources) -> list[TensorScan]:
        directory = directory_of(sources)
        paths, files = _weight_paths(directory), directory.files
        files.scanner.scan(path for path in paths if path in files and path.endswith(".safetensors"))
        scans: list[TensorScan] = []
        for path in paths:
            try:
                scans += scanned(files, [path]).values()
            except Unobserved as reason:
                sources.gap = sources.gap or str(reason)
        if not scans:
            empty = f"{paths[0]} holds no tensor" if paths else "there is no model file that asrun knows"
            raise Unobserved(sources.gap or empty)
        sources.cite(f"file {listed(paths, 2)}")
        return scans

    def judge(self, request: Any, evidence: list[TensorScan]) -> Outcome:
        names = [scan.tensor.name for scan in evidence if not scan.finite]
        tensors = counted(len(evidence), "tensor")
        if names := [name for name in names if not _MAY_BE_INFINITE.search(name)]:
            return Outcome(False, f"a NaN or an infinity in {len(names):,} of {tensors}: {listed(names, 2)}")
        excused = "" if all(scan.finite for scan in evidence) else " but for masks and observed ranges"
        return Outcome(True, f"{tensors}, all finite{excused}")


class Dtypes(NamedTuple):
    """The dtypes of a saved model."""

    elements: dict[str, int]
    """The number of elements in each floating-point dtype."""
    stated: str | None
    """The dtype that config.json states."""

    @property
    def commonest(self) -> str:
        return max(self.elements, key=self.elements.__getitem__)


def _may_be_the_dtype_of_the_computation(judged: Judged[Dtypes]) -> None:
    found = judged.evidence.commonest
    if judged.evidence.stated in (found, None):
        raise Unobserved(f"the model is saved in {found}; the configured value may be for the computation")


def _saved_by_a_sharding_engine(judged: Judged[Dtypes]) -> None:
    arguments, found = directory_of(judged.sources).arguments, judged.evidence.commonest
    if arguments and arguments.fact.sharded:
        raise Unobserved(f"the model is saved in {found}; DeepSpeed and FSDP save in a dtype of their own")


def _value_names_no_dtype(judged: Judged[Dtypes]) -> None:
    """Leave out a value such as `auto`, which tensors that agree with config.json do not confirm."""
    if judged.sources.request is not None and not dtype_of(judged.sources.request):
        raise NotApplicable("the configured value names no dtype")


class TensorDtype(Check[Dtypes], frozen=True):
    """Most elements of the saved model have the configured dtype, which is the one in config.json."""

    id = "tensor_dtype"
    rules_out = "An export that cast the tensors and left the config as it was."
    cannot_see = "The dtype of the computation: float32 tensors are normal under autocast."
    next_step = "Cast the model itself before `save_pretrained`, so that its config follows."
    excuses = (_may_be_the_dtype_of_the_computation, _saved_by_a_sharding_engine)
    doubts = (_value_names_no_dtype,)

    def gather(self, sources: Sources) -> Dtypes:
        directory = directory_of(sources)
        config = directory.mapping(directory.home + "config.json")
        stated = dtype_of(config.get("dtype") or config.get("torch_dtype"))
        paths = paths_of(directory.files, directory.home, "model")
        if not (stated or dtype_of(sources.request)) or config.get("quantization_config"):
            raise NotApplicable("no dtype is stated, or the model is quantized")
        if not paths:
            raise Unobserved("no full model was saved")
        sources.cite(f"file {listed(paths, 2)}")
        elements: Counter[str] = Counter()
        for _, tensor in tensors_in(directory.files, paths).values():
            if "F" in tensor.dtype:
                elements[_DTYPES.get(tensor.dtype, tensor.dtype)] += math.prod(tensor.shape)
        if not elements.total():
            raise Unobserved("the model has no floating-point tensor")
        return Dtypes(dict(elements), stated)

    def judge(self, request: Any, evidence: Dtypes) -> Outcome:
        found, total = evidence.commonest, sum(evidence.elements.values())
        seen = f"{found} in {evidence.elements[found] / total:.0%} of {counted(total, 'element')}"
        stated = f", where config.json says {evidence.stated}" if evidence.stated not in (None, found) else ""
        return Outcome(found == (dtype_of(request) or evidence.stated), seen + stated)

    def failures(self, request: Any, evidence: Dtypes) -> Iterable[Failure]:
        other = "float16" if (dtype_of(request) or evidence.stated) == "float32" else "float32"
        cast = evidence._replace(elements={other: sum(evidence.elements.values())})
        yield Failure(f"tensors in {other}", request, cast)
