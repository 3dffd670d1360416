"""Decides what happens when in a trial of a rehearsal.

1. The first step runs with dropout off, and is described for comparison with other trials, which end there.
2. After the third step, or the last of a shorter training, the model and the data are tested.
3. The epoch is cut short, so that the script evaluates and begins another. Those are tested too.
"""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from asrun.ablate.messages import FirstStep, Order, Tested
from asrun.ablate.trial.trace import Trace
from asrun.capture import requests
from asrun.instrument import compiling
from asrun.instrument.batches import Batch
from asrun.instrument.probe import Probe, TrainingState
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.stamps import rank_and_world_size
from asrun.rehearse import properties
from asrun.rehearse.results import CannotTest, DoesNotApply, place_of, raised, result_of
from asrun.rehearse.trial import ranks
from asrun.rehearse.trial.dropout import Dropout
from asrun.rehearse.trial.first_step import EagerAttention, FirstStepWatch, OtherRounding
from asrun.rehearse.trial.loading import Rounds
from asrun.rehearse.trial.model_calls import ModelCalls
from asrun.rehearse.trial.module_calls import ModuleCalls, Observer
from asrun.rehearse.trial.predictions import BackwardPass
from asrun.rehearse.trial.run import Run, Unshared
from asrun_schema.probe_evidence.training import Ending

TESTED_STEP = 3
"""By then a warmup has let the weights move, so a layer that starts at zero passes its input on."""
_PASSES_KEPT = 4
_LEAST_WAIT = 30.0
"""The seconds that the script gets to reach its next epoch, or as long as it took to get this far."""


