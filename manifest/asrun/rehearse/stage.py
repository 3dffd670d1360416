"""Sets a trial's process up for a rehearsal. It imports no training library until the script has."""

import atexit
from types import ModuleType
from typing import TYPE_CHECKING

from asrun.ablate.messages import Order
from asrun.instrument.session import SESSION
from asrun.recorder import imports

if TYPE_CHECKING:
    from asrun.instrument.probe import Probe


def set_up(order: Order) -> None:
    SESSION.set_up(SESSION.frameworks, _probes)

    def begin(_torch: ModuleType) -> None:
        from asrun.rehearse.director import Director

        director = SESSION.watcher(Director)
        director.begin(order)
        atexit.register(director.finish_at_exit)

    imports.after_import("torch", begin)


def _probes() -> "list[type[Probe]]":
    from asrun.capture.writer import RequestWriter
    from asrun.rehearse.director import RehearsalProbe

    return [RequestWriter, RehearsalProbe]
