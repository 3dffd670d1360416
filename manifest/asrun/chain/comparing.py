"""Takes a step's evidence, while its inputs are at hand."""

from pathlib import Path
from typing import Any

from asrun.chain.inputs import files_of
from asrun_schema.probe_evidence.chain import Merge, MergeBase
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.weights import Stored, stored
from asrun_verify.readers.tensors.elements import EPSILON, blocks
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors import model_identity
from asrun_verify.topics.lora.adapter import adapter_in
from asrun_verify.topics.weights import tensor_diff


def merge(merged: Files, base: Path, adapter_folder: Path) -> Merge:
    """Compare a merged model with its base plus its adapter."""
    adapter, theirs = adapter_in(Directory(files_of(adapter_folder)), ""), files_of(base)
    ours = stored(merged, Directory(merged).home, "model")
    changes = tensor_diff.of_model(merged, ours, theirs, stored(theirs, "", "model"), adapter)
    known = {name: change for name, change in changes.items() if change.unmerged is not None}
    wrong = [name for name, change in known.items() if change.unmerged]
    unknown = [module for module in adapter.modules if f"{module}.weight" not in known]
    for name, whole in stored(adapter.files, "", "adapter").items():
        own = name.removeprefix("base_model.model.")
        if own in adapter.others and ".base_layer." not in own:
            if own in ours:
                wrong += [] if _alike(_head(merged, ours[own]), _head(adapter.files, whole)) else [own]
            else:
                unknown.append(own)
    adapted = [change for change in known.values() if change.adapted]
    return Merge(len(known), len(adapted), sum(change.moved > 0 for change in adapted), wrong, unknown)


def _head(files: Files, each: Stored, count: int = 1 << 18) -> Any:
    """Read a tensor's first values, if it holds floats."""
    with files.tree.open(each.path) as file:
        return next(blocks(file, each.tensor, count), []) if each.tensor.dtype in EPSILON else []


def _alike(first: Any, second: Any) -> bool:
    return len(first) == len(second) and bool((abs(first - second) <= 2**-7 * abs(second) + 1e-6).all())


def merge_base(base: Path, recorded_adapter: Path) -> MergeBase:
    """Identify both the base that an adapter was trained on and the one that it was merged into."""
    trained_on = model_identity.base_of(files_of(recorded_adapter))
    target = model_identity.of_directory(files_of(base), trained_on)
    return MergeBase(trained_on.name, trained_on.tensors, target.name, target.tensors)
