"""Writes the rows that the journal holds back, before the script writes a file."""

from types import ModuleType

from asrun.instrument import file_events
from asrun.instrument.registry import Hook
from asrun.instrument.session import Watcher
from asrun.recorder import journal
from asrun_schema.probe_evidence.base import STEPS


class HeldRows(Watcher):
    """Keeps a kill from losing steps that a checkpoint holds. Any file may be one, and be resumed from."""

    def hooks(self) -> list[Hook]:
        return [Hook("torch", _listen, [STEPS])]


def _listen(_torch: ModuleType) -> None:
    file_events.listen(lambda *_: journal.write_held(), "write", "rename", "copy")
