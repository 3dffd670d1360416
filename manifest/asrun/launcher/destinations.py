"""Decides which folders get a training's record: its output directory, and wherever the model was saved."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from asrun.launcher.folder_contents import FolderContents, is_split, trained_models
from asrun.probes.files import saved_folders, uploads
from asrun.publishing import ranks
from asrun.publishing.destination import Destination
from asrun.publishing.launches import LaunchGroup, group
from asrun.publishing.resumes import folders_resumed_from
from asrun.recorder import file_records
from asrun.recorder.file_records import GivenToProgram, OtherNetwork
from asrun.recorder.journal import warn
from asrun.recorder.scratch import holds_much_else, is_scratch
from asrun.recorder.spool import Save, SpoolFolder
from asrun_schema.manifest import MANIFEST_PATH
from asrun_verify.record.file_roles import is_weights, role_of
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


def folders_with_the_model(spool_folder: SpoolFolder, groups: list[LaunchGroup]) -> list[Path]:
    """List the folders into which the command saved the whole of a trained model."""
    models, folders = list(trained_models(groups)), {Path(save.folder) for save in spool_folder.saves()}
    return [
        folder for folder in folders if _may_be_sealed(folder) and FolderContents(folder, models).is_whole
    ]


def destinations_of(spool_folder: SpoolFolder, trained: list[LaunchGroup]) -> list[Destination]:
    """List the folders as they are to be sealed: inner ones first, and the main one last."""
    given, homes = spool_folder.launcher.directory, _homes(spool_folder, trained)
    seen = _folders_of(spool_folder.saves(), trained, homes)
    named = _folders_of(list(_by_other_programs(spool_folder)), trained, homes)
    folders = [folder for folder in dict.fromkeys([*seen, *named]) if folder not in homes]
    groups = {home: ranks.gather(home, spool_folder) for home in homes or folders[:1]}
    ordered = oldest_first(groups)
    # `push_to_hub` saves into a temporary folder, which is gone by now.
    kept = [home for home in homes if given or home.is_dir() or not is_scratch(home / "file")]
    models = list(trained_models(ordered)) if folders else []
    contents = {folder: FolderContents(folder, models) for folder in ([*folders, *kept] if folders else [])}
    # A folder that was only named may be another job's.
    folders = [folder for folder in folders if folder in seen or contents[folder].has_final_weights]
    folders = [f for f in folders if _stands_alone(contents[f], _is_inside(f, [*homes, *folders]))]
    for folder in _of_other_networks(contents, spool_folder):
        warn(f"{folder.name} gets no record: it holds another network than the one that was trained")
        folders, kept = ([each for each in listed if each != folder] for listed in (folders, kept))
    if not given and (folders or uploads.has_uploaded_weights(spool_folder)):
        kept = [home for home in kept if _needs_a_record(home, folders, spool_folder)]
    everywhere = [*sorted(folders, key=lambda folder: len(folder.parts))[::-1], *kept]
    in_parts = bool(folders) and is_split([contents[folder] for folder in everywhere])
    resumed = folders_resumed_from(ordered)
    return [
        Destination(
            folder,
            groups[folder] if folder in kept else ordered,
            [other for other in everywhere if other != folder] if folders else [],
            in_parts,
            [*([] if folder in kept else homes), *(each for each in resumed if each != folder)],
        )
        for folder in everywhere
    ]


def converted_folders(spool_folder: SpoolFolder, destinations: list[Destination]) -> list[Path]:
    """List the other folders into which a training's command converted the model, as GGUF files alone.

    Each is sealed as a step. There are none unless some folder holds the model that they were made from.
    """
    places = dict.fromkeys(save.folder for save in (*spool_folder.saves(), *_by_other_programs(spool_folder)))
    sources = [each.directory for each in destinations if not _holds_only_gguf(each.directory)]
    folders = (Path(place).resolve() for place in places if any(map(_weights_at, sources)))
    outside = (each for each in folders if each not in sources and not _is_inside(each, sources))
    return [each for each in outside if _may_be_sealed(each) and _holds_only_gguf(each)]


def _weights_at(folder: Path) -> list[str]:
    return list(filter(is_weights, os.listdir(folder))) if folder.is_dir() else []


def _holds_only_gguf(folder: Path) -> bool:
    return {os.path.splitext(name)[1] for name in _weights_at(folder)} == {".gguf"}


def _stands_alone(contents: FolderContents, is_inner: bool) -> bool:
    """Tell whether a folder gets a record of its own.

    Checkpoints, and a part of the model as a pipeline has, are judged with the folder that they lie in.
    """
    return (
        (contents.is_whole and not contents.holds_checkpoints)
        if is_inner
        else contents.is_whole or contents.is_some
    )


def _of_other_networks(contents: dict[Path, FolderContents], spool_folder: SpoolFolder) -> list[Path]:
    """List the folders of a teacher or the like, if the trained model was saved as well."""
    noted = {Path(each.path) for each in file_records.read(OtherNetwork, spool_folder)}
    if all(each.is_unrelated for each in contents.values()):
        return []
    others = (folder for folder, each in contents.items() if each.is_unrelated and folder in noted)
    return [folder for folder in others if str(folder) != spool_folder.launcher.directory]


def _by_other_programs(spool_folder: SpoolFolder) -> Iterator[Save]:
    """Find the folders that the command names, or gave to another program, and that got weights meanwhile."""
    named = {each.path for each in file_records.read(GivenToProgram, spool_folder)}
    began = min((path.stat().st_mtime for path in spool_folder.path.glob("*.trains")), default=math.inf)
    for folder in sorted(named | saved_folders.paths_in(spool_folder.words)):
        with suppress(OSError, ValueError), os.scandir(folder) as entries:
            if any(is_weights(entry.name) and entry.stat().st_mtime > began for entry in entries):
                yield Save(folder, "", 0)


def _is_inside(folder: Path, others: Iterable[Path]) -> bool:
    return not set(others).isdisjoint(folder.parents)


def _may_be_sealed(folder: Path) -> bool:
    """Tell whether a folder may get a record.

    Caches, trackers' stores, and folders that hold much else, as the working directory does, may not.
    """
    own = set(folder.parts) - set(Path.cwd().parts)
    is_private = any(part.startswith(".") or part in _OF_A_TRACKER for part in own)
    return folder.is_dir() and not is_private and not holds_much_else(folder)


def _folders_of(saves: list[Save], trained: list[LaunchGroup], homes: list[Path]) -> list[Path]:
    """List the folders of these saves, less checkpoints and all but the last of `epoch_1`, `epoch_2`."""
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
