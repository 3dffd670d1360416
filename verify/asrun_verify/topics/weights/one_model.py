"""Checks that a directory holds one whole model, and nothing that would confuse a loader."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from asrun_verify.artifacts.weights import entry_of, shipped_paths, tensors_in, weight_map
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.context.directory import directory_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.storage.parsed_files import Files
from asrun_verify.values.wording import listed


class ShardIndex(NamedTuple):
    """What the index of a sharded model names, and what the directory holds of that."""

    path: str
    shard_of: dict[str, str]
    """The path of each tensor's shard, according to the index."""
    shards_found: frozenset[str] = frozenset()
    """The files that the index names, or that are named like its shards."""
    tensors_found: frozenset[str] | None = None
    """The tensors in the index's shards. None unless those are all there, and are safetensors."""


class AdapterBesideModel(NamedTuple):
    """What lies beside a full model whose folder has an adapter_config.json."""

    has_weights: bool
    may_be_the_runs_own: bool
    """Whether the run may have trained it, and then put the merged model beside it on purpose."""


class ModelFolder(NamedTuple):
    """The files that a loader would find in the folder of a full model."""

    entry: str
    """The file or index that a loader opens first."""
    shard_index: ShardIndex | None
    adapter: AdapterBesideModel | None


class _Problem(NamedTuple):
    message: str
    is_fault: bool = True


class OneModel(Check[ModelFolder], frozen=True):
    """The directory holds one whole model: every shard and tensor of its index, and nothing that a loader
    would take instead of it or apply on top of it."""

    id = "one_model"
    guard = True
    rules_out = "An earlier run's adapter or model file beside the new model, and a missing shard."
    cannot_see = "Which of two models is the newer."
    next_step = "Remove what the other run left, and give each run an empty output directory."

    def gather(self, sources: Sources) -> ModelFolder:
        directory = directory_of(sources)
        files, entry = directory.files, entry_of(directory.files, directory.home, "model")
        if entry is None:
            raise NotApplicable("no full model was saved")
        sources.cite(f"file {entry}")
        index = None
        if entry.endswith(".json"):
            index = _index_with_its_shards(files, entry)
        elif (beside := f"{entry}.index.json") in files:
            index = ShardIndex(beside, weight_map(files, beside))
        return ModelFolder(entry, index, _adapter_beside_model(sources))

    def judge(self, request: Any, evidence: ModelFolder) -> Outcome:
        problems = [*_index_problems(evidence), *_adapter_problems(evidence)]
        faults = "; ".join(problem.message for problem in problems if problem.is_fault)
        warning = "; ".join(problem.message for problem in problems if not problem.is_fault)
        return Outcome(not faults, faults or "one model", warning or None)


def _index_with_its_shards(files: Files, path: str) -> ShardIndex:
    shard_of = weight_map(files, path)
    named = set(shard_of.values())
    present = {shard for shard in named if shard in files or shard in files.tree.refused}
    if not present:
        raise Unobserved(f"none of the shards that {path} names is there")
    stem, suffix = path.rsplit(".", 3)[:2]
    alike = filter(re.compile(rf"{re.escape(stem)}-\d+-of-\d+\.{suffix}").fullmatch, files.tree.sizes)
    can_be_listed = present == named and suffix == "safetensors"
    tensors = frozenset(tensors_in(files, sorted(named))) if can_be_listed else None
    return ShardIndex(path, shard_of, frozenset({*present, *alike}), tensors)


def _adapter_beside_model(sources: Sources) -> AdapterBesideModel | None:
    directory = directory_of(sources)
    files, home = directory.files, directory.home
    if not all(home + name in files for name in ("adapter_config.json", "config.json")):
        return None
    if not entry_of(files, home, "adapter"):
        return AdapterBesideModel(has_weights=False, may_be_the_runs_own=False)
    try:
        tensors_in(files, shipped_paths(files, home))
    except Unobserved:
        return AdapterBesideModel(has_weights=True, may_be_the_runs_own=True)
    rank = sources.context.by_setting.get("lora.r")
    configures_lora = rank is not None and "adapter_config.json" not in rank.source.where
    in_checkpoints = any(entry_of(files, folder, "adapter") for folder in directory.checkpoints())
    return AdapterBesideModel(has_weights=True, may_be_the_runs_own=configures_lora or in_checkpoints)


def _index_problems(folder: ModelFolder) -> Iterator[_Problem]:
    if (index := folder.shard_index) is None:
        return
    named = set(index.shard_of.values())
    if index.path != folder.entry:
        if named != {folder.entry}:
            yield _Problem(f"{folder.entry} beside a sharded model, which a loader would then ignore")
        return
    if absent := sorted(named - index.shards_found):
        yield _Problem(f"{index.path} names {listed(absent, 2)}, which the directory lacks")
        return
    if strays := sorted(index.shards_found - named):
        message = f"{listed(strays, 2)}: shards of another save, which {index.path} does not name"
        yield _Problem(message, is_fault=False)
    if index.tensors_found is not None and (lost := sorted(index.shard_of.keys() - index.tensors_found)):
        yield _Problem(f"{index.path} names {listed(lost, 2)}, which no shard holds")


def _adapter_problems(folder: ModelFolder) -> Iterator[_Problem]:
    adapter, model = folder.adapter, folder.entry
    if adapter and adapter.has_weights:
        message = f"an adapter beside the full model {model}, which `from_pretrained` applies on loading"
        yield _Problem(message, is_fault=not adapter.may_be_the_runs_own)
    elif adapter:
        message = f"an adapter_config.json beside {model} sends a loader after an absent adapter"
        yield _Problem(message, is_fault=False)
