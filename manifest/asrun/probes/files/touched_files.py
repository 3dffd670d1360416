"""Tells the file log of the files that libraries open natively, which the audit hook does not see."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from asrun.instrument.file_log import FileLog
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun_schema.probe_evidence.chain import Input
from asrun_schema.probe_evidence.inputs import FileOpened


class NativeOpens(Watcher):
    """Wraps the functions of safetensors and HDF5 that open a file."""

    def hooks(self) -> Sequence[Hook]:
        return [
            Hook("safetensors.torch", _install_safetensors, [Input]),
            Hook("safetensors.numpy", _install_safetensors, [Input]),
            Hook("h5py._hl.files", _install_h5py, [FileOpened]),
        ]


def note(file: object, written: bool = False) -> None:
    """Log a file that a library opens natively. Anything but a path is passed over."""
    SESSION.watcher(FileLog).add_native(file, written)


def _install_safetensors(module: ModuleType) -> None:
    wrap(module, "load_file", lambda filename, *_, **__: note(filename), Input)
    wrap(module, "save_file", lambda _tensors, filename, *_, **__: note(filename, written=True), Input)


def _install_h5py(module: ModuleType) -> None:
    wrap(module.File, "__init__", _opening_hdf5, FileOpened)


def _opening_hdf5(_file: Any, name: Any, mode: str = "r", *_: Any, **__: Any) -> Watch:
    yield
    note(name, written=mode not in ("r", "r+"))
