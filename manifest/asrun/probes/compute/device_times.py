"""Times a plain loop's steps by the GPU's clock, since its queue lets the host run ahead of the work."""

from collections import deque
from typing import Any, NamedTuple

import torch

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun_schema.probe_evidence.training import DeviceTimes


class _TimedStep(NamedTuple):
    """Holds the two CUDA events that enclose a step."""

    number: int
    began: Any
    ended: Any


def _now() -> Any:
    """Put a timing event into the GPU's queue, and return it."""
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class DeviceTimeProbe(Probe):
    """Times each step from its first backward pass to its update.

    Only the last report waits for the device.
    """

    evidence = (DeviceTimes,)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._began: Any = None
        self._waiting: deque[_TimedStep] = deque()

    def on_start(self, model: Any) -> None:
        if self.training.runs_loop or not torch.cuda.is_initialized():
            self.training.stop_sending(self.on_backward, self.on_step)

    def on_backward(self, losses: list[Any]) -> None:
        if self._began is None and not self.training.runs_loop and losses and losses[0].is_cuda:
            self._began = _now()

    def on_step(self) -> None:
        if self._began is not None:
            self._waiting.append(_TimedStep(self.training.log.steps_done, self._began, _now()))
            self._began = None

    def on_report(self, moment: Moment) -> None:
        if self._waiting and moment is Moment.LAST:
            self._waiting[-1].ended.synchronize()
        times = DeviceTimes(self._waiting[0].number if self._waiting else 0, [])
        while self._waiting and self._waiting[0].number == times.first_step + len(times.seconds):
            if not self._waiting[0].ended.query():
                break
            step = self._waiting.popleft()
            times.seconds.append(round(step.began.elapsed_time(step.ended) / 1000, 7))
        if times.seconds:
            emit(times, "the GPU's clock")
