"""Decides which folders get a training's record: its output directory, and wherever the model was saved."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from asrun.probes import saved_folders, uploads
from asrun.recorder import ranks
from asrun.recorder.destination import Destination
from asrun.recorder.launches import LaunchGroup, group
from asrun.recorder.publishing import unpublished_launch
from asrun.recorder.scratch import holds_much_else, is_scratch
from asrun.recorder.spool import Save, SpoolFolder
from asrun_schema.manifest import MANIFEST_PATH
from asrun_verify.artifacts.saved_models import SavedModel, saved_models
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.facts.trained_model import Counterparts, TrainedModel, trained_model
from asrun_verify.record.file_roles import holds_a_model, is_weights, role_of
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.parts import Part
from asrun_verify.storage.tree import LocalTree

_OF_A_TRACKER = {"wandb", "mlruns", "mlartifacts"}


def _homes(spool_folder: SpoolFolder, trained: list[LaunchGroup]) -> list[Path]:
    """List the output directories: the one that `--dir` names, or else that of each training."""
    given = spool_folder.launcher.directory
    return [*map(Path, dict.fromkeys([given] if given else filter(None, (g.directory for g in trained))))]


def launches_by_home(spool_folder: SpoolFolder, otherwise: Path) -> dict[Path, list[LaunchGroup]]:
    """Gather the launches of each of the command's output directories, from every node and earlier start."""
    homes = _homes(spool_folder, group([spool_folder])) or [otherwise]
    return {home: ranks.gather(home, spool_folder) for home in homes}


def oldest_first(by_home: dict[Path, list[LaunchGroup]]) -> list[LaunchGroup]:
    every = {each.id: each for found in by_home.values() for each in found}
    return sorted(every.values(), key=lambda each: each.first.process.stamp.started)


def destinations_of(spool_folder: SpoolFolder, trained: list[LaunchGroup]) -> list[Destination]:
    """List the folders as they are to be sealed: inner ones first, and the main one last."""
    given, homes = spool_folder.launcher.directory, _homes(spool_folder, trained)
    seen = _folders_of(spool_folder.saves(), trained, homes)
    named = _folders_of(list(_by_other_programs(spool_folder)), trained, homes)
    folders = [folder for folder in dict.fromkeys([*seen, *named]) if folder not in homes]
    groups = {home: ranks.gather(home, spool_folder) for home in homes or folders[:1]}
    ordered = oldest_first(groups)
    models = list(_trained_models(ordered)) if folders else []
    shares = {folder: _Share(folder, models) for folder in folders}
    # A folder that was only named may be another job's. A part of the model that lies inside another folder,
    # as a pipeline's does, is judged with that folder.
    folders = [
        folder
        for folder, share in shares.items()
        if (folder in seen or share.has_final_weights)
        and (share.is_whole or (share.is_some and not _is_inside(folder, [*homes, *shares])))
    ]
    is_elsewhere = bool(folders) or uploads.has_uploaded_weights(spool_folder)
    # `push_to_hub` saves into a temporary folder, which is gone by now.
    kept = [home for home in homes if given or home.is_dir() or not is_scratch(home / "file")]
    if is_elsewhere and not given:
        kept = [home for home in kept if _needs_a_record(home, folders, spool_folder)]
    is_split = bool(folders) and _is_split([shares.get(f) or _Share(f, models) for f in (*folders, *kept)])
    everywhere = [*sorted(folders, key=lambda folder: len(folder.parts))[::-1], *kept]
    return [
        Destination(
            folder,
            groups[folder] if folder in kept else ordered,
            [other for other in everywhere if other != folder] if folders else [],
            is_split,
            [] if folder in kept else homes,
        )
        for folder in everywhere
    ]


def _by_other_programs(spool_folder: SpoolFolder) -> Iterator[Save]:
    """Find the folders that the command names, or gave to another program, and that got weights meanwhile."""
    named = {msgspec.json.decode(line) for line in spool_folder.lines(saved_folders.NAMED)}
    began = min((path.stat().st_mtime for path in spool_folder.path.glob("*.trains")), default=math.inf)
    for folder in sorted(named | saved_folders.paths_in(spool_folder.words)):
        with suppress(OSError, ValueError), os.scandir(folder) as entries:
            if any(is_weights(entry.name) and entry.stat().st_mtime > began for entry in entries):
                yield Save(folder, "", 0)


