"""A plain loop's step times on a GPU, whose queue lets the host run ahead of the work."""

from collections import deque
from typing import Any

import torch

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun_schema.probe_evidence.training import DeviceTimes


def _now() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class DeviceTimeProbe(Probe):
    """From a step's first backward pass to its update. Only the last report waits for the device."""

    evidence = (DeviceTimes,)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._began: Any = None
        self._waiting: deque[tuple[int, Any, Any]] = deque()

    def on_start(self, model: Any) -> None:
        if self.training.runs_loop or not torch.cuda.is_initialized():
            self.training.stop_sending(self.on_backward, self.on_step)

    def on_backward(self, losses: list[Any]) -> None:
        if self._began is None and not self.training.runs_loop and losses and losses[0].is_cuda:
            self._began = _now()

    def on_step(self) -> None:
        if self._began is not None:
            self._waiting.append((self.training.log.steps_done, self._began, _now()))
            self._began = None

    def on_report(self, moment: Moment) -> None:
        if self._waiting and moment is Moment.LAST:
            self._waiting[-1][2].synchronize()
        times = DeviceTimes(self._waiting[0][0] if self._waiting else 0, [])
        while self._waiting and self._waiting[0][0] == times.first_step + len(times.seconds):
            if not self._waiting[0][2].query():
                break
            _, began, ended = self._waiting.popleft()
            times.seconds.append(round(began.elapsed_time(ended) / 1000, 7))
        if times.seconds:
            emit(times, "the GPU's clock")
