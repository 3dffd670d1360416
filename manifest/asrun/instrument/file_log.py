"""The one log of the files that the program reads, writes, moves and hands to other programs.

Each access becomes one `Access`, whether Python made it or a library's native code. There are three ways to
query the log:

- `FileLog.files_read` lists what this process has read so far.
- `recorder/file_records.py` reads what all the processes have spooled, once the command has ended.
- `FileLog.follow` is a standing query, for an answer that must be on disk even if the process is killed.
"""

import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from asrun.instrument import file_events
from asrun.instrument.file_events import PATH_TYPES, FileEvents
from asrun.instrument.patch import package_of
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder import file_records
from asrun.recorder.file_records import FileRecord, MaybeAnInput, NewWhenRead, OpenedFile
from asrun.recorder.spool import PART_VARIABLE, SpoolFolder
from asrun.recorder.user_code import OWN_PACKAGES, is_users_file
from asrun_schema.manifest import MANIFEST_PATH, PROVENANCE
from asrun_schema.probe_evidence.chain import Input
from asrun_verify.record.file_roles import is_weights

AccessKind = Literal["read", "write", "rename", "copy", "run"]
LATE_FILES_BY_NAME = 200
"""Once training has begun, a folder is logged as a whole after this many of its files, so that the log does
not grow with each epoch of a dataset."""
_REMEMBERED = 10_000
"""How many findings and folders a process remembers. It may log one again that it has forgotten."""
_FILES_BETWEEN_LOOKS = 256
"""A loader's worker takes no step itself, so after this many files it asks the spool about the others."""
_BYPRODUCTS = (".pyc", ".so", ".lock")
_OF_THE_KERNEL = ("/proc/", "/sys/")
_OF_THE_MACHINE = re.compile(r"/(etc|dev(?!/shm/)|usr(/local)?/(s?bin|lib\w*|share|include|cuda[\d.-]*))/")


class Access:
    """One use of a path by the program, which is about to happen.

    Most accesses interest no reader, so each form of the path is worked out on first use, and only once.
    `cached_property` is not used for that, because a forked worker could inherit its lock.
    """

    __slots__ = ("_path", "_real", "command", "given", "is_native", "kind", "source")

    def __init__(self, kind: AccessKind, given: str, is_native: bool = False) -> None:
        self.kind = kind
        self.given = given
        """The path as the program spelt it: the target of a rename or copy, or where a program starts."""
        self.is_native = is_native
        """Whether a library opens the file outside Python, so that only a wrapper could tell of it."""
        self.source: Path | None = None
        """The resolved path of what is renamed or copied."""
        self.command: Sequence[str] = ()
        """The arguments of the program that is run, or its shell line."""
        self._path: str | None = None
        self._real: Path | None = None

    @property
    def name(self) -> str:
        return os.path.basename(self.given)

    @property
    def path(self) -> str:
        """The absolute path, in which links are not followed."""
        if self._path is None:
            self._path = os.path.abspath(self.given)
        return self._path

    @property
    def real(self) -> Path:
        """The absolute path, with links followed."""
        if self._real is None:
            self._real = Path(os.path.realpath(self.given))
        return self._real


Reader = Callable[[Access], None]
"""A reader must name nothing of torch, so that Dynamo passes over it instead of tracing it."""


