"""Takes the evidence that needs a training's base files: their checksums, and the comparison of a merge."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from asrun.publishing import sites
from asrun.publishing.launches import LaunchGroup
from asrun.recorder.atomic import write_whole
from asrun.recorder.kept_models import AdapterNote, Kept
from asrun_schema import evidence as rows
from asrun_schema.probe_evidence.merges import BaseChecksums, MergeInTraining
from asrun_schema.values import pack
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.errors import Unobserved
from asrun_verify.judging.crashes import raise_if_asked
from asrun_verify.record.file_roles import is_weights, role_of
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree
from asrun_verify.tensors.base_checksums import checksums_of

_SITES = {BaseChecksums.name: sites.BASE_CHECKSUMS, MergeInTraining.name: sites.MERGE_IN_TRAINING}


def rows_of(directory: Path, launch: LaunchGroup) -> list[rows.Row]:
    """Return these rows for a launch. What cannot be worked out costs only the checks that need it."""
    kept, found = Kept(launch.first.path), list[rows.Row]()
    for name, values in (
        (BaseChecksums.name, _checksums(kept)),
        (MergeInTraining.name, _merges(directory, kept)),
    ):
        try:
            if taken := [rows.Observation(_SITES[name], pack(msgspec.to_builtins(each))) for each in values]:
                found += [rows.Site(_SITES[name], name, "probe", "the base model's files"), *taken]
        except (Unobserved, OSError) as reason:
            found.append(rows.Trouble(name, str(reason)[:300]))
        except Exception as error:  # The training's record is worth more.
            raise_if_asked(error)
            found.append(rows.Trouble(name, f"{type(error).__name__}: {error}"[:300], failed=True))
    return found


def _checksums(kept: Kept) -> Iterator[BaseChecksums]:
    """Yield the checksums of the base's files, which are read once however often the launch is published."""
    if not kept.checksums.is_file() and (base := kept.base()):
        write_whole(kept.checksums, msgspec.json.encode(BaseChecksums(checksums_of(base))))
    if kept.checksums.is_file():
        yield msgspec.json.decode(kept.checksums.read_bytes(), type=BaseChecksums)


def _merges(directory: Path, kept: Kept) -> Iterator[MergeInTraining]:
    """Compare each model that ships without an adapter's tensors with the base plus the kept adapter."""
    if (note := kept.note()) is None or not directory.is_dir():
        return
    files, shards = Files(LocalTree(directory)), dict[str, list[str]]()
    for path in files.tree.sizes:
        if is_weights(path) and role_of(path) == "shipped":
            shards.setdefault(re.sub(r"-\d+-of-\d+", "", path), []).append(path)
    yield from filter(None, (_merge(files, paths, kept, note) for paths in shards.values()))


def _merge(files: Files, paths: list[str], kept: Kept, note: AdapterNote) -> MergeInTraining | None:
    from asrun_verify.tensors.adapter_parts import part_of
    from asrun_verify.tensors.model_comparison import Model, compare_merge, model_in
    from asrun_verify.tensors.source import tensors_of_file

    try:
        tensors = {name: each for path in paths for name, each in tensors_of_file(files, path).items()}
    except Unobserved:
        return None  # The check of the saved weights says why the file cannot be read.
    if not tensors or any(part_of(name) or "lora" in name for name in tensors):
        return None
    config = Directory(files).mapping(paths[0][: paths[0].rfind("/") + 1] + "config.json")
    base = model_in(folder) if (folder := kept.base()) else Model({}, config)
    adapter = Model(tensors_of_file(Files(LocalTree(kept.adapter)), kept.adapter.name), note.config)
    evidence, right = compare_merge(Model(tensors, config), base, adapter)
    return MergeInTraining(paths, evidence, right, note.parameters)
