"""Watches the calls that save weights, to record what they were given and where it goes."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from asrun.instrument.evidence import emit, log
from asrun.instrument.file_log import FileLog
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes import interruptions
from asrun.probes.files.output_directory import OutputDirectory, path_of
from asrun.probes.files.saved_folders import SavedFolders
from asrun.probes.weights import state_dicts
from asrun.publishing.output_files import place_of
from asrun.recorder.file_records import OtherNetwork
from asrun_schema.probe_evidence.training import Ability
from asrun_schema.probe_evidence.weights import SaveCall
from asrun_verify.values.plain_data import publishable

if TYPE_CHECKING:
    from asrun.instrument.training import Training

_MOST_SAMPLES = 16
_DEEPEST = 8


class Saves(Watcher):
    """Records each save of weights, and tells the training, the output directory and the saved folders."""

    def __init__(self) -> None:
        self.last_saved: object = None
        """The journal of the training that saved last."""
        self.after_save_pretrained: list[Callable[[Training, Any, Path], None]] = []
        """Each is called with the latest training, the model and the folder, once that call has succeeded."""
        self._depth = 0
        """Above 0 while a save is under way, which may call another, as `save_pretrained` does."""

    def hooks(self) -> Sequence[Hook]:
        return [
            Hook("torch", _install_torch, [SaveCall]),
            Hook("safetensors.torch", _install_safetensors, [SaveCall]),
        ]

    def watch(self, payload: Any, path: Path | None, folder: Path | None, writes: bool = True) -> Watch:
        """Watch one call that saves the payload as `path` in `folder`. Both are None for a buffer.

        `writes` is false for a call that chooses what to save, and leaves the writing to another.
        """
        SESSION.settle()
        current = SESSION.latest
        if current is None or not current.steps or current.log is not log():
            if folder:  # Another process of the command may have trained.
                SESSION.watcher(SavedFolders).note(folder)
            return
        if writes and (given := list(_named_tensors(payload))):
            current.send("on_saved_tensors", given)
        weights = _weights_in(payload)
        if not weights and (self._depth or path != folder or path is None):
            return
        self.last_saved = current.log
        _record_call(current, weights, path)
        if self._depth:
            return
        if folder:
            SESSION.watcher(SavedFolders).note(folder)
            if _is_another_network(weights, current):
                SESSION.watcher(FileLog).spool(OtherNetwork(str(folder.resolve())))
        interruptions.note_save(current.log)
        state_dicts.used(weights)
        current.saving()
        if not current.runs_loop:
            SESSION.watcher(OutputDirectory).saved(path, folder)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if not current.plan.can(Ability.REPORTS_EVENTS) and not current.ended:
            current.checkpoint()
        if folder and not writes:
            for listener in self.after_save_pretrained:
                listener(current, payload, folder)


def _install_torch(torch: ModuleType) -> None:
    wrap(torch, "save", _torch_save, SaveCall)
    if hasattr(torch.jit.RecursiveScriptModule, "save"):  # Not with PYTORCH_JIT=0.
        wrap(torch.jit.RecursiveScriptModule, "save", _script_save, SaveCall)
    wrap(torch.optim.Optimizer, "__init__", _building_optimizer, SaveCall)


def _install_safetensors(module: ModuleType) -> None:
    # If PEFT was imported before the recording began, it calls the function by a name of its own.
    peft = sys.modules.get("peft.peft_model")
    if peft and getattr(peft, "safe_save_file", None) is module.save_file:
        wrap(peft, "safe_save_file", _save_file, SaveCall)
    wrap(module, "save_file", _save_file, SaveCall)
    wrap(module, "save", _save_to_bytes, SaveCall)


def _building_optimizer(*_: Any, **__: Any) -> None:
    SESSION.watcher(OutputDirectory).begin()


def _torch_save(obj: Any, f: Any = None, *_: Any, **__: Any) -> Watch:
    path = path_of(f)
    yield from SESSION.watcher(Saves).watch(obj, path, path and path.parent)
    if path:
        SESSION.watcher(OutputDirectory).written(path.resolve())


def _script_save(_model: Any, f: Any, **_: Any) -> None:
    """Note the file that TorchScript saves, which it opens natively."""
    if path := path_of(f):
        SESSION.watcher(OutputDirectory).written(path.resolve())


def _save_file(tensors: Any, filename: Any, *_: Any, **__: Any) -> Watch:
    return SESSION.watcher(Saves).watch(tensors, Path(filename), Path(filename).parent)


def _save_to_bytes(tensors: Any, *_: Any, **__: Any) -> Watch:
    return SESSION.watcher(Saves).watch(tensors, None, None)


def save_pretrained(model: Any, save_directory: Any, *_: Any, **__: Any) -> Watch:
    """Watch a library's `save_pretrained`."""
    return SESSION.watcher(Saves).watch(model, Path(save_directory), Path(save_directory), writes=False)


