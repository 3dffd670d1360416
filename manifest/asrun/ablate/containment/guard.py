"""Refuses Python's own writes elsewhere, and its connections, in a trial that works in copies.

The kernel refuses such writes too where it has Landlock. This also gives a linked file a copy of its own
before it is written, and a clear error.
"""

import errno
import functools
import os
import shutil
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from asrun.ablate.containment import shared_memory
from asrun.recorder import imports

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_ENTRIES: dict[str, list[tuple[int, int | None]]] = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
    "shutil.rmtree": [(0, None)],
}
"""The audit events that change a folder's entries: the places of each path and of its folder's descriptor."""
_CONTENTS = ("os.truncate", "os.chmod", "os.chown", "os.utime")
_RANKS = ("torch", "accelerate", "deepspeed", "lightning", "lightning_fabric", "pytorch_lightning")


class Guard:
    """Raises before a forbidden access. It has its own audit hook, as the recorder's lets no error out."""

    def __init__(self, folder: str) -> None:
        self._folders = (f"{folder}/", "/proc/")

    def install(self) -> None:
        sys.addaudithook(self._audit)
        shared_memory.use_memory_without_names()
        imports.after_import("torch.serialization", self._watch_torch)
        imports.after_import("safetensors", self._watch_safetensors)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if (event == "open" and args[2] & _WRITING) or event in _CONTENTS:
            self._before_writing(args[0])
        elif event in _ENTRIES:
            for path, descriptor in _ENTRIES[event]:
                if descriptor is None or args[descriptor] in (None, -1) or os.path.isabs(args[path]):
                    self._before_changing(event, os.path.abspath(os.fsdecode(args[path])))
        elif event in ("socket.connect", "socket.sendto") and args[0].family != socket.AF_UNIX:
            _refuse_unless_a_rank()

    def _before_changing(self, event: str, path: str) -> None:
        if not (event == "os.mkdir" and os.path.lexists(path)):
            self._require_inside(
                os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            )

    def _before_writing(self, given: Any) -> None:
        if not isinstance(given, (str, bytes, os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(given))
        real = os.path.realpath(path)
        if Path(real).is_char_device():
            return
        if not real.startswith(self._folders) and os.path.islink(path) and os.path.isfile(real):
            os.remove(path)
            shutil.copy2(real, path)
        else:
            self._require_inside(real)

    def _require_inside(self, real: str) -> None:
        if not real.startswith(self._folders):
            reason = "a trial of `manifest ablate` may write only in the working directory and in --dir"
            raise PermissionError(errno.EACCES, reason, real)

    def _watching(self, write: Callable[..., Any], place: int) -> Callable[..., Any]:
        @functools.wraps(write)
        def watched(*args: Any, **options: Any) -> Any:
            self._before_writing(args[place] if len(args) > place else options.get("filename"))
            return write(*args, **options)

        return watched

    def _watch_torch(self, module: ModuleType) -> None:
        """Guard torch's writer, which opens its file natively, as that of safetensors does."""
        vars(module)["_open_zipfile_writer"] = self._watching(module._open_zipfile_writer, 0)

    def _watch_safetensors(self, module: ModuleType) -> None:
        vars(module)["serialize_file"] = self._watching(module.serialize_file, 1)


def _refuse_unless_a_rank() -> None:
    """Refuse a connection unless a launcher or a rank makes it.

    Launchers try a port to see whether it is free. A tracker's server may be on this machine too.
    """
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "socket":
        frame = frame.f_back
    if str(frame.f_globals.get("__name__")).partition(".")[0] not in _RANKS:
        raise OSError(errno.ENETUNREACH, "a trial of `manifest ablate` has no network")
