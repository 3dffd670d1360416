"""Keeps the spool, where evidence waits while the output directory may be unknown, wiped or being uploaded.

A spool holds one folder for each launcher: a `manifest run`, or a process that called `asrun.start`. The
spool is private to the machine's user and is never published, so it may hold paths.
"""

import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from asrun.recorder.atomic import write_whole
from asrun.recorder.scratch import holds_much_else
from asrun.recorder.stamps import host_id
from asrun_schema.evidence import Stamp
from asrun_schema.manifest import Identity

PART_VARIABLE = "ASRUN_PART"
TRIAL_VARIABLE = "ASRUN_TRIAL"
"""Set in a trial of `manifest ablate`, which is not recorded."""
ENVIRONMENT = "environment.json"
"""A file in a spool folder, with the digests of the command's environment."""
TOUCHED = "touched"
"""Begins the name of the files in a spool folder that list the paths which were opened."""
SAVES = "saves"
"""Begins the name of the files in a spool folder that list the folders into which weights were saved."""
STOP = "stop"
"""A file in a spool folder that tells every rank and launcher to stop."""
SAVED_HERE = "saved-here"
"""A file in a spool folder that says that weights were saved into the working directory itself."""
_FOLDER = ".asrun"
_CODE = (".py", ".sh", ".ipynb")


class Launcher(msgspec.Struct, omit_defaults=True):
    """Holds what a spool folder says about the process that opened it."""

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
    inputs: list[str] = []
    tracks: bool = False
    """Whether the verdict is to go to the trackers that the command logs to."""


class Save(NamedTuple):
    """Weights were written into this folder, by this process, after that step of it."""

    folder: str
    process: str
    step: int


class SpoolFolder:
    """Reads and writes one launcher's folder in a spool."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.launcher = msgspec.json.decode((path / "launcher.json").read_bytes(), type=Launcher)
        self.words = self.launcher.identity.command
        """The command. Only the launcher has it as it was typed, since that may hold credentials."""

    @classmethod
    def create(cls, launcher: Launcher, likely_output: str | None = None) -> "SpoolFolder":
        """Make one in the first spool that can be written. Raises `OSError` if none can."""
        name = time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime(launcher.identity.started)) + os.urandom(3).hex()
        *preferred, last = spools_to_write(launcher.directory or likely_output)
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
        """Return the output directory that each process learnt, by the process's id."""
        return {path.stem: os.fsdecode(path.read_bytes()) for path in sorted(self.path.glob("*.directory"))}

    def append(self, kind: str, row: object) -> None:
        """Add a line to this machine's file of that kind. Many processes of one machine may do so at once."""
        with open(self.path / f"{kind}-{host_id()}", "ab", buffering=0) as file:
            file.write(msgspec.json.encode(row) + b"\n")

    def lines(self, kind: str) -> list[bytes]:
        """Read the whole lines that the processes of every machine have added, without repeats."""
        files = sorted(self.path.glob(f"{kind}-*"))
        return list(dict.fromkeys(line for file in files for line in file.read_bytes().split(b"\n")[:-1]))

    def saves(self) -> list[Save]:
        return [msgspec.json.decode(line, type=Save) for line in self.lines(SAVES)]

    def has_trained(self) -> bool:
        """Tell whether any process of the command has taken an optimizer step."""
        return any(self.path.glob("*.trains"))

    def has_no_directory(self) -> bool:
        return not (self.launcher.directory or self.directories())

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        remove_if_empty(self.path.parent)


def is_a_spool(name: str) -> bool:
    return name == _FOLDER


def remove_if_empty(spool: Path) -> None:
    """Remove a spool that asrun made, once nothing waits in it."""
    if is_a_spool(spool.name):
        with suppress(OSError):
            spool.rmdir()


def _load(path: Path) -> SpoolFolder | None:
    try:
        return SpoolFolder(path)
    except (OSError, msgspec.DecodeError):
        return None


def spools_to_write(directory: str | None) -> Iterator[Path]:
    """List the spools that a launch may use, the best one first."""
    if named := os.environ.get("ASRUN_SPOOL"):
        yield Path(named).resolve()
    here = Path.cwd()
    if directory is None:
        yield _out_of_the_way(here) / _FOLDER
    else:
        if here in Path(directory).parents:  # It outlives a wipe of the output's parents.
            yield here / _FOLDER
        parent = next((parent for parent in Path(directory).parents if parent.is_dir()), here)
        yield _out_of_the_way(parent) / _FOLDER
    yield _temporary_spool()


def _out_of_the_way(folder: Path) -> Path:
    """Find the nearest folder, from this one up, in which one more hidden name surprises no script.

    A script may number or prune all that it finds in a folder of runs or of checkpoints. It cannot do so in
    one that holds code or hidden files. The search stays on one file system, so that the spool lasts as long
    as the output, and every node that can see the output can see it.
    """
    with suppress(OSError):
        while not any(name.startswith(".") or name.endswith(_CODE) for name in os.listdir(folder)):
            is_public = folder.parent.stat().st_mode & stat.S_ISVTX
            if os.path.ismount(folder) or is_public or not os.access(folder.parent, os.W_OK):
                break
            folder = folder.parent
    return folder


def _temporary_spool() -> Path:
    import tempfile

    return Path(tempfile.gettempdir(), f"asrun-{os.getuid() if hasattr(os, 'getuid') else 0}")


def spools_near(directory: Path) -> list[Path]:
    """List every spool that a launch which wrote to this resolved directory may have used."""
    above = (folder / _FOLDER for folder in (directory, *directory.parents))
    return list(dict.fromkeys([*spools_to_write(None), Path.cwd() / _FOLDER, *above]))


def within_reach(directory: Path, known: SpoolFolder | None = None) -> Iterator[SpoolFolder]:
    for spool in dict.fromkeys(spools_near(directory) + ([known.path.parent] if known else [])):
        with suppress(OSError):
            yield from filter(None, map(_load, sorted(spool.iterdir())))


def spool_folders_for(directory: Path, known: SpoolFolder | None = None) -> list[SpoolFolder]:
    """List every folder, in any spool within reach, that is about this resolved directory, oldest first.

    With no launch of its own `known`, the caller is a user's question, and a launch counts that saved further
    inside: a loop that was killed after its first checkpoints has shown no more of its output directory.
    """
    takes_inner = known is None and not holds_much_else(directory)
    spool_folders = {known.path: known} if known else {}
    for spool_folder in within_reach(directory, known):
        given = spool_folder.launcher.directory
        with suppress(OSError, msgspec.DecodeError):
            outputs = [given] if given else spool_folder.directories().values()
            places = [*map(Path, outputs), *(Path(save.folder) for save in spool_folder.saves())]
            if directory in places or (
                takes_inner and not given and any(directory in p.parents for p in places)
            ):
                spool_folders.setdefault(spool_folder.path, spool_folder)
    return sorted(spool_folders.values(), key=lambda spool_folder: spool_folder.launcher.identity.started)