class Director(Watcher):
    """Runs the rehearsal in this process."""

    def begin(self, order: Order) -> None:
        self._order, self._pid, self._began = order, os.getpid(), time.monotonic()
        self._trace, self._rounds = SESSION.watcher(Trace), SESSION.watcher(Rounds)
        self._calls, self._dropout = SESSION.watcher(ModuleCalls), SESSION.watcher(Dropout)
        self.first, self._second = FirstStepWatch(), FirstStep()
        self._steps, self._is_tested = 0, False
        self._finishing = threading.Lock()
        self._run: Run | None = None
        self._watches = [kind() for kind in properties.WATCHES] if order.rehearsal == "tests" else []
        self._dropout.install()
        self._dropout.is_off = True
        self._rounds.install(order.drawn)
        self._rounds.after_fetch = self.first.note_fetch
        for watch in self._watches:
            watch.install(order.folder)
        if order.rehearsal != "compiled":
            self._calls.install()
            self._calls.observers = [*self._changes(), self.first, *self._watches]
            self._compile_nothing()

    def _changes(self) -> list[Observer]:
        match self._order.rehearsal:
            case "tests":
                return [ModelCalls(lambda: not self._is_tested)]
            case "eager attention":
                return [EagerAttention()]
        return [OtherRounding()] if self._order.rehearsal == "rounded" else []

    def _compile_nothing(self) -> None:
        """Run compiled code and fused layers as they are written, so that every module's call is seen."""
        compiling.before_first(lambda: torch.compiler.set_stance("force_eager"))
        torch.backends.mha.set_fastpath_enabled(False)

    def follow(self, training: TrainingState) -> None:
        """Take a training as the one to test, unless an earlier one has taken a step."""
        if not self._steps:
            self._run = Run(training, self._rounds, self._watches)
        training.samples_next_pass = True

    def follows(self, training: TrainingState) -> bool:
        return self._run is not None and self._run.training is training

    def start(self, model: Any) -> None:
        if model is not None and self._watches:
            for module in (model, *model.children()):
                if next(module.children(), None) is not None:
                    self._calls.see_forward_of(module)

    def _tell(self, event: str, *details: Any) -> None:
        for watch in self._watches:
            try:
                if watch.failure is None:
                    getattr(watch, event)(self._run, *details)
            except Exception as error:
                watch.failure = error

    def before_backward(self, losses: list[Any]) -> None:
        assert self._run
        training = self._run.training
        training.samples_next_pass = True
        if current := self._rounds.last_of(training.loader):
            current.is_trained_on = True
        if not self._steps:
            self.first.note_backward(losses)
        self._tell("before_backward", losses)
        if self._is_tested and current and not current.is_cut:
            self.finish()
        elif self._watches and not self._is_tested:
            self._run.passes = [BackwardPass(losses, self._steps + 1), *self._run.passes[: _PASSES_KEPT - 1]]

    def after_backward(self) -> None:
        assert self._run
        for each in self._run.passes[:1]:
            each.end()
        self._tell("after_backward")

    def note_optimizer(self, optimizer: Any) -> None:
        if not self._steps:
            self.first.note_parameters(optimizer, self.first.row.weights, of_gradients=False)

    def note_gradients(self, optimizer: Any) -> None:
        if self._steps < 2:
            row = self._second if self._steps else self.first.row
            self.first.note_parameters(optimizer, row.gradients, of_gradients=True)
        self._tell("before_update", optimizer)

    def after_step(self) -> None:
        assert self._run
        self._steps += 1
        self._trace.step({})
        if self._steps == 1:
            self._after_the_first(self._run.training)
        elif self._steps == 2:
            self._trace.write(self._second)
        self._tell("after_step")
        if self._steps == TESTED_STEP:
            self._test_the_steps()
            self._go_to_the_next_epoch()
        elif self._steps > 2 * TESTED_STEP:
            self.finish()

    def _after_the_first(self, training: TrainingState) -> None:
        row = self.first.completed(training.model(), next(iter(self._rounds.trained_on), None))
        for each in requests.with_defaults(training.requests).requests:
            with suppress(Exception):
                row.fields.append(each.field())
        self._trace.write(row)
        if not self._watches:
            self._stop()
        self._dropout.is_off = False
        self._rounds.after_fetch = lambda: None
        self._calls.observers.remove(self.first)

    def _test_the_steps(self) -> None:
        assert self._run
        self._is_tested = True
        for test in properties.ACROSS_RANKS:
            try:
                share = test.share(self._run)
            except Exception as error:  # The others wait for this rank's share.
                share = Unshared(error if isinstance(error, DoesNotApply) else CannotTest(raised(error)))
            self._run.shared[test.ID] = ranks.of_all(share)
        self._test(properties.AFTER_THE_STEPS)
        self._trace.write(self._run.design)
        self._run.passes, self._run.shared = [], {}

    def _test(self, tests: Iterable[properties.Test]) -> None:
        run = self._run
        assert run
        for test in tests if rank_and_world_size()[0] == 0 else ():
            self._trace.write(Tested(result_of(test.ID, partial(test.run, run))))

    def _go_to_the_next_epoch(self) -> None:
        if not self._rounds.trained_on:
            self.finish()
        for each in self._rounds.trained_on:
            each.is_cut = True
        timer = threading.Timer(max(_LEAST_WAIT, time.monotonic() - self._began), self.finish)
        timer.daemon = True
        timer.start()

    def finish(self) -> None:
        """Make the tests that are left, and end the trial."""
        with self._finishing:
            if not self._is_tested:
                self._test_the_steps()
            self._test(properties.AFTER_THE_EPOCH)
            self._stop()

    def finish_at_exit(self) -> None:
        """Finish, if the training took a step. The cut epoch may have made the script fail."""
        if os.getpid() == self._pid:
            SESSION.settle()
            if self._steps:
                self.finish()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """End the trial if the block raises. Otherwise nothing would end it before the whole training had
        run."""
        try:
            yield
        except Exception as error:
            print(f"asrun cannot follow this training: {place_of(error)}", file=sys.stderr, flush=True)
            os._exit(1)

    def _stop(self) -> None:
        if rank_and_world_size()[0] == 0:
            self._trace.stop()
        threading.Event().wait()


class RehearsalProbe(Probe):
    """Tells the director what the training does."""

    evidence = ()

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._director = SESSION.watcher(Director)
        self._director.follow(training)
        if not self._director.follows(training):
            self._director.finish()

    def on_start(self, model: Any) -> None:
        with self._director.guarded():
            self._director.start(model)

    def on_batch(self, batch: Batch) -> None:
        if not self.training.steps:
            with self._director.guarded():
                self._director.first.note_batch(batch)

    def on_backward(self, losses: list[Any]) -> None:
        with self._director.guarded():
            self._director.before_backward(losses)

    def after_backward(self) -> None:
        with self._director.guarded():
            self._director.after_backward()

    def on_optimizer(self, optimizer: Any) -> None:
        with self._director.guarded():
            self._director.note_optimizer(optimizer)

    def on_gradients(self, optimizer: Any) -> None:
        with self._director.guarded():
            self._director.note_gradients(optimizer)

    def on_step(self) -> None:
        with self._director.guarded():
            self._director.after_step()

    def on_end(self, ending: Ending | None) -> None:
        if self.training.steps and self.training.runs_loop:
            with self._director.guarded():
                self._director.finish()
