"""Calls that save weights: what the live model held at that moment, and where the output goes."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from asrun.probes import snapshots
from asrun.probes.patching import Watch, emit, guarded, log, wrap
from asrun.recorder import publishing
from asrun.recorder.atomic import write_whole
from asrun.recorder.spool import SpoolFolder
from asrun_schema.probe_evidence import SaveCall

_MOST_SAVES = 200
_MOST_SAMPLES = 2000
_saves = 0
_depth = 0


def install_torch(torch: ModuleType) -> None:
    wrap(torch, "save", _torch_save, "saved")


def install_safetensors(module: ModuleType) -> None:
    wrap(module, "save_file", _save_file, "saved")


def _torch_save(obj: Any, f: Any = None, *_: Any, **__: Any) -> Watch:
    yield from saving(Path(f).parent if isinstance(f, (str, os.PathLike)) else None, obj)


def _save_file(tensors: Any, filename: Any, *_: Any, **__: Any) -> Watch:
    yield from saving(Path(filename).parent)


def save_pretrained(_model: Any, save_directory: Any, *_: Any, **__: Any) -> Watch:
    yield from saving(Path(save_directory))


def saving(folder: Path | None, payload: Any = None) -> Watch:
    global _depth
    from asrun.probes import training

    current = training.current
    if _depth or current is None or not current.steps or current.log is not log():
        return
    weights = _weights_in(payload, current)
    if payload is not None and not weights:
        return
    snapshots.used(weights)
    _note(current, weights)
    if folder and current.plan.framework == "plain" and folder.resolve() != Path.cwd():
        learn_directory(folder, widen=True)
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
    if current.plan.framework != "transformers" and not current.ended:
        checkpoint(current)


def _weights_in(payload: Any, current: Any, depth: int = 0) -> list[Any]:
    """The tensors of any state dict in the payload: an optimizer's or a sampler's state has none."""
    import torch

    from asrun.probes.weights import is_whole

    if isinstance(payload, torch.nn.Module):
        return [p for p in payload.parameters() if is_whole(p)]
    if not isinstance(payload, Mapping) or depth > 2 or "param_groups" in payload:
        return []
    own = [
        v for k, v in payload.items() if isinstance(k, str) and isinstance(v, torch.Tensor) and is_whole(v)
    ]
    own = own if any(tensor.ndim for tensor in own) else []  # Scalars alone are a checkpoint's loss or score.
    return own + [t for value in list(payload.values())[:64] for t in _weights_in(value, current, depth + 1)]


def _note(current: Any, weights: list[Any]) -> None:
    global _saves
    from asrun.probes.weights import samples_of

    _saves += 1
    if current.movement and (current.ended or _saves <= _MOST_SAVES):
        emit(SaveCall(current.log.steps_done, samples_of(weights[:_MOST_SAMPLES])), "the save")


def learn_directory(folder: Path, widen: bool = False) -> None:
    """A plain loop that saves into several folders has their common parent as its output."""
    current = log()
    if current.part is not None:
        path, folder = current.part / f"{current.stamp.id}.directory", folder.resolve()
        if widen and path.exists():
            common = Path(os.path.commonpath([folder, os.fsdecode(path.read_bytes())]))
            folder = folder if Path.cwd().is_relative_to(common) else common
        write_whole(path, os.fsencode(folder))


def checkpoint(current: Any) -> None:
    """Publish the record so far, unsealed, so that it travels with the checkpoint."""
    with guarded("checkpoint"):
        current.report(rates=True)
        part = SpoolFolder.inherited()
        named = part and (part.launcher.directory or part.directories().get(current.log.stamp.id))
        if part and named and current.log.stamp.rank == 0 and os.path.isdir(named) and current.publishes():
            publishing.publish(Path(named), publishing.launches_of(Path(named), part), part.launcher.policy)
