"""The files and folders that a key names, and whether the run read or wrote them."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.inputs import FileOpened, FileWritten
from asrun_schema.values import Content
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.settings.paths import DATA, is_folder, is_output
from asrun_verify.values.wording import listed

_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")


def _name_of(request: Any) -> str:
    name = PurePath(request).name if isinstance(request, str) else getattr(request, "name", None)
    if not name:
        raise NotApplicable("the configured value is not a file")
    return name


class Uses(NamedTuple):
    reads: list[FileOpened]
    written: bool = False


class FileRead(Check[Uses], frozen=True):
    """The run opened the file that the key names, or one in its folder, or `datasets` loaded it.

    A path that is meant as an output must have been written. So must weights that were first read after the
    training had begun, since they may be an older run's.
    """

    id = "file_read"
    rules_out = "Data that was loaded from another file than the one that is named."
    cannot_see = "What was done with the content, files that native code opens, and two files of one name."
    next_step = "Pass the configured path to the code that loads the data."

    def gather(self, sources: Sources) -> Uses:
        name, is_data = _name_of(sources.request), sources.field.setting in DATA
        reads = probes.maybe(sources, FileOpened)
        own = [read for read in reads if read.named and read.file == name]
        read_back = own and not is_data and name.endswith(_WEIGHTS) and all(read.late for read in own)
        written = FileWritten(name) in probes.maybe(sources, FileWritten)
        was_filled = written and is_folder(sources.field.name)
        if read_back or ((is_output(sources.field.name) or was_filled) and not is_data):
            if not written:
                raise Unobserved(f"the run was not seen to write {name}" + ", only to read it" * bool(own))
            return Uses([], written=bool(probes.every(sources, FileWritten)))
        replaced = is_data and isinstance(sources.request, Content) and any(not r.named for r in reads)
        if not own and not replaced:
            raise Unobserved(f"no Python code of the run was seen to open {name}")
        return Uses(probes.every(sources, FileOpened))

    def judge(self, request: Any, evidence: Uses) -> Outcome:
        name, (reads, written) = _name_of(request), evidence
        if written or any(read.named and read.file == name for read in reads):
            return Outcome(True, f"{name} was {'written' if written else 'read'}")
        return Outcome(
            False, f"data from {listed(dict.fromkeys(r.file for r in reads if not r.named))} instead"
        )

    def failures(self, request: Any, evidence: Uses) -> Iterable[Failure]:
        yield Failure("a run that never opened it", request, Uses([]))
