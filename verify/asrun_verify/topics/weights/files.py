"""The saved tensors on their own: their dtype, their values, and the files that they are in."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.weights import (
    NAMES,
    entry_of,
    paths_of,
    scanned,
    shipped_paths,
    tensors_in,
    weight_map,
)
from asrun_verify.checks.base import Check, Failure, Outcome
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
    """Those that a loader would take; failing that, whatever a script saved under a name of its own."""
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
    elements: dict[str, int]
    stated: str | None
    """What config.json says."""


class TensorDtype(Check[Dtypes], frozen=True):
    """Most elements of the saved model have the configured dtype, which is the one in config.json."""

    id = "tensor_dtype"
    rules_out = "An export that cast the tensors and left the config as it was."
    cannot_see = "The dtype of the computation: float32 tensors are normal under autocast."
    next_step = "Cast the model itself before `save_pretrained`, so that its config follows."

    def gather(self, sources: Sources) -> Dtypes:
        directory = directory_of(sources)
        config = directory.mapping(directory.home + "config.json")
        stated, asked = dtype_of(config.get("dtype") or config.get("torch_dtype")), dtype_of(sources.request)
        paths = paths_of(directory.files, directory.home, "model")
        if not (stated or asked) or config.get("quantization_config"):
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
        found = elements.most_common(1)[0][0]
        if found == stated and sources.request is not None and not asked:
            raise NotApplicable("the configured value names no dtype")
        if found != (asked or stated):
            if found == stated or stated is None:
                raise Unobserved(
                    f"the model is saved in {found}; the configured value may be for the computation"
                )
            if directory.arguments and directory.arguments.fact.sharded:
                raise Unobserved(
                    f"the model is saved in {found}; DeepSpeed and FSDP save in a dtype of their own"
                )
        return Dtypes(dict(elements), stated)

    def judge(self, request: Any, evidence: Dtypes) -> Outcome:
        found, total = (
            max(evidence.elements, key=evidence.elements.__getitem__),
            sum(evidence.elements.values()),
        )
        seen = f"{found} in {evidence.elements[found] / total:.0%} of {counted(total, 'element')}"
        stated = f", where config.json says {evidence.stated}" if evidence.stated not in (None, found) else ""
        return Outcome(found == (dtype_of(request) or evidence.stated), seen + stated)

    def failures(self, request: Any, evidence: Dtypes) -> Iterable[Failure]:
        other = "float16" if (dtype_of(request) or evidence.stated) == "float32" else "float32"
        yield Failure(f"tensors in {other}", request, evidence._replace(elements={other: 1}))


class Contents(NamedTuple):
    faults: list[str]
    doubts: list[str]


class OneModel(Check[Contents], frozen=True):
    """The directory holds one whole model: every shard and tensor of its index, and nothing that a loader
    would take instead of it or apply on top of it."""

    id = "one_model"
    guard = True
    rules_out = "An earlier run's adapter or model file beside the new model, and a missing shard."
    cannot_see = "Which of two models is the newer."
    next_step = "Remove what the other run left, and give each run an empty output directory."

    def gather(self, sources: Sources) -> Contents:
        directory = directory_of(sources)
        files, home = directory.files, directory.home
        entry = entry_of(files, home, "model")
        if entry is None:
            raise NotApplicable("no full model was saved")
        sources.cite(f"file {entry}")
        contents = Contents([], [])
        others = [home + name for name in NAMES["model"] if home + name in files and home + name != entry]
        if f"{entry}.index.json" in others and set(weight_map(files, f"{entry}.index.json").values()) != {
            entry
        }:
            contents.faults.append(f"{entry} beside a sharded model, which a loader would then ignore")
        elif entry.endswith(".json"):
            _check_index(directory, entry, contents)
        if all(home + n in files for n in ("adapter_config.json", "config.json")):
            _check_adapter_beside_model(sources, entry, contents)
        return contents

    def judge(self, request: Any, evidence: Contents) -> Outcome:
        faults, doubts = evidence
        return Outcome(not faults, "; ".join(faults) or "one model", "; ".join(doubts) or None)


def _check_index(directory: Directory, index: str, contents: Contents) -> None:
    files, shards = directory.files, weight_map(directory.files, index)
    paths = sorted(set(shards.values()))
    absent = [path for path in paths if path not in files and path not in files.tree.refused]
    if len(absent) == len(paths):
        raise Unobserved(f"none of the shards that {index} names is there")
    if absent:
        contents.faults.append(f"{index} names {listed(absent, 2)}, which the directory lacks")
        return
    stem, suffix = index.rsplit(".", 3)[:2]
    shard = re.compile(rf"{re.escape(stem)}-\d+-of-\d+\.{suffix}")
    if strays := [path for path in files.tree.sizes if shard.fullmatch(path) and path not in paths]:
        contents.doubts.append(f"{listed(strays, 2)}: shards of another save, which {index} does not name")
    if suffix == "safetensors" and (lost := sorted(shards.keys() - tensors_in(files, paths).keys())):
        contents.faults.append(f"{index} names {listed(lost, 2)}, which no shard holds")


def _check_adapter_beside_model(sources: Sources, model: str, contents: Contents) -> None:
    """A run that trained an adapter may have put the merged model beside it on purpose."""
    directory = directory_of(sources)
    files = directory.files
    both = f"an adapter beside the full model {model}, which `from_pretrained` applies on loading"
    if not entry_of(files, directory.home, "adapter"):
        contents.doubts.append(
            f"an adapter_config.json beside {model} sends a loader after an absent adapter"
        )
        return
    asked = sources.subject.by_setting.get("lora.r")
    lora_run = (asked and "adapter_config.json" not in asked.source.where) or any(
        entry_of(files, folder, "adapter") for folder in directory.checkpoints()
    )
    try:
        tensors_in(files, shipped_paths(files, directory.home))
    except Unobserved:
        lora_run = True
    (contents.doubts if lora_run else contents.faults).append(both)
