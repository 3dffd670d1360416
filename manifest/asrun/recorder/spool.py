"""Where evidence waits while the output directory may be unknown, wiped or being uploaded.

A spool holds one folder for each launcher: a `manifest run`, or a process that called
`asrun.start`. The spool is private to the machine's user and is never published, so it may hold paths.
"""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from asrun.recorder.atomic import write_whole
from asrun_schema.evidence import Stamp
from asrun_schema.manifest import Identity

PART_VARIABLE = "ASRUN_PART"
TRIAL_VARIABLE = "ASRUN_TRIAL"
"""Set in a trial of `manifest ablate`, which is not recorded."""
EXPERIMENTS = "experiments.json"
"""A file in a spool folder, with the experiments that hold for its launch."""
TOUCHED = "touched"
"""Begins the name of the files in a spool folder that list the paths which were opened."""
STOP = "stop"
"""A file in a spool folder that tells every rank and launcher to stop."""
SAVED_HERE = "saved-here"
"""A file in a spool folder that says that weights were saved into the working directory itself."""
_FOLDER = ".asrun"


class Launcher(msgspec.Struct, omit_defaults=True):
    """What a spool folder says about the process that opened it."""

    identity: Identity
    stamp: Stamp
    repository: str | None = None
    directory: str | None = None
    policy: str | None = None
    config: str | None = None
    wraps: bool = False
    """Whether it is `manifest run`, which seals after the command has ended."""
    fail_fast: bool = False
    exit_code: int | None = None
    working_directory: str | None = None
    words: list[str] = []
    """The command as it was typed."""
    inputs: list[str] = []


class SpoolFolder:
    """One launcher's folder in a spool."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.launcher = msgspec.json.decode((path / "launcher.json").read_bytes(), type=Launcher)

    @classmethod
    def create(cls, launcher: Launcher) -> "SpoolFolder":
        """In the first spool that can be written. Raises `OSError` if none can."""
        name = time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime(launcher.identity.started)) + os.urandom(3).hex()
        *preferred, last = spools_to_write(launcher.directory)
        for spool in preferred:
            with suppress(OSError):
                return cls._create_at(spool / name, launcher)
        return cls._create_at(last / name, launcher)

    @classmethod
    def _create_at(cls, path: Path, launcher: Launcher) -> "SpoolFolder":
        write_whole(path / ".gitignore", b"*\n")
        write_whole(path / "launcher.json", msgspec.json.encode(launcher))
        return cls(path)

    @classmethod
    def inherited(cls) -> "SpoolFolder | None":
        return _load(Path(os.environ[PART_VARIABLE])) if os.environ.get(PART_VARIABLE) else None

    def update(self) -> None:
        self._create_at(self.path, self.launcher)

    def journals(self) -> list[Path]:
        return sorted(self.path.glob("*.jsonl"))

    def directories(self) -> dict[str, str]:
        """The output directory that each process learnt, by the process's id."""
        return {path.stem: os.fsdecode(path.read_bytes()) for path in sorted(self.path.glob("*.directory"))}

    def has_no_directory(self) -> bool:
        return not (self.launcher.directory or self.directories())

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if self.path.parent.name == _FOLDER:
            with suppress(OSError):
                self.path.parent.rmdir()


def _load(path: Path) -> SpoolFolder | None:
    try:
        return SpoolFolder(path)
    except (OSError, msgspec.DecodeError):
        return None


def spools_to_write(directory: str | None) -> Iterator[Path]:
    """The working directory outlives a wipe of the output's parents; else, beside the output."""
    if named := os.environ.get("ASRUN_SPOOL"):
        yield Path(named).resolve()
    here = Path.cwd()
    if directory is None or here in Path(directory).parents:
        yield here / _FOLDER
    if directory is not None:
        yield next((parent for parent in Path(directory).parents if parent.is_dir()), here) / _FOLDER
    yield _temporary_spool()


def _temporary_spool() -> Path:
    import tempfile

    return Path(tempfile.gettempdir(), f"asrun-{os.getuid() if hasattr(os, 'getuid') else 0}")


def within_reach(directory: Path, known: SpoolFolder | None = None) -> Iterator[SpoolFolder]:
    spools = [*spools_to_write(None), *(parent / _FOLDER for parent in directory.parents)]
    for spool in dict.fromkeys(spools + ([known.path.parent] if known else [])):
        with suppress(OSError):
            yield from filter(None, map(_load, sorted(spool.iterdir())))


def spool_folders_for(directory: Path, known: SpoolFolder | None = None) -> list[SpoolFolder]:
    """Every folder, in any spool within reach, that is about this resolved directory; oldest first."""
    spool_folders = {known.path: known} if known else {}
    for spool_folder in within_reach(directory, known):
        given = spool_folder.launcher.directory
        with suppress(OSError):
            if str(directory) in ([given] if given else spool_folder.directories().values()):
                spool_folders.setdefault(spool_folder.path, spool_folder)
    return sorted(spool_folders.values(), key=lambda spool_folder: spool_folder.launcher.identity.started)