def _is_inside(folder: Path, others: Iterable[Path]) -> bool:
    return not set(others).isdisjoint(folder.parents)


def _may_be_sealed(folder: Path) -> bool:
    """Leave out caches, trackers' stores, and folders such as the working directory that hold much else."""
    own = set(folder.parts) - set(Path.cwd().parts)
    is_private = any(part.startswith(".") or part in _OF_A_TRACKER for part in own)
    return folder.is_dir() and not is_private and not holds_much_else(folder)


def _folders_of(saves: list[Save], trained: list[LaunchGroup], homes: list[Path]) -> list[Path]:
    """Leave out checkpoints, and all but the last of a series such as `epoch_1`, `epoch_2`."""
    processes = [leader.process for each in trained for leader in each.leaders]
    last_step = {process.stamp.id: max(process.steps.numbers, default=0) for process in processes}
    found: dict[object, Path] = {}
    for save in (save for save in saves if _may_be_sealed(Path(save.folder))):
        folder = Path(save.folder).resolve()  # It may have become a link, such as `latest`.
        outer = next((home for home in homes if home in folder.parents), None)
        if outer and role_of(f"{folder.relative_to(outer).as_posix()}/") == "checkpoint":
            continue
        if not outer and role_of(f"{folder.name}/") == "checkpoint" and _may_be_sealed(folder.parent):
            folder = folder.parent
        is_final = save.step >= last_step.get(save.process, 0)
        series = save.process, re.sub(r"\d+", "0", str(folder))
        found[series] = folder
        if is_final:
            found[folder] = folder
    return list(dict.fromkeys(found.values()))


def _trained_models(groups: list[LaunchGroup]) -> Iterator[TrainedModel]:
    for each in groups:
        with suppress(Unobserved):
            if model := trained_model(unpublished_launch(each).record):
                yield model


class _Share:
    """How much of a trained model a folder has a place for, whether or not the values there are right."""

    def __init__(self, folder: Path, models: list[TrainedModel]) -> None:
        saved = _saved_in(folder)
        self.missing = [_without_a_place(model, saved) for model in models]
        """For each training, the names of the trained tensors that it has no place for."""
        samples = {sample for each in saved for sample in each.samples}
        self.has_final_weights = any(each.after in samples for model in models for each in model.changed)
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
        top = [path for path in paths if "/" not in path] or paths[-8:]
        return saved_models(Files(Part(tree, dict(zip(top, top, strict=True)))), top)
    return []


def _trained(model: TrainedModel) -> set[str]:
    return {each.name for each in model.changed} or {
        each.name for each in model.parameters if "t" in each.role
    }


def _without_a_place(model: TrainedModel, saved: list[SavedModel]) -> set[str]:
    """Match by name, by content, or by all the shapes: saving may rename tensors, or merge an adapter."""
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


def _is_split(shares: list[_Share]) -> bool:
    """Tell whether no folder holds the whole of a trained model, and all of them together do."""
    by_training = zip(*(share.missing for share in shares), strict=True)
    return not any(share.is_whole for share in shares) and any(not set.intersection(*m) for m in by_training)


def _needs_a_record(home: Path, folders: list[Path], spool_folder: SpoolFolder) -> bool:
    """Tell whether an output directory is sealed, when the model has a record in another place.

    It is not if this command put no weights there. Nor is it if those all lie in folders with a record, and
    it also holds other runs, as `outputs/` may.
    """
    began = spool_folder.launcher.identity.started
    paths = [home / path for path in LocalTree(home).sizes if is_weights(path)] if home.is_dir() else []
    saved = {Path(save.folder) for save in spool_folder.saves()}
    new = [
        path for path in paths if _is_inside(path, saved - {*home.parents}) or path.stat().st_mtime >= began
    ]
    if any(not _is_inside(path, set(folders) - {*home.parents}) for path in new):
        return True
    return bool(new) and (len(new) == len(paths) or (home / MANIFEST_PATH).exists())
