"""Notices that a worker's plain loop is over, since its driver may kill it before any exit hook runs.

The loop is over when the function that built the optimizer returns, or saves the model after the loop.
"""

import ast
import os
import sys
import weakref
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from asrun.analysis.source import source_of
from asrun.analysis.syntax import spans
from asrun.frameworks.plain.trainings import ending_of
from asrun.instrument.evidence import emit, guarded
from asrun.instrument.probe import Probe
from asrun.instrument.session import SESSION
from asrun.recorder.exits import Calls, stack
from asrun.recorder.spool import SpoolFolder
from asrun.recorder.stamps import is_worker
from asrun_schema.probe_evidence.deaths import Finished

if TYPE_CHECKING:
    from asrun.instrument.training import Training


def may_be_killed_unseen() -> bool:
    """Tell whether another process of the command stands between this one and the launcher."""
    spool_folder = SpoolFolder.inherited()
    if spool_folder is None:
        return False
    return is_worker() or spool_folder.launcher.stamp.pid not in (os.getpid(), os.getppid())


class _HeldByFrame:
    """Is freed with the frame whose `f_trace` it is. Python calls it only while a debugger traces."""

    def __call__(self, *_: Any) -> None:
        pass


class FinishProbe(Probe):
    """Writes all that the end of the training would, and leaves the training open in case it goes on."""

    evidence = (Finished,)

    def __init__(self, training: "Training", at_optimizer: Calls) -> None:
        super().__init__(training)
        self._open, self._at_optimizer = training, at_optimizer
        self._step_line = self._reported = 0
        frame = self._builder()
        if frame and frame.f_back and frame.f_trace is None:
            frame.f_trace = _HeldByFrame()
            weakref.finalize(
                frame.f_trace, self._freed, frame.f_back.f_code, frame.f_back.f_lineno
            ).atexit = False

    def _builder(self) -> FrameType | None:
        """Return the innermost running call that was running when the optimizer was built, too."""
        return next((frame for frame in stack() if (id(frame), frame.f_code) in self._at_optimizer), None)

    def _freed(self, caller: CodeType, line: int) -> None:
        """Finish if the function has returned. One that raised is freed later, with its traceback."""
        with guarded(Finished):
            if not sys.is_finalizing() and any((f.f_code, f.f_lineno) == (caller, line) for f in stack()):
                self._finish()

    def after_sampled_update(self, optimizer: Any) -> None:
        if frame := self._builder():
            self._step_line = frame.f_lineno

    def on_save(self) -> None:
        if (frame := self._builder()) and frame.f_lineno > self._step_line and self._has_left_loop(frame):
            self._finish()

    def _has_left_loop(self, frame: FrameType) -> bool:
        """Tell whether no loop holds both the steps and this line, but one that builds a new optimizer."""
        source, built = source_of(frame), self._at_optimizer[id(frame), frame.f_code]
        return bool(source.tree.body) and not any(
            spans(node, self._step_line) and spans(node, frame.f_lineno) and not spans(node, built)
            for node in source.nodes
            if isinstance(node, (ast.For, ast.While))
        )

    def _finish(self) -> None:
        training = self._open
        if training is SESSION.active() and self._reported != training.steps and sys.exc_info()[1] is None:
            self._reported = training.steps
            emit(Finished(training.log.steps_done, training.wind_up(ending_of(training))))
