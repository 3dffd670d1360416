"""Checks that the run read, or wrote, the file or folder that a key names."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.inputs import FileOpened, FileWritten
from asrun_schema.values import Content
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.settings.naming.paths import DATA, is_folder, is_output
from asrun_verify.values.wording import listed

_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")


def _name_of(request: Any) -> str:
    name = PurePath(request).name if isinstance(request, str) else getattr(request, "name", None)
    if not name:
        raise NotApplicable("the configured value is not a file")
    return name


class FileAccesses(NamedTuple):
    """What the run opened, for a key that names an input, or what it wrote, for one that names an output."""

    opened: list[FileOpened]
    written: list[FileWritten]
    is_output: bool


def _reads_of(name: str, opened: list[FileOpened]) -> list[FileOpened]:
    return [read for read in opened if read.named and read.file == name]


def _names_an_output(sources: Sources) -> bool:
    """Tell whether the run was meant to write the path, from the key's name and the path's use."""
    name, key = _name_of(sources.request), sources.field.name
    reads = _reads_of(name, probes.maybe(sources, FileOpened))
    was_written = FileWritten(name) in probes.maybe(sources, FileWritten)
    was_read_back = bool(reads) and name.endswith(_WEIGHTS) and all(read.late for read in reads)
    if sources.field.setting in DATA:
        return False
    return was_read_back or is_output(key) or (was_written and is_folder(key))


def _write_may_be_unseen(judged: Judged[FileAccesses]) -> None:
    if judged.evidence.is_output:
        name = _name_of(judged.sources.request)
        was_read = bool(_reads_of(name, probes.maybe(judged.sources, FileOpened)))
        raise Unobserved(f"the run was not seen to write {name}" + ", only to read it" * was_read)


def _read_may_be_unseen(judged: Judged[FileAccesses]) -> None:
    """Abstain unless other data was loaded in the place of a data file: native code may have opened it."""
    sources = judged.sources
    is_data_file = sources.field.setting in DATA and isinstance(sources.request, Content)
    if not is_data_file or all(read.named for read in judged.evidence.opened):
        raise Unobserved(f"no Python code of the run was seen to open {_name_of(sources.request)}")


class FileRead(Check[FileAccesses], frozen=True):
    """The run opened the file that the key names, or one in its folder, or `datasets` loaded it.

    A path that is meant as an output must have been written. So must weights that were first read after the
    training had begun, since they may be an older run's.
    """

    id = "file_read"
    rules_out = "Data that was loaded from another file than the one that is named."
    cannot_see = "What was done with the content, files that native code opens, and two files of one name."
    next_step = "Pass the configured path to the code that loads the data."
    excuses = (_write_may_be_unseen, _read_may_be_unseen)

    def gather(self, sources: Sources) -> FileAccesses:
        if _names_an_output(sources):
            written = probes.maybe(sources, FileWritten) and probes.every(sources, FileWritten)
            return FileAccesses([], written, is_output=True)
        opened = probes.maybe(sources, FileOpened) and probes.every(sources, FileOpened)
        return FileAccesses(opened, [], is_output=False)

    def judge(self, request: Any, evidence: FileAccesses) -> Outcome:
        name = _name_of(request)
        if evidence.is_output:
            was_written = FileWritten(name) in evidence.written
            return Outcome(was_written, f"{name} was {'written' if was_written else 'not written'}")
        if _reads_of(name, evidence.opened):
            return Outcome(True, f"{name} was read")
        others = dict.fromkeys(read.file for read in evidence.opened if not read.named)
        return Outcome(False, f"data from {listed(others)} instead")

    def failures(self, request: Any, evidence: FileAccesses) -> Iterable[Failure]:
        name = _name_of(request)
        opened = [read for read in evidence.opened if read.file != name]
        written = [write for write in evidence.written if write.file != name]
        yield Failure(
            "a run that never opened it", request, FileAccesses(opened, written, evidence.is_output)
        )
