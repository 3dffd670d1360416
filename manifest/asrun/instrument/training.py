"""Counts the steps of one training, from its first batch to its end, and sends events to the probes.

Every loop takes this one path, and `benchmarks/loop.py` measures what it costs. The events of every step are
sent by loops that are written out, to save each step three calls of `send`.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic, perf_counter
from typing import Any

from asrun.instrument.batches import MOST_WAITING, Batch, EvaluationBatches, shape_if_flat
from asrun.instrument.early_verdict import EarlyVerdict
from asrun.instrument.evidence import emit, evidence_missing, guarded, log, record_failure
from asrun.instrument.modules import modules_built_so_far
from asrun.instrument.probe import (
    EARLY_STEPS,
    EARLY_VERDICT,
    FIRST_STEPS,
    SAMPLE_EVERY,
    Moment,
    Probe,
    TrainingState,
)
from asrun_schema.evidence import Columns, Figure
from asrun_schema.probe_evidence.base import EARLY_FAULTS, UNSAMPLED_SHAPES
from asrun_schema.probe_evidence.data import Loader
from asrun_schema.probe_evidence.training import Ability, Ending, Plan

SHORT_STEP = 0.002
"""The row of a step of fewer seconds is held back. Writing it at once would cost about 1% or more."""
_REPORT_AT_LEAST_EVERY = 1000
_SECONDS_BETWEEN_REPORTS = 1.0
_JUDGED_AGAIN_AFTER = 16
_IDLE_STEPS = 20
_MOST_SHAPES = 256
_EVENTS = [name for name in vars(Probe) if name.startswith(("on_", "after_"))]


@dataclass(slots=True)
class _OptimizerUse:
    optimizer: Callable[[], Any]
    has_updated: bool = False
    idle: int = 0
    """The steps that later optimizers have taken since this one's last."""


