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
from asrun_verify.artifacts.saved_models import plain_name
from asrun_verify.errors import Unobserved
from asrun_verify.readers.tensors.safetensors import read_header
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree
from asrun_verify.tensors.difference import is_equal
from asrun_verify.tensors.source import StoredTensor, TensorSource
from asrun_verify.tensors.views import slice_of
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
    name: str, options: dict[str, Any], loaded: ModelFingerprint, model: Any, initial: dict[int, str] | None
) -> None:
    """Record which of the model's matrices come from the base's files, and which were replaced since.

    `initial` has the parameters' samples at the first step, by id. It is None if the launch resumed.
    """
    files = None if log().stamp.rank else _files_of(name, options)
    if not (files and (stored := fingerprint.of_base(files))):
        return
    matrices = {key: row for key, row in loaded.tensors.items() if len(row[1]) > 1}
    by_sample, used = _by_sample(files, stored), {row[2] for row in loaded.tensors.values()}
    unused = [row[1] for row in stored.values() if row[2] and not used & set(row[2:])]
    own = {key: by_sample[row[2]] for key, row in matrices.items() if row[2] in by_sample}
    misplaced = [key for key, row in matrices.items() if key not in own and row[1] in unused]
    match = BaseMatch(len(matrices), len(own), misplaced, [], [], 0 if initial else len(own))
    if initial:
        _compare_elements(match, own, loaded, model, initial)
    emit(match, "the base's files")


def _by_sample(files: Files, stored: fingerprint.Fingerprint) -> dict[str, list[TensorSource]]:
    found: dict[str, list[TensorSource]] = {}
    for path in fingerprint.weight_files(files):
        for tensor in files.stream(path, read_header):
            for sample in set(stored[tensor.name][2:]):
                found.setdefault(sample, []).append(StoredTensor(files, path, tensor))
    return found


def _compare_elements(
    match: BaseMatch,
    own: dict[str, list[TensorSource]],
    loaded: ModelFingerprint,
    model: Any,
    initial: dict[int, str],
) -> None:
    """Compare all of each matrix with the stored tensors that had its sample, and add to `match`."""
    now = {plain_name(key): p for key, p in model.named_parameters()}
    held, compared, sampled = set(map(id, now.values())) | initial.keys(), 0, 0
    for key, alike in own.items():
        first = loaded.parameters[key]()
        parameter = first if id(first) in held else now.get(plain_name(key))
        if parameter is None:  # The script has taken it out of the model.
            continue
        if not is_whole(parameter):  # It has been quantised or sharded since it was loaded.
            sampled += 1
            continue
        compared += 1
        was_resized = list(parameter.shape) != loaded.tensors[key][1]
        is_changed = parameter is first and initial.get(id(first), loaded.spread[key]) != loaded.spread[key]
        live = LiveSource(key, parameter)
        if is_changed and not was_resized:
            match.replaced.append(key)
        elif not any(_has_rows_of(live, each) if was_resized else is_equal(live, each) for each in alike):
            if parameter is first:
                (match.replaced if is_changed else match.edited).append(key)
            else:  # Another parameter under the same name is a new head, which is expected.
                match.from_base -= 1
    match.sampled = sampled if compared else len(own)


def _has_rows_of(live: TensorSource, stored: TensorSource) -> bool:
    """Tell whether a matrix that was resized, as for new tokens, still has the rows that it kept."""
    if live.shape[1:] != stored.shape[1:]:
        return False
    rows = min(live.shape[0], stored.shape[0])
    return is_equal(slice_of(live, 0, rows), slice_of(stored, 0, rows))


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
