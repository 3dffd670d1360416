"""Compares the model that trains with the files of its configured base model."""

import os
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from asrun.instrument.evidence import emit, log
from asrun.instrument.tensors import is_whole, on_host, samples_of
from asrun.probes.weights.live_source import LiveSource
from asrun.recorder.kept_models import Kept
from asrun_schema.probe_evidence.weights import BaseMatch, BaseModel
from asrun_verify.artifacts import fingerprint
from asrun_verify.errors import Unobserved
from asrun_verify.readers.tensors.safetensors import read_header
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree
from asrun_verify.tensors.difference import is_equal
from asrun_verify.tensors.source import StoredTensor
from asrun_verify.values.plain_data import plain_data


class ModelFingerprint:
    """Holds a model's fingerprint at one moment, without keeping its parameters alive."""

    def __init__(self, parameters: Iterable[tuple[str, Any]]) -> None:
        named = {name: p for name, p in parameters if is_whole(p) and p.numel()}
        self.spread = dict(zip(named, samples_of(named.values()), strict=True))
        """These samples are taken as the training takes its own, so that the two can be compared."""
        windows = {name: part for name, p in named.items() if (part := fingerprint.window(p.numel()))}
        values = on_host(
            [named[n].detach().reshape(-1)[w.start : w.stop].float().clone() for n, w in windows.items()]
        )
        samples = self.spread | {
            name: fingerprint.WINDOWED + fingerprint.sample(each)
            for name, each in zip(windows, values, strict=True)
        }
        self.tensors: fingerprint.Fingerprint = {
            name: [str(p.dtype).removeprefix("torch."), list(p.shape), samples[name]]
            for name, p in named.items()
        }
        self.parameters = {name: weakref.ref(p) for name, p in named.items()}


def report_loaded(name: str, options: dict[str, Any], loaded: ModelFingerprint) -> None:
    """Record the base model as it was loaded, and note where its files lie, to compare a merge with them."""
    emit(BaseModel(plain_data(name), loaded.tensors), "from_pretrained")
    with suppress(Unobserved, OSError):
        if log().spool_folder and (files := _files_of(name, options)):
            same, different = fingerprint.compare(loaded.tensors, fingerprint.of_base(files))
            if len(same) >= len(different):  # Otherwise these are not the files that were loaded.
                Kept(Path(log().path)).keep_base(files)


def compare(
    name: str, options: dict[str, Any], model: ModelFingerprint, initial: dict[int, str] | None
) -> None:
    """Record which of the model's matrices come from the base's files, and which were replaced since.

    `initial` has the parameters' samples at the first step, by id. It is None if the launch resumed.
    """
    files = None if log().stamp.rank else _files_of(name, options)
    if not (files and (stored := fingerprint.of_base(files))):
        return
    matrices = {key: row for key, row in model.tensors.items() if len(row[1]) > 1}
    known, used = (
        {sample for row in stored.values() for sample in row[2:]},
        {row[2] for row in model.tensors.values()},
    )
    unused = [row[1] for row in stored.values() if row[2] and not used & set(row[2:])]
    own = {key: model.spread[key] for key, row in matrices.items() if row[2] in known}
    replaced = [
        key
        for key, sample in own.items()
        if (initial or {}).get(id(model.parameters[key]()), sample) != sample
    ]
    misplaced = [key for key, row in matrices.items() if key not in own and row[1] in unused]
    unchanged = [key for key in own if key not in replaced] if initial and not _was_loaded_from(files) else []
    edited = [key for key in unchanged if not _is_in_files(key, model, files, stored)]
    emit(BaseMatch(len(matrices), len(own), misplaced, replaced, edited), "the base's files")


def _was_loaded_from(files: Files) -> bool:
    """Tell whether `from_pretrained` was seen to load this very folder, and not one that resembles it."""
    loaded = Kept(Path(log().path)).base() if log().spool_folder else None
    return loaded is not None and os.path.samefile(loaded.tree.location, files.tree.location)


def _is_in_files(key: str, model: ModelFingerprint, files: Files, stored: fingerprint.Fingerprint) -> bool:
    """Compare every element of a live matrix with the stored tensors that have its sample."""
    if (parameter := model.parameters[key]()) is None or not is_whole(parameter):
        return True  # It has been quantised or sharded since it was sampled.
    paths, sample = fingerprint.weight_files(files), model.tensors[key][2]
    alike = (
        StoredTensor(files, path, tensor)
        for path in paths
        for tensor in files.stream(path, read_header)
        if sample in stored[tensor.name][2:]
    )
    return any(is_equal(LiveSource(key, parameter), each) for each in alike)


def _files_of(name: str, options: dict[str, Any]) -> Files | None:
    """Open the base's folder, which may be in the Hub's cache. Nothing is downloaded."""
    folder = name
    if not os.path.isdir(folder) and (hub := sys.modules.get("huggingface_hub")):
        with suppress(Exception):
            place = {key: options.get(key) for key in ("cache_dir", "revision")}
            folder = os.path.dirname(hub.try_to_load_from_cache(name, "config.json", **place))
    files = Files(LocalTree(folder)) if os.path.isdir(folder) else None
    # An adapter's folder names its base, and holds none of it.
    return files if files and "adapter_config.json" not in files else None