class Training(TrainingState):
    """Follows one training. Its steps are those of its first optimizer, unless the framework counts them."""

    def __init__(self, plan: Plan, probes: Iterable[type[Probe]]) -> None:
        super().__init__(plan, log(), plan.can(Ability.COUNTS_STEPS), plan.can(Ability.REPORTS_EARLY_STOP))
        self.log.restamp()
        self.listeners = {event: [] for event in _EVENTS}
        for kind in probes:
            with guarded(*kind.evidence):
                self.add_probe(kind(self))
        self._optimizers: dict[int, _OptimizerUse] = {}
        self._optimizers_seen = 0
        self._latest_use = _OptimizerUse(lambda: None)
        self.has_several_optimizers = False
        self._updates_before_epoch = self._updates()
        self.steps_span_epochs = False
        """Whether a whole epoch of a plain loop has made no update, and left its gradients to the next."""
        self._columns = 0
        self._reported = -math.inf
        self._shapes: set[tuple[int, ...]] = set()
        self.samples_this_pass = False
        self._next_review = 1
        """The next step after which a report is due, or the sampling changes."""
        self._holds_below = -math.inf
        """The row of the step under way is held back if it takes fewer seconds than this."""
        self._unread = self._step_size = 0
        self._step_began, self._own_seconds = perf_counter(), 0.0
        self._early_verdict = EarlyVerdict(self.log)
        self.judged_early = True
        """Whether faults are printed while it runs. They are not for a trial that may be thrown away."""
        self.may_stop = False
        """Whether `between_steps` has anything to do before the next step."""
        self._is_to_be_judged = False

    def add_probe(self, probe: Probe) -> None:
        self.probes.append(probe)
        for event in _EVENTS:
            if getattr(type(probe), event) is not getattr(Probe, event):
                self.listeners[event].append(getattr(probe, event))

    def send(self, event: str, *details: Any) -> None:
        # If the script has dropped its model, a collection in the middle of an event would close the probes.
        _kept_alive = self.model()
        for listener in self.listeners[event]:
            try:
                listener(*details)
            except Exception as error:
                self._drop(listener, error)

    def _send_untimed(self, event: str, *details: Any) -> None:
        """Send a costly event that only some steps have, and leave its time out of the step's."""
        began = perf_counter()
        self.send(event, *details)
        self._own_seconds += perf_counter() - began

    def _drop(self, method: Any, error: Exception) -> None:
        """Send a probe that raised no more events. It missed one, so its counts would be wrong."""
        probe = method.__self__
        record_failure(probe.evidence, error)
        self.probes = [other for other in self.probes if other is not probe]
        self.stop_sending(*(getattr(probe, event) for event in _EVENTS))

    def start(self, model: Any, modules: Iterable[Any] = ()) -> None:
        """Show the probes the model. Call it before the first update, with `plan` and `requests` complete."""
        self.started, self.modules = True, [*map(weakref.ref, modules)]
        self.earlier_modules = self.modules or [*map(weakref.ref, modules_built_so_far())]
        emit(self.plan)
        if model is not None:
            self.model, self.has_model = weakref.ref(model), True
        self.send("on_start", model)

    def begin_epoch(self, loader: Any) -> None:
        self.epoch, self.loader, self.wants_examples = self.epoch + 1, loader, True
        self._updates_before_epoch = self._updates()

    def _updates(self) -> tuple[int, int]:
        """Return a value that changes with each update, whichever optimizer makes it."""
        return self.steps, sum(use.idle for use in self._optimizers.values())

    def is_epoch_without_update(self) -> bool:
        return self.epoch > 0 and self._updates() == self._updates_before_epoch

    def forget_epoch(self) -> None:
        """Take back the latest epoch, whose batches were only a trial. The next one gets its number."""
        self.send("on_epoch_forgotten")
        self.examples.pop(self.epoch, None)
        self.epoch -= 1

    def begin_step(self, number: int) -> None:
        """Begin a step of a framework that counts them, and that later calls `end_step`."""
        self.log.step, self.log.steps_done = number, number - 1
        self._step_began, self._own_seconds = perf_counter(), 0.0

    def feed(self, inputs: Any, fetched_at: float | None = None) -> None:
        """Count a micro-batch. A step begins with its first one, unless the framework counts the steps."""
        is_first = not self._step_size and not self.backward_passes and not self.counts_steps
        if is_first and (began := fetched_at or perf_counter()) > self._step_began:
            self._step_began, self._own_seconds = began, 0.0
        batch = None
        try:
            if self.wants_examples or not (shape := shape_if_flat(inputs)):
                batch = Batch(inputs, self.epoch, self.special_tokens, self.wants_examples)
                shape = batch.shape
        except Exception as error:
            readers = (probe for probe in self.probes if probe.on_batch in self.listeners["on_batch"])
            record_failure([Loader, *(name for probe in readers for name in probe.evidence)], error)
            return
        if not shape:
            return
        # Old shapes stay compiled past the recompile limit, so each new shape is worth a look.
        if shape not in self._shapes and len(self._shapes) <= _MOST_SHAPES:
            self._shapes.add(shape)
            self.samples_next_pass = True
            if len(self._shapes) > _MOST_SHAPES:
                evidence_missing([UNSAMPLED_SHAPES], f"the batches had over {_MOST_SHAPES} shapes")
        self._step_size += batch.size if batch else math.prod(shape)
        self.batch_sizes[shape[0]] += 1
        self.examples[self.epoch] += shape[0]
        if batch:
            self._unread += 1
            self.send("on_batch", batch)

    def before_backward(self, losses: list[Any]) -> None:
        self.samples_this_pass = self.samples_next_pass or (
            self.samples_this_step and not self.backward_passes
        )
        if self.samples_this_pass:
            self.samples_next_pass = False
            self._send_untimed("on_sampled_backward", losses)
        for listener in self.listeners["on_backward"]:
            try:
                listener(losses)
            except Exception as error:
                self._drop(listener, error)
        self.backward_passes += 1
        self.all_passes += 1

    def nested_backward(self, losses: list[Any]) -> None:
        if self.samples_this_pass:
            self.send("on_nested_backward", losses)

    def after_backward(self) -> None:
        if self.samples_this_pass:
            self.samples_this_pass = False
            self.send("after_backward")

    def before_update(self, optimizer: Any, has_gradients: bool) -> None:
        """Report an update. It has no gradients yet if its closure runs the backward pass."""
        if (use := self._latest_use).optimizer() is not optimizer:
            use = self._turn_to(optimizer)
        for listener in self.listeners["on_update"]:
            try:
                listener(optimizer)
            except Exception as error:
                self._drop(listener, error)
        if has_gradients and (self.samples_gradients or not use.has_updated):
            self._send_untimed("on_gradients", optimizer)

    def _turn_to(self, optimizer: Any) -> _OptimizerUse:
        """Make this optimizer the latest, and show it to the probes if it is new."""
        use = self._optimizers.get(id(optimizer))
        if use is None or use.optimizer() is not optimizer:
            # It may have the id of one that the script has dropped, and must not take that one's place.
            self._optimizers = {key: u for key, u in self._optimizers.items() if u.optimizer() is not None}
            self._optimizers_seen += 1
            use = self._optimizers[id(optimizer)] = _OptimizerUse(weakref.ref(optimizer))
            self.has_several_optimizers = len(self._optimizers) > 1
            self._send_untimed("on_optimizer", optimizer)
        self._latest_use, use.idle = use, 0
        return use

    def after_update(self, optimizer: Any, had_gradients: bool) -> None:
        if (use := self._latest_use).optimizer() is not optimizer:
            use = self._optimizers[id(optimizer)]
        if not had_gradients and (self.samples_gradients or not use.has_updated):
            self._send_untimed("on_gradients", optimizer)
        for listener in self.listeners["after_update"]:
            try:
                listener(optimizer)
            except Exception as error:
                self._drop(listener, error)
        if self.samples_this_step or not use.has_updated:
            use.has_updated = True
            self._send_untimed("after_sampled_update", optimizer)

    def leave_out(self, seconds: float) -> None:
        """Leave time that the recorder took out of the step's."""
        self._own_seconds += seconds

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Leave the block out of the step's time. It is for work that only some steps do, like generating."""
        began, before = perf_counter(), self._own_seconds
        try:
            yield
        finally:
            self._own_seconds = before + perf_counter() - max(began, self._step_began)

    def scaled_step(self, overflowed: Any) -> None:
        """Count a step of a loss scaler. `overflowed` may be a tensor, which stays on its device."""
        self.skipped = overflowed + (0 if self.skipped is None else self.skipped)

    def is_first(self, optimizer: Any) -> bool:
        """Tell whether this optimizer's updates end the steps: no earlier one is still in use."""
        for use in self._optimizers.values():
            if use.optimizer() is optimizer:
                return True
            if use.optimizer() is not None and use.idle < _IDLE_STEPS:
                use.idle += 1
                return False
        return False

    def end_step(self, timed_by_hand: bool = False) -> None:
        """Count a step and write its row, unless the script times it with `run.step()`, which does that."""
        if not timed_by_hand:
            seconds = perf_counter() - self._step_began - self._own_seconds
            figures: list[Figure] = [self.backward_passes, *self.learning_rates]
            if len(figures) > self._columns:
                self._name_columns(len(figures))
            self.log.step, hold = None, seconds < self._holds_below
            self.log.end_step(seconds if seconds > 0 else 0.0, self._step_size or None, figures, hold)
        self.steps += 1
        if self.steps >= self._next_review or self._unread >= MOST_WAITING or self.listeners["on_step"]:
            self._review()
        self.learning_rates, self.backward_passes, self._step_size = [], 0, 0
        self._step_began, self._own_seconds = perf_counter(), 0.0

    def _review(self) -> None:
        """Give the probes what is due after this step, and decide how closely to look at the next."""
        steps = self.steps
        has_news = steps == EARLY_VERDICT or (self.samples_this_step and steps > _JUDGED_AGAIN_AFTER)
        self._is_to_be_judged = has_news and self.judged_early and self._early_verdict.is_due(steps)
        is_routine = steps <= EARLY_VERDICT or (steps % SAMPLE_EVERY == 0 and self._is_report_due())
        if is_routine or self._is_to_be_judged:
            self.report(Moment.STEP)
        elif self._unread >= MOST_WAITING:
            self._read()
        self.send("on_step")
        self.may_stop = True
        self.samples_this_step = (
            steps % SAMPLE_EVERY == 0 if steps >= EARLY_STEPS else steps < FIRST_STEPS or steps % 8 == 0
        )
        # Gradients often grow to the clipping limit only as a warmup ends, so early ones are all measured.
        self.samples_gradients = self.samples_this_step or steps < 16
        if steps < EARLY_STEPS or self.samples_this_step:
            # A row that is not held is written with those that were, so fewer than SAMPLE_EVERY ever wait.
            self._next_review, self._holds_below = steps + 1, -math.inf
        else:
            self._next_review, self._holds_below = steps - steps % SAMPLE_EVERY + SAMPLE_EVERY, SHORT_STEP

    def _name_columns(self, count: int) -> None:
        self._columns = count
        self.log.write(Columns(["passes", *(f"lr.{index}" for index in range(count - 1))]))

    def _is_report_due(self) -> bool:
        """Skip a report that soon follows another: it waits for the device, and costs several short steps."""
        is_recent = self.log.may_hold and monotonic() - self._reported < _SECONDS_BETWEEN_REPORTS
        if is_recent and self.steps % _REPORT_AT_LEAST_EVERY:
            return False
        self._reported = monotonic()
        return True

    def _read(self) -> None:
        self._unread = 0
        self.send("on_read")

    def between_steps(self) -> None:
        """Judge what the probes have just reported, and raise `SystemExit` if `--fail-fast` stops the run.

        Call it outside any guard.
        """
        if not self.may_stop:
            return
        self.may_stop = False
        if self._is_to_be_judged:
            with guarded(EARLY_FAULTS), self.untimed():
                self._early_verdict.judge(self.steps)
        self._early_verdict.stop_if_told()

    def new_evaluation(self, label: str) -> EvaluationBatches:
        """Begin an evaluation of one set. Add the batches to the result, and give it to `evaluated`."""
        return EvaluationBatches(label, self.special_tokens)

    def evaluated(self, evaluation: EvaluationBatches) -> None:
        self.send("on_evaluation", evaluation)

    def measured(self, step: int, values: dict[str, float]) -> None:
        self.send("on_metrics", step, values)

    def report(self, moment: Moment) -> None:
        """Have the probes write what they have counted.

        The evidence is stamped with the last step, so that steps replayed after a resume count once.
        """
        inside, self.log.step = self.log.step, self.log.steps_done or None
        self._read()
        self.send("on_report", moment)
        self.log.step = inside

    def saving(self) -> None:
        self.send("on_save")

    def optimizers(self) -> list[Any]:
        """List the optimizers that have stepped, and that the script still holds."""
        return [found for use in self._optimizers.values() if (found := use.optimizer()) is not None]

    def checkpoint(self) -> None:
        self.report(Moment.CHECKPOINT)

    def report_weights(self) -> None:
        self.send("on_final_weights")

    def pause(self) -> None:
        """Report as at the end, but stay open: a notebook's loop may go on in the next cell."""
        self.report(Moment.LAST)
        self.report_weights()

    def wind_up(self, ending: Ending) -> Ending:
        """Have the probes write all that they write at the end, and complete the ending."""
        self.pause()
        self.send("on_end", ending)
        ending.optimizers = self._optimizers_seen
        return ending

    def end(self, ending: Ending | None) -> None:
        """End the training, once. `ending` is None if it was cut short."""
        if self.ended:
            return
        self.ended, self.log.step = True, None
        if ending:
            emit(self.wind_up(ending))
        else:
            self.pause()
            self.send("on_end", None)

    def close(self) -> None:
        self.send("on_close")
