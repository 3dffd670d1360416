"""Contains a trial where there are no namespaces.

The trial works in a copy of the user's folders, and may write nowhere else.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asrun.ablate.containment import kernel, shared_memory
from asrun.ablate.messages import HostSite, Order

LARGEST_COPY = 16 << 20
"""A larger file is linked, if the kernel can refuse a write through the link."""
MOST_BYTES = 4 << 30
_LINKED_WHOLE = ("pyvenv.cfg", "conda-meta")
_CACHES = ("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "MPLCONFIGDIR", "HF_MODULES_CACHE", "NUMBA_CACHE_DIR")


def datasets_cache() -> str:
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", f"{caches}/huggingface")
    return os.path.realpath(os.path.expanduser(os.environ.get("HF_DATASETS_CACHE", f"{home}/datasets")))


def _devices() -> Iterator[str]:
    """List the devices that a training may write to, such as GPUs and /dev/null."""
    yield from filter(os.path.isdir, ["/dev/pts"])  # Terminals come and go.
    for folder, inner, names in os.walk("/dev"):
        inner[:] = [name for name in inner if not os.path.ismount(os.path.join(folder, name))]
        paths = (Path(folder, name) for name in names)
        yield from (str(path) for path in paths if not path.is_symlink() and path.is_char_device())


class Copies:
    """One host's copies. They lie at the same place in every trial, so that paths do not differ."""

    def __init__(self, site: HostSite) -> None:
        self._site, self._prefix = site, f"{site.folder}/files"
        self._roots = [a for a in site.roots if not any(a.startswith(f"{b}/") for b in site.roots)]
        self._pattern = re.compile(rf"(?<![\w./-])({'|'.join(map(re.escape, self._roots))})(?![\w.-])")
        self._stamps: dict[str, int] = {}
        self._may_link = kernel.can_restrict_writes()

    def path(self, real: str) -> str:
        """Change the paths of the user's folders in a text to those of the copies."""
        return self._pattern.sub(lambda found: self._prefix + found[1], real)

    def real(self, text: str) -> str:
        """Change the paths of the copies in a text back to the user's."""
        return text.replace(self._prefix, "")

    def environment(self) -> dict[str, str]:
        temporary = f"{self._site.folder}/tmp"
        moved = {name: self.path(value) for name, value in os.environ.items()}
        own = {"TMPDIR": temporary, **{name: f"{temporary}/{name.lower()}" for name in _CACHES}}
        return moved | own | {"HF_DATASETS_CACHE": self.path(datasets_cache())}

    def fill(self) -> None:
        """Copy the user's folders afresh."""
        shutil.rmtree(self._prefix, ignore_errors=True)
        os.makedirs(f"{self._site.folder}/tmp", exist_ok=True)
        self._stamps, self._bytes = {}, 0
        for root in self._roots:
            os.makedirs(os.path.dirname(self._prefix + root), exist_ok=True)
            self._copy(root)

    def enter(self, order: Order) -> None:
        """Move this process into fresh copies, and let the kernel refuse other writes if it can."""
        self.fill()
        os.chdir(self.path(self._site.cwd))
        if self._may_link:
            kernel.restrict_writes(
                [self._site.folder, "/proc", *_devices(), *[shared_memory.FOLDER] * order.shares_memory]
            )

    def _copy(self, real: str) -> None:
        target = self._prefix + real
        with suppress(PermissionError, FileNotFoundError):
            if os.path.islink(real):
                os.symlink(self.path(os.path.realpath(real)), target)
            elif self._is_linked(real):
                os.symlink(real, target)
            elif os.path.isdir(real) and real != os.path.dirname(self._site.folder):
                os.mkdir(target)
                for name in os.listdir(real):
                    self._copy(os.path.join(real, name))
            elif os.path.isfile(real):
                self._count(real)
                self._stamps[target] = os.stat(shutil.copy2(real, target)).st_mtime_ns

    def _is_linked(self, real: str) -> bool:
        if os.path.isdir(real):
            is_environment = any(os.path.exists(os.path.join(real, name)) for name in _LINKED_WHOLE)
            return is_environment or real.endswith("/.git/objects")
        return self._may_link and os.path.getsize(real) > LARGEST_COPY

    def _count(self, real: str) -> None:
        self._bytes += os.path.getsize(real)
        if self._bytes > MOST_BYTES:
            raise RuntimeError(
                "this machine allows no user namespace, so each trial needs a copy of the working directory "
                f"and the `datasets` cache, and they hold over {MOST_BYTES >> 30} GiB"
            )

    def written(self) -> Iterator[str]:
        for folder, _, names in os.walk(self._prefix):
            for path in (os.path.join(folder, name) for name in names):
                is_file = os.path.isfile(path) and not os.path.islink(path)
                if is_file and os.stat(path).st_mtime_ns != self._stamps.get(path):
                    yield path