def _named_tensors(payload: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the tensors of any dtype in the payload, under the names that its file will give them."""
    import torch

    from asrun.instrument.tensors import plain_data_of

    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(payload, torch.nn.Module):
        items = [*payload.named_parameters(), *payload.named_buffers()]
    elif isinstance(payload, dict) and "param_groups" not in payload:
        items = dict.items(payload)
    elif type(payload) in (list, tuple) and payload and not isinstance(payload[0], (int, float, str)):
        items = enumerate(payload)
    elif (data := plain_data_of(payload)) is not None and data.numel():
        yield name, data
    for key, value in items if depth < _DEEPEST else ():
        yield from _named_tensors(value, f"{name}.{key}".lstrip("."), depth + 1)


def _weights_in(payload: Any, depth: int = 0) -> list[Any]:
    """List the tensors of any state dict in the payload. An optimizer's or a sampler's state has none."""
    import torch

    from asrun.instrument.tensors import is_whole

    if isinstance(payload, torch.nn.Module):
        return [p for p in payload.parameters() if is_whole(p)]
    if not isinstance(payload, Mapping) or depth > 2 or "param_groups" in payload:
        return []
    own = [
        v for k, v in payload.items() if isinstance(k, str) and isinstance(v, torch.Tensor) and is_whole(v)
    ]
    own = own if any(tensor.ndim for tensor in own) else []  # Scalars alone are a checkpoint's loss or score.
    return own + [t for value in payload.values() for t in _weights_in(value, depth + 1)]


def _is_another_network(weights: list[Any], current: "Training") -> bool:
    """Tell whether these are the tensors of a network that was there all along, and is not the model.

    A copy of the untrained model counts only as the framework's reference. Any other may be a best model or
    an average that was never updated.
    """
    from asrun.instrument.tensors import is_whole, samples_of
    from asrun.probes.weights.parameters import tracker_of

    saved, model = {tensor.data_ptr() for tensor in weights if tensor.ndim > 1}, current.model()

    def is_saved(parameters: Iterable[Any]) -> bool:
        return any(p is not None and is_whole(p) and p.data_ptr() in saved for p in parameters)

    if model is None or not saved or is_saved(model.parameters()):
        return False
    if (reference := current.reference()) is not None and is_saved(reference.parameters()):
        return True
    tracker, first = tracker_of(current), next(tensor for tensor in weights if tensor.ndim > 1)
    if tracker and samples_of([first])[0] in tracker.initial().values():
        return False
    modules = (module for held in current.earlier_modules if (module := held()) is not None)
    return any(is_saved(module._parameters.values()) for module in modules)


def _record_call(current: "Training", weights: list[Any], path: Path | None) -> None:
    """Record a save with samples of a few tensors of a trained one's shape, enough to know the file by."""
    from asrun.instrument.tensors import samples_of

    model = current.model()
    shapes = set() if model is None else {p.shape for p in model.parameters() if p.requires_grad}
    alike = [t for t in weights if t.ndim > 1 and t.shape in shapes] or [t for t in weights if t.numel()]
    samples = samples_of(alike[:: -(len(alike) // _MOST_SAMPLES + 1)])
    named = (publishable(str(path)), place_of(path)) if path else (None, None)
    emit(SaveCall(current.log.steps_done, samples, *named), "the save")
