"""Compares the model that trains with the files of its configured base model."""

import os
import sys
import weakref
from contextlib import suppress
from typing import Any

from asrun.instrument.evidence import emit, log
from asrun.instrument.tensors import is_whole, on_host, samples_of
from asrun_schema.probe_evidence.weights import BaseMatch, BaseModel
from asrun_verify.artifacts import fingerprint
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree
from asrun_verify.values.plain_data import plain_data


class ModelFingerprint:
    """Holds a model's fingerprint at one moment, without keeping its parameters alive."""

    def __init__(self, model: Any) -> None:
        named = {name: p for name, p in model.named_parameters() if is_whole(p) and p.numel()}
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


def report_loaded(name: str, loaded: ModelFingerprint) -> None:
    """Record the base model as it was loaded, so that a later merge can be compared with it."""
    emit(BaseModel(plain_data(name), loaded.tensors), "from_pretrained")


def compare(
    name: str, options: dict[str, Any], model: ModelFingerprint, initial: dict[int, str] | None
) -> None:
    """Record which of the model's matrices come from the base's files, and which were replaced since.

    `initial` has the parameters' samples at the first step, by id. It is None if the launch resumed.
    """
    stored = {} if log().stamp.rank else _stored(name, options)
    if not stored:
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
    emit(BaseMatch(len(matrices), len(own), misplaced, replaced), "the base's files")


def _stored(name: str, options: dict[str, Any]) -> fingerprint.Fingerprint:
    """Read the base's fingerprint from its folder, or from the Hub's cache. Nothing is downloaded."""
    folder = name
    if not os.path.isdir(folder) and (hub := sys.modules.get("huggingface_hub")):
        with suppress(Exception):
            place = {key: options.get(key) for key in ("cache_dir", "revision")}
            folder = os.path.dirname(hub.try_to_load_from_cache(name, "config.json", **place))
    files = Files(LocalTree(folder)) if os.path.isdir(folder) else None
    # An adapter's folder names its base, and holds none of it.
    return fingerprint.of_base(files) if files and "adapter_config.json" not in files else {}
