"""Lets a trial that works in copies have worker processes, while the kernel refuses it all of /dev/shm.

Semaphores and shared tensors are files in /dev/shm, where people also keep data and caches. The kernel cannot
allow the one and refuse the other, so forked workers get theirs from memory that has no name. What needs a
name, as spawned workers and NCCL do, still fails; `may_be_let_in` decides whether such a trial is run again.
"""

import ctypes
import mmap
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import islice
from types import ModuleType
from typing import Any

from asrun.recorder import imports

FOLDER = "/dev/shm"
_MAY_NAME_A_PATH = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".cfg", ".ini", ".env")
_MOST_FILES, _LARGEST_FILE = 20_000, 1 << 20


def use_memory_without_names() -> None:
    if sys.platform == "linux":
        _replace_semaphores()
        imports.after_import("torch.storage", _replace_shared_tensors)
        for module in ("multiprocessing.heap", "multiprocess.heap"):  # They then use the temporary folder.
            imports.after_import(module, lambda heap: heap.Arena._dir_candidates.clear())


def _replace_semaphores() -> None:
    module = import_module("_multiprocessing")
    named: Any = module.SemLock
    pages = []

    class SemLock(named):  # type: ignore[misc]
        def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
            if not unlink:  # A spawned process will open it by its name.
                return named(kind, value, maxvalue, name, unlink)
            pages.append(page := mmap.mmap(-1, mmap.PAGESIZE))
            address = ctypes.addressof(ctypes.c_char.from_buffer(page))
            ctypes.CDLL(None).sem_init(ctypes.c_void_p(address), 1, value)
            return named._rebuild(address, kind, maxvalue, None)

    vars(module)["SemLock"] = SemLock


def _replace_shared_tensors(module: ModuleType) -> None:
    storage = module.UntypedStorage
    share, copies = storage._share_fd_cpu_, list[Any]()

    def new(size: int) -> Any:
        with open(os.memfd_create("tensor"), "wb") as file:
            file.truncate(size)
            return storage._new_shared_fd_cpu(file.fileno(), size)

    def shared(own: Any) -> Any:
        """Share a storage. A loader's worker only hands its tensors over, so there a copy serves as well."""
        if own.is_shared() or sys.modules["torch.utils.data"].get_worker_info() is None:
            return share(own)
        copies[:] = [new(own.nbytes()).copy_(own)]  # Kept until its descriptor has been sent.
        return share(copies[0])

    storage._new_using_fd_cpu, storage._share_fd_cpu_ = staticmethod(new), shared


def was_needed(output: str) -> bool:
    """Tell whether a trial failed for want of a named semaphore, or of named shared memory."""
    return bool(re.search(rf"SemLock|shm_open|shared.memory|{FOLDER}/nccl-", output))


def may_be_let_in(command: list[str]) -> bool:
    """Tell whether nothing of the job names /dev/shm: its arguments, environment, code, configs and links."""
    texts = [*command, *os.environ.values()]
    return not any(FOLDER in text for text in texts) and not any(map(_names_it, [*command, *_files()]))


def _files() -> Iterator[str]:
    def every() -> Iterator[str]:
        for folder, inner, names in os.walk(os.curdir):
            inner[:] = [] if "pyvenv.cfg" in names else [name for name in inner if not name.startswith(".")]
            yield from (os.path.join(folder, name) for name in (*inner, *names))

    return islice(every(), _MOST_FILES)


def _names_it(path: str) -> bool:
    with suppress(OSError, ValueError):
        if os.path.islink(path) and os.path.realpath(path).startswith(FOLDER):
            return True
        if path.endswith(_MAY_NAME_A_PATH) and os.path.isfile(path):
            with open(path, "rb") as file:
                return FOLDER.encode() in file.read(_LARGEST_FILE)
    return False
