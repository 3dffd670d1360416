"""Tells the file log of the files that libraries open natively, which the audit hook does not see."""

import inspect
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from asrun.instrument.file_log import FileLog
from asrun.instrument.patch import Watch, watched, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun_schema.probe_evidence.chain import Input
from asrun_schema.probe_evidence.inputs import FileOpened


class NativeOpens(Watcher):
    """Wraps the functions of safetensors and HDF5 that open a file."""

    def hooks(self) -> Sequence[Hook]:
        return [
            Hook("safetensors", _install_safe_open, [Input]),
            Hook("safetensors.torch", _install_safetensors, [Input]),
            Hook("safetensors.numpy", _install_safetensors, [Input]),
            Hook("h5py._hl.files", _install_h5py, [FileOpened]),
        ]


def note(file: object, written: bool = False) -> None:
    """Log a file that a library opens natively. Anything but a path is passed over."""
    SESSION.watcher(FileLog).add_native(file, written)


def _install_safe_open(module: ModuleType) -> None:
    """Put a class in the place of `safe_open`, a native class that cannot be wrapped or subclassed.

    Calling it gives the library's own object, and `isinstance` and annotations work as before.
    """
    native = module.safe_open
    opened = watched(native, lambda filename=None, *_, **__: note(filename), Input)

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return opened(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, native)

        def __getattr__(cls, name: str) -> Any:
            return getattr(native, name)

        @property
        def __signature__(cls) -> object:  # From Python 3.13, `inspect` does not follow a class's wrapping.
            return inspect.signature(native)

    members = {"__module__": module.__name__, "__doc__": native.__doc__, "__wrapped__": native}
    vars(module)["safe_open"] = StandIn(native.__name__, (), members)


def _install_safetensors(module: ModuleType) -> None:
    wrap(module, "load_file", lambda filename, *_, **__: note(filename), Input)
    wrap(module, "save_file", lambda _tensors, filename, *_, **__: note(filename, written=True), Input)


def _install_h5py(module: ModuleType) -> None:
    wrap(module.File, "__init__", _opening_hdf5, FileOpened)


def _opening_hdf5(_file: Any, name: Any, mode: str = "r", *_: Any, **__: Any) -> Watch:
    yield
    note(name, written=mode not in ("r", "r+"))
