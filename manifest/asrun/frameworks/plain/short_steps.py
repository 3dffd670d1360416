"""A short cut through the hooks, for a plain loop's short steps between two sampled ones.

Most of what such a step costs goes into finding out, at each hook, what kind of loop this is. Here it is
known to have one optimizer. The probes get the same events, and the record is the same. A method that
returns False has changed nothing, and its call takes the long way.
"""

import math
import sys
import weakref
from functools import cache
from time import perf_counter, time
from typing import Any

import torch
from torch import Tensor

from asrun.frameworks.plain import trainings
from asrun.instrument import file_events
from asrun.instrument.batches import MOST_WAITING, shape_if_flat
from asrun.instrument.probe import EARLY_STEPS, SAMPLE_EVERY
from asrun.instrument.training import Training
from asrun.probes.data import loaders
from asrun.recorder import journal

SHORT = 0.002
"""Seconds. Writing its row at once would cost a shorter step about 1% or more."""


class ShortSteps:
    def __init__(self, training: Training, optimizer: Any) -> None:
        self._training, self._optimizer = training, weakref.ref(optimizer)
        self._last = training.steps - training.steps % SAMPLE_EVERY + SAMPLE_EVERY - 1
        """The step after this one decides whether to report, and the next is sampled."""
        self._on_gpu = torch.cuda.is_initialized()
        self._clock_began = time() - perf_counter()
        self._shape: tuple[int, ...] | None = None
        """That of the last batch, which has so many examples and values."""
        self._examples = self._size = 0

    def before_backward(self, loss: Any) -> bool:
        training = self._training
        if type(loss) is not Tensor or training.ended or (loader := training.loader) is not loaders.only:
            return False
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return False
        if loader and loader.pending:
            if (shape := shape_if_flat(loader.pending[0])) != self._shape:
                if shape not in training.shapes:
                    return False
                self._shape, self._examples, self._size = shape, shape[0], math.prod(shape)
            if training.wants_examples or loader.trained_epoch != loader.epochs:
                trainings.feed(training, loaders.take())
            else:
                loader.pending.popleft()
                if not training.backward_passes and loader.fetched_at > training.step_began:
                    training.step_began, training.own_seconds = loader.fetched_at, 0.0
                training.step_size += self._size
                training.batch_sizes[self._examples] += 1
                training.examples[training.epoch] += self._examples
        training.send("on_backward", [loss])
        training.backward_passes += 1
        training.all_passes += 1
        return True

    def before_update(self, optimizer: Any) -> bool:
        training = self._training
        if optimizer is not self._optimizer() or training.ended or not training.log.is_open:
            return False
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return False
        training.send("on_update", optimizer)
        return True

    def end_step(self, optimizer: Any) -> bool:
        training, log = self._training, self._training.log
        seconds = (now := perf_counter()) - training.step_began - training.own_seconds
        if not 0 <= seconds < SHORT or training.steps >= self._last or training.unread >= MOST_WAITING:
            return False
        if log.step is not None or log.handling or sys.exc_info()[1] is not None:
            return False
        training.send("after_update", optimizer)
        training.steps += 1
        log.steps_done += 1
        figures: list[Any] = [training.backward_passes, *training.learning_rates]
        step = log.steps_done, seconds, self._clock_began + now, training.step_size or None, figures
        log.held.append(step)
        if training.listeners["on_step"]:
            training.send("on_step")
        training.learning_rates, training.backward_passes, training.step_size = [], 0, 0
        training.step_began, training.own_seconds = now, 0.0
        return True


def after_step(training: Training, optimizer: Any) -> ShortSteps | None:
    """The short cut for the steps after one that took the long way, if they qualify."""
    if training.steps <= EARLY_STEPS:
        return None
    is_settled = not (training.samples_this_step or training.runs_loop or trainings.has_candidate())
    is_short = training.step_seconds < SHORT and training.log.may_hold
    if is_settled and is_short and training.optimizers() == [optimizer]:
        _write_rows_before_files()
        return ShortSteps(training, optimizer)
    return None


@cache
def _write_rows_before_files() -> None:
    """The file may be a checkpoint of the script's own kind, which a later launch resumes from."""
    file_events.listen(lambda *_: journal.write_held(), "write", "rename", "copy")
