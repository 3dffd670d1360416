"""The one log of the files that the program reads, writes, moves and hands to other programs.

Each access becomes one `Access`, whether Python made it or a library's native code. There are three ways to
query the log:

- `FileLog.files_read` lists what this process has read so far.
- `recorder/file_records.py` reads what all the processes have spooled, once the command has ended.
- `FileLog.follow` is a standing query, for an answer that must be on disk even if the process is killed.
"""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from asrun.instrument import file_events
from asrun.instrument.file_events import PATH_TYPES, FileEvents
from asrun.instrument.patch import package_of
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder import file_records
from asrun.recorder.file_records import FileRecord, OpenedFile
from asrun.recorder.spool import PART_VARIABLE
from asrun.recorder.user_code import OWN_PACKAGES, is_users_file
from asrun_schema.probe_evidence.chain import Input

AccessKind = Literal["read", "write", "rename", "copy", "run"]
MOST_FILES, MOST_IN_A_FOLDER = 2000, 200
"""How many opened files one process keeps, so that the log does not grow with a dataset."""
_MOST_OTHER_RECORDS = 10_000
_BYPRODUCTS = (".pyc", ".so", ".lock")
_OF_THE_MACHINE = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/")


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

    It keeps the user's files that are opened before the first step, which are the command's inputs.
    """

    def __init__(self) -> None:
        self._readers: dict[AccessKind, list[Reader]] = {}
        self._opened: set[OpenedFile] = set()
        self._in_folder: Counter[str] = Counter()
        self._other_records: set[FileRecord] = set()
        self._own_file = cache(file_records.own_file)
        self._is_listening = self._is_of_a_trial = False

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
        if record not in self._other_records and len(self._other_records) < _MOST_OTHER_RECORDS:
            self._other_records.add(record)
            self._append(record)

    def _listen(self) -> None:
        if not self._is_listening:
            self._is_listening = True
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
        is_early = self._is_of_a_trial or not (SESSION.latest and SESSION.latest.steps)
        if is_early and len(self._opened) < MOST_FILES and access.kind in ("read", "write"):
            self._keep(access)
        for reader in self._readers.get(access.kind, ()):
            try:
                reader(access)
            except Exception as error:
                SESSION.watcher(FileEvents).note_error(reader, error)

    def _keep(self, access: Access) -> None:
        if access.given.endswith(_BYPRODUCTS) or (access.given.endswith(".py") and not self._is_of_a_trial):
            return
        path, spool_path = access.path, os.environ.get(PART_VARIABLE)
        if path.startswith(_OF_THE_MACHINE) or (spool_path and path.startswith(spool_path)):
            return
        folder = os.path.dirname(path)
        if self._in_folder[folder] >= MOST_IN_A_FOLDER or not is_users_file(folder + os.sep):
            return
        if (record := OpenedFile(path, access.kind == "write")) not in self._opened:
            self._opened.add(record)
            self._in_folder[folder] += 1
            self._append(record)

    def _append(self, record: FileRecord) -> None:
        if not self._is_of_a_trial and (spool_path := os.environ.get(PART_VARIABLE)):
            with suppress(OSError, ValueError):  # The spool is gone, or the path is no valid text.
                file_records.append(self._own_file(spool_path), record)


def _start_of_a_program(args: tuple[Any, ...]) -> Access:
    """Read the audit arguments of `os.system`, or of `subprocess.Popen`: program, command and folder."""
    command, folder = (args[1], args[2]) if len(args) > 2 else (args[0], None)
    access = Access("run", os.fsdecode(folder or os.curdir))
    access.command = [*map(os.fsdecode, command if isinstance(command, (list, tuple)) else [command])]
    return access
