"""Says how much of a command's trained models a folder holds."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asrun.publishing.launches import LaunchGroup
from asrun.publishing.publish import unpublished_launch
from asrun_verify.artifacts.saved_models import SavedModel, saved_models
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.record.file_roles import holds_a_model, is_weights
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.parts import Part
from asrun_verify.storage.tree import LocalTree
from asrun_verify.tensors.trained_model import Counterparts, Relation, TrainedModel, relation, trained_model

_LAST_FILES = 8
"""The folders of this many weights files are read whole, since a pipeline has one for each part."""


def trained_models(groups: list[LaunchGroup]) -> Iterator[TrainedModel]:
    for each in groups:
        with suppress(Unobserved):
            if model := trained_model(unpublished_launch(each).record):
                yield model


class FolderContents:
    """How much of a trained model a folder has a place for, whether or not the values there are right."""

    def __init__(self, folder: Path, models: list[TrainedModel]) -> None:
        saved = _saved_in(folder)
        self.missing = [_without_a_place(model, saved) for model in models]
        """For each training, the names of the trained tensors that it has no place for."""
        samples = {sample for each in saved for sample in each.samples}
        self.has_final_weights = any(each.after in samples for model in models for each in model.changed)
        self.is_unrelated = bool(saved and models) and all(
            relation(model, each) <= Relation.UNTRAINED for model in models for each in saved
        )
        """Whether its weights resemble no trained state of a model."""
        whole = [each for each in saved if any(not _without_a_place(model, [each]) for model in models)]
        self.holds_checkpoints = any(each.path.endswith(".ckpt") for each in whole) or (
            len({re.sub(r"\d+", "0", each.path) for each in whole}) < len(whole)
        )
        """Whether a script may list it, to resume from one of its files or to prune them."""
        is_export = any(each.unread and holds_a_model(each.path) for each in saved)
        self.is_whole = is_export or (bool(saved) and (not models or not all(self.missing)))
        self.is_some = any(
            len(missing) < len(_trained(model)) for missing, model in zip(self.missing, models, strict=True)
        )


def _saved_in(folder: Path) -> list[SavedModel]:
    """Read the weights files at its top, or failing that in its last checkpoint."""
    with suppress(CannotJudge):
        tree = LocalTree(folder)
        paths = list(filter(is_weights, tree.sizes))
        last = {posixpath.dirname(path) for path in paths[-_LAST_FILES:]}
        top = [p for p in paths if "/" not in p] or [p for p in paths if posixpath.dirname(p) in last]
        return saved_models(Files(Part(tree, dict(zip(top, top, strict=True)))), top)
    return []


def _trained(model: TrainedModel) -> set[str]:
    return {each.name for each in model.changed} or {
        each.name for each in model.parameters if "t" in each.role
    }


def _without_a_place(model: TrainedModel, saved: list[SavedModel]) -> set[str]:
    """Name the trained tensors that the saved files have no place for.

    They are matched by name, by content, or by all the shapes: saving may rename them, or merge an adapter.
    """
    tensors = [tensor for each in saved for tensor in each.tensors]
    named, samples = Counterparts(tensors), {sample for tensor in tensors for sample in tensor.samples}
    wanted = Counter(_merged_shapes(model))
    if wanted and wanted <= Counter(tuple(sorted(tensor.shape)) for tensor in tensors):
        return set()
    placed = (p for p in model.parameters if named.of(p) or (p.after != p.before and p.after in samples))
    return _trained(model) - {each.name for each in placed}


def _merged_shapes(model: TrainedModel) -> Iterator[tuple[int, ...]]:
    """List the sorted shape of each trained matrix, with a LoRA layer's two taken as their product."""
    shapes = {each.name: each.shape for each in model.parameters if "t" in each.role and len(each.shape) > 1}
    for name, shape in shapes.items():
        if ".lora_B." in name and (first := shapes.get(name.replace(".lora_B.", ".lora_A."))):
            yield tuple(sorted([shape[0], *first[1:]]))
        elif ".lora_" not in name:
            yield tuple(sorted(shape))


def is_split(folders: list[FolderContents]) -> bool:
    """Tell whether no folder holds the whole of a trained model, and all of them together do."""
    by_training = zip(*(each.missing for each in folders), strict=True)
    return not any(each.is_whole for each in folders) and any(not set.intersection(*m) for m in by_training)