class FileLog(Watcher):
    """Logs the program's accesses, and leaves out asrun's own.

    It keeps every file of the user's that is opened before the first step. From then on it keeps only what
    could have an ancestor: weights, and the files of recorded folders.
    """

    def __init__(self) -> None:
        self._readers: dict[AccessKind, list[Reader]] = {}
        self._opened: set[OpenedFile] = set()
        self._in_folder: Counter[str] = Counter()
        self._other_records: set[FileRecord] = set()
        self._own_file = cache(file_records.own_file)
        self._is_listening = self._is_of_a_trial = self._has_trained = False
        self._spool_folder: SpoolFolder | None = None

    def hooks(self) -> Sequence[Hook]:
        return [Hook("sys", lambda _sys: self._listen(), [Input])]

    def begin_trial(self) -> None:
        """Also keep the scripts that are read, and go on after the first step, as `manifest ablate` needs."""
        self._is_of_a_trial = True
        self._listen()

    def follow(self, reader: Reader, *kinds: AccessKind) -> None:
        """Give the reader each access of these kinds as it is logged. Asking again changes nothing."""
        self._listen()
        for kind in kinds:
            if reader not in (readers := self._readers.setdefault(kind, [])):
                readers.append(reader)

    def files_read(self) -> list[str]:
        return sorted(each.path for each in list(self._opened) if not each.written)

    def add_native(self, file: object, written: bool = False) -> None:
        """Log a file that a library opens natively. Anything but a path, such as a buffer, is passed over."""
        if isinstance(file, PATH_TYPES):
            self._add(Access("write" if written else "read", os.fsdecode(file), is_native=True))

    def spool(self, record: FileRecord) -> None:
        """Leave a reader's own finding in the spool, once."""
        if record not in self._other_records:
            if len(self._other_records) >= _REMEMBERED:
                self._other_records.clear()
            self._other_records.add(record)
            self._append(record)

    def _listen(self) -> None:
        if not self._is_listening:
            self._is_listening, self._spool_folder = True, SpoolFolder.inherited()
            file_events.listen(self._hear, "read", "write", "rename", "copy", "run")

    def _hear(self, event: file_events.Event, args: tuple[Any, ...], frame: FrameType | None) -> None:
        if frame is None or package_of(frame) in OWN_PACKAGES:
            return
        if event == "read" or event == "write":
            self._add(Access(event, os.fsdecode(args[0])))
        elif event == "rename" or event == "copy":
            access = Access(event, os.fsdecode(args[1]))
            access.source = Path(os.path.realpath(os.fsdecode(args[0])))
            self._add(access)
        else:
            self._add(_start_of_a_program(args))

    def _add(self, access: Access) -> None:
        if access.kind == "run":
            self._keep_arguments(access)
        elif access.kind in ("read", "write") and not access.given.endswith(_BYPRODUCTS):
            if self._is_of_a_trial or not (self._has_trained or (SESSION.latest and SESSION.latest.steps)):
                self._keep(access)
            elif access.kind == "read":
                self._keep_if_it_has_an_origin(access.path, was_read=True)
        for reader in self._readers.get(access.kind, ()):
            try:
                reader(access)
            except Exception as error:
                SESSION.watcher(FileEvents).note_error(reader, error)

    def _keep(self, access: Access) -> None:
        if access.given.endswith(".py") and not self._is_of_a_trial:
            return
        path, is_written = access.path, access.kind == "write"
        if (record := OpenedFile(path, is_written)) in self._opened or not self._is_the_users(path):
            return
        self._opened.add(record)
        self._append(record)
        if not is_written and not self._is_of_a_trial and is_weights(path):
            self._note_weights(path, str(access.real))
        if self._spool_folder and not len(self._opened) % _FILES_BETWEEN_LOOKS:
            self._has_trained = self._spool_folder.has_trained()

    def _is_the_users(self, path: str) -> bool:
        """Tell whether a file may be an input or an output. A model may lie anywhere."""
        spool_path = os.environ.get(PART_VARIABLE)
        if path.startswith(_OF_THE_KERNEL) or (spool_path and path.startswith(spool_path)):
            return False
        here = self._spool_folder and self._spool_folder.launcher.working_directory
        is_installed = _OF_THE_MACHINE.match(path) and not (here and path.startswith(f"{here}/"))
        folder = os.path.dirname(path)
        return (not is_installed and is_users_file(folder + os.sep)) or _is_recorded(folder)

    def _note_weights(self, path: str, real: str) -> None:
        """Note where a link leads, and whether the file is the command's own. Both may change later on."""
        if real != path and not _is_recorded(os.path.dirname(path)) and _is_recorded(os.path.dirname(real)):
            self._append(OpenedFile(real, False))
        started = self._spool_folder.launcher.identity.started if self._spool_folder else math.inf
        with suppress(OSError, ValueError):
            if not started <= os.path.getmtime(path) <= time.time():
                return
        self._append(NewWhenRead(path))

    def _keep_arguments(self, access: Access) -> None:
        for path in file_records.paths_among(access.command, access.path):
            if os.path.isdir(path):
                if _is_recorded(path):
                    self.spool(MaybeAnInput(path, was_read=False))
            elif os.path.exists(path):
                self._keep_if_it_has_an_origin(path, was_read=False)

    def _keep_if_it_has_an_origin(self, path: str, was_read: bool) -> None:
        folder = os.path.dirname(path)
        count, record = self._in_folder[folder], MaybeAnInput(path, was_read)
        if count > LATE_FILES_BY_NAME or record in self._other_records:
            return
        if is_weights(path) or (_is_recorded(folder) and f"/{PROVENANCE}/" not in path):
            self._in_folder[folder] += 1
            self.spool(record if count < LATE_FILES_BY_NAME else MaybeAnInput(folder, was_read=True))

    def _append(self, record: FileRecord) -> None:
        if not self._is_of_a_trial and (spool_path := os.environ.get(PART_VARIABLE)):
            with suppress(OSError, ValueError):  # The spool is gone, or the path is no valid text.
                file_records.append(self._own_file(spool_path), record)


@lru_cache(_REMEMBERED)
def _is_recorded(folder: str) -> bool:
    """Tell whether a folder, or the one that it links to, lies in a directory with a record."""
    if os.path.isfile(os.path.join(folder, MANIFEST_PATH)):
        return True
    if os.path.islink(folder) and (real := os.path.realpath(folder)) != folder and os.path.isdir(real):
        return _is_recorded(real)
    return (parent := os.path.dirname(folder)) != folder and _is_recorded(parent)


def _start_of_a_program(args: tuple[Any, ...]) -> Access:
    """Read the audit arguments of `os.system`, or of `subprocess.Popen`: program, command and folder."""
    command, folder = (args[1], args[2]) if len(args) > 2 else (args[0], None)
    access = Access("run", os.fsdecode(folder or os.curdir))
    access.command = [*map(os.fsdecode, command if isinstance(command, (list, tuple)) else [command])]
    return access
