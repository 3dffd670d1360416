"""One training, from its first batch to its end. It counts the steps, and sends events to the probes."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic, perf_counter
from typing import Any

from asrun.instrument import early_verdict
from asrun.instrument.batches import MOST_WAITING, Batch, EvaluationBatches, shape_if_flat
from asrun.instrument.evidence import emit, guarded, record_failure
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
from asrun_schema.probe_evidence.base import EARLY_FAULTS
from asrun_schema.probe_evidence.data import Loader
from asrun_schema.probe_evidence.training import Ending, Plan

REPORT_EVERY = 100
_REPORT_AT_LEAST_EVERY = 1000
_SECONDS_BETWEEN_REPORTS = 1.0
_IDLE_STEPS = 20
_MOST_SHAPES = 256
_EVENTS = [name for name in vars(Probe) if name.startswith(("on_", "after_"))]


@dataclass
class _OptimizerUse:
    optimizer: Callable[[], Any]
    has_updated: bool = False
    idle: int = 0
    """The steps that later optimizers have taken since this one's last."""


class Training(TrainingState):
    """Its steps are those of its first optimizer, unless the framework counts them itself."""

    def __init__(self, plan: Plan, probes: Iterable[type[Probe]]) -> None:
        super().__init__(plan)
        self.log.restamp()
        for kind in probes:
            with guarded(*kind.evidence):
                self.probes.append(kind(self))
        for event in _EVENTS:
            overriding = (p for p in self.probes if getattr(type(p), event) is not getattr(Probe, event))
            self.listeners[event] = [getattr(probe, event) for probe in overriding]
        self._optimizers: dict[int, _OptimizerUse] = {}
        self._columns = 0
        self._reported = -math.inf
        self.shapes: set[tuple[int, ...]] = set()
        self._has_new_shape = self._samples_this_pass = False
        self.unread = self.step_size = 0
        self.step_began, self.own_seconds = perf_counter(), 0.0
        self.step_seconds = math.inf
        """What the last step took, without the recorder's own time."""
        self.judged_early = True

    def send(self, event: str, *details: Any) -> None:
        for method in self.listeners[event]:
            try:
                method(*details)
            except Exception as error:
                self._drop(method, error)

    def _drop(self, method: Any, error: Exception) -> None:
        """A probe that missed an event has wrong counts from then on."""
        probe = method.__self__
        record_failure(probe.evidence, error)
        self.probes = [other for other in self.probes if other is not probe]
        self.stop_sending(*(getattr(probe, event) for event in _EVENTS))

    def start(self, model: Any, modules: Iterable[Any] = ()) -> None:
        """Call it before the first update, once `plan` and `requests` are complete."""
        self.started, self.modules = True, [*map(weakref.ref, modules)]
        self.earlier_modules = self.modules or [*map(weakref.ref, modules_built_so_far())]
        emit(self.plan)
        if model is not None:
            self.model, self.has_model = weakref.ref(model), True
        self.send("on_start", model)

    def begin_epoch(self, loader: Any) -> None:
        self.epoch, self.loader, self.wants_examples = self.epoch + 1, loader, True

    def begin_step(self, number: int) -> None:
        """For a framework that counts the steps, as is `end_step`."""
        self.log.step, self.log.steps_done, self.step_began = number, number - 1, perf_counter()
        self.own_seconds = 0.0

    def feed(self, inputs: Any, fetched_at: float | None = None) -> None:
        is_first = not self.step_size and not self.backward_passes and not self.counts_steps
        if is_first and (began := fetched_at or perf_counter()) > self.step_began:
            self.step_began, self.own_seconds = began, 0.0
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
        if shape not in self.shapes and len(self.shapes) < _MOST_SHAPES:
            self.shapes.add(shape)
            self._has_new_shape = True
        self.step_size += batch.size if batch else math.prod(shape)
        self.batch_sizes[shape[0]] += 1
        self.examples[self.epoch] += shape[0]
        if batch:
            self.unread += 1
            self.send("on_batch", batch)

    def before_backward(self, losses: list[Any]) -> None:
        began = perf_counter()
        self._samples_this_pass = self._has_new_shape or (self.samples_this_step and not self.backward_passes)
        if self._samples_this_pass:
            self._has_new_shape = False
            self.send("on_sampled_backward", losses)
        self.send("on_backward", losses)
        self.backward_passes += 1
        self.all_passes += 1
        self.own_seconds += perf_counter() - began

    def nested_backward(self, losses: list[Any]) -> None:
        if self._samples_this_pass:
            self.send("on_nested_backward", losses)

    def after_backward(self) -> None:
        if self._samples_this_pass:
            self._samples_this_pass = False
            self.send("after_backward")

    def before_update(self, optimizer: Any, has_gradients: bool) -> None:
        began, use = perf_counter(), self._optimizers.get(key := id(optimizer))
        if use is None or use.optimizer() is not optimizer:
            use = self._optimizers[key] = _OptimizerUse(weakref.ref(optimizer))
            self.send("on_optimizer", optimizer)
        use.idle = 0
        self.send("on_update", optimizer)
        if has_gradients and (self.samples_gradients or not use.has_updated):
            self.send("on_gradients", optimizer)
        self.own_seconds += perf_counter() - began

    def after_update(self, optimizer: Any, had_gradients: bool) -> None:
        began, use = perf_counter(), self._optimizers[id(optimizer)]
        if not had_gradients and (self.samples_gradients or not use.has_updated):
            self.send("on_gradients", optimizer)
        self.send("after_update", optimizer)
        if self.samples_this_step or not use.has_updated:
            use.has_updated = True
            self.send("after_sampled_update", optimizer)
        self.own_seconds += perf_counter() - began

    def leave_out(self, seconds: float) -> None:
        """Time that the recorder took, which is no part of the step's."""
        self.own_seconds += seconds

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """For work that only some steps do, as generating is."""
        began, before = perf_counter(), self.own_seconds
        try:
            yield
        finally:
            self.own_seconds = before + perf_counter() - max(began, self.step_began)

    def scaled_step(self, overflowed: Any) -> None:
        self.skipped = overflowed + (0 if self.skipped is None else self.skipped)

    def is_first(self, optimizer: Any) -> bool:
        """Whether no optimizer that stepped before this one is still in use."""
        for use in self._optimizers.values():
            if use.optimizer() is optimizer:
                return True
            if use.optimizer() is not None and use.idle < _IDLE_STEPS:
                use.idle += 1
                return False
        return False

    def end_step(self, timed_by_hand: bool = False) -> None:
        if not timed_by_hand:
            self.log.step = None
            self._write_step()
        steps = self.steps = self.steps + 1
        if steps <= EARLY_VERDICT or (steps % REPORT_EVERY == 0 and self._is_report_due()):
            self.report(Moment.STEP)
        elif self.unread >= MOST_WAITING:
            self._read()
        self.send("on_step")
        self.samples_this_step = (
            steps % SAMPLE_EVERY == 0 if steps >= EARLY_STEPS else steps < FIRST_STEPS or steps % 8 == 0
        )
        # Gradients often grow to the clipping limit only as a warmup ends, so early ones are all measured.
        self.samples_gradients = self.samples_this_step or steps < 16
        self.learning_rates, self.backward_passes, self.step_size = [], 0, 0
        self.step_began, self.own_seconds = perf_counter(), 0.0

    def _is_report_due(self) -> bool:
        """A report waits for the device, and takes as long as several short steps."""
        is_recent = self.log.may_hold and monotonic() - self._reported < _SECONDS_BETWEEN_REPORTS
        if is_recent and self.steps % _REPORT_AT_LEAST_EVERY:
            return False
        self._reported = monotonic()
        return True

    def _read(self) -> None:
        self.unread = 0
        self.send("on_read")

    def _write_step(self) -> None:
        figures: list[Figure] = [self.backward_passes, *self.learning_rates]
        if len(figures) > self._columns:
            self._columns = len(figures)
            self.log.write(Columns(["passes", *(f"lr.{index}" for index in range(len(figures) - 1))]))
        self.step_seconds = max(0.0, perf_counter() - self.step_began - self.own_seconds)
        self.log.end_step(self.step_seconds, self.step_size or None, figures)

    def between_steps(self) -> None:
        """Call it outside any guard: it raises `SystemExit` when `--fail-fast` stops the run."""
        if self.steps == EARLY_VERDICT and self.judged_early:
            with guarded(EARLY_FAULTS):
                early_verdict.judge(self.log)
        if self.steps < early_verdict.WATCHED_STEPS:
            early_verdict.stop_if_told()

    def new_evaluation(self, label: str) -> EvaluationBatches:
        """Add the batches to it, and give it to `evaluated`."""
        return EvaluationBatches(label, self.special_tokens)

    def evaluated(self, evaluation: EvaluationBatches) -> None:
        self.send("on_evaluation", evaluation)

    def measured(self, step: int, values: dict[str, float]) -> None:
        self.send("on_metrics", step, values)

    def report(self, moment: Moment) -> None:
        """The evidence is stamped with the last step, so that steps replayed after a resume count once."""
        inside, self.log.step = self.log.step, self.log.steps_done or None
        self._read()
        self.send("on_report", moment)
        self.log.step = inside

    def saving(self) -> None:
        self.send("on_save")

    def optimizers(self) -> list[Any]:
        """Those that have stepped, and that the script still holds."""
        return [found for use in self._optimizers.values() if (found := use.optimizer()) is not None]

    def checkpoint(self) -> None:
        self.report(Moment.CHECKPOINT)

    def report_weights(self) -> None:
        self.send("on_final_weights")

    def pause(self) -> None:
        """A notebook's loop may go on in the next cell."""
        self.report(Moment.LAST)
        self.report_weights()

    def end(self, ending: Ending | None) -> None:
        """`ending` is None when the training did not come to its end."""
        if self.ended:
            return
        self.ended, self.log.step = True, None
        self.pause()
        self.send("on_end", ending)
        if ending:
            ending.optimizers = len(self._optimizers)
            emit(ending)

    def close(self) -> None:
        self.send("on_close")
