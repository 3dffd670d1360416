"""One training, from its first batch to its end: what the probes share, and when each of them looks."""

import math
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from asrun.probes import asked, early, graphs, loaders, modules, optimizers, randomness, templates, tokens
from asrun.probes.batches import Batches, is_packed
from asrun.probes.passes import Passes
from asrun.probes.patching import emit, guarded, log
from asrun.probes.weights import Movement, owner_of
from asrun.recorder import imports, journal
from asrun.recorder.memory import record_peak
from asrun_schema.evidence import Columns, Figure
from asrun_schema.probe_evidence import Ending, Plan, Seed, Vocabulary
from asrun_verify.values.numbers import number

FIRST_STEPS = 4
EARLY_VERDICT = 3
"""The step of the launch after which the first faults are printed."""
SAMPLE_EVERY = 100
REPORT_EVERY = 100
MOST_WAITING = 32


class Training:
    """A plain loop's steps are those of its first optimizer; a framework may tell them itself."""

    def __init__(self, framework: str) -> None:
        begin_journal()
        self.log, self.plan = log(), Plan(framework)
        self.asks: list[asked.Ask] = []
        self.late_asks: Callable[[Any], list[asked.Ask]] = lambda model: []
        self.model: Callable[[], Any] = lambda: None
        self.tokenizer: Any = None
        self.batches = Batches()
        self.passes = Passes()
        self.movement: Movement | None = None
        self.steps = 0
        """In this launch."""
        self.smoothed = self.ended = self.started = False
        self._dropouts: modules.Dropouts | None = None
        self._steppings: dict[int, optimizers.Stepping] = {}
        self._optimizers: dict[int, Callable[[], Any]] = {}
        self._columns: list[str] = []
        self._wanted_rate: float | None = None
        self._shape: tuple[int, ...] = ()
        self._watches_packing = False
        self._published = -math.inf
        self._reset_step()
        self.log.restamp()
        templates.STATE.paused = False

    def _reset_step(self) -> None:
        self.began = time.perf_counter()
        self.rates: list[float] = []
        self._size = 0
        self._own_seconds = 0.0

    @property
    def samples_this_step(self) -> bool:
        return (
            self.steps < FIRST_STEPS
            or self.steps % SAMPLE_EVERY == 0
            or (self.steps < 64 and self.steps % 8 == 0)
        )

    def use_tokenizer(self, tokenizer: Any) -> None:
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self.batches.vocabulary = tokens.Vocabulary(self.tokenizer)

    def start(self, model: Any) -> None:
        """Write the requests and take the weights as they are: call it before the first update."""
        self.started = True
        emit(self.plan)
        if model is not None:
            self.model = weakref.ref(model)
            self.batches.seq2seq = any(
                getattr(vars(m).get("config"), "is_encoder_decoder", False) for m in model.modules()
            )
            with guarded("weights"):
                self.movement = Movement(model, lambda: self.log.steps_done)
        with guarded("loaded"):
            self.asks += self.late_asks(model)
        if self.log.stamp.world_size > 1:
            self.asks.append(asked.ask("world_size", self.log.stamp.world_size, "the launcher"))
        self.asks += [asked.ask(name, None, "every run asks it", "default", name) for name in _ALWAYS_CHECKED]
        self._wanted_rate = number(asked.value_of("learning_rate", self.asks))
        asked.write(self.asks)
        if hasattr(self.tokenizer, "backend_tokenizer") and not self.log.stamp.rank:
            with guarded("vocabulary"):
                ids = self.tokenizer.backend_tokenizer.get_vocab()
                emit(Vocabulary.of(ids, self.tokenizer.eos_token), "the training's tokenizer")

    def begin_step(self, number: int) -> None:
        self.log.step, self.log.steps_done, self.began = number, number - 1, time.perf_counter()

    def feed(self, batch: Any, fetched_at: float | None = None) -> None:
        if not self._size and not self.passes.in_step and self.plan.framework != "transformers":
            self.began = max(self.began, fetched_at or time.perf_counter())
        with guarded("tokens samples loader"):
            if not self._watches_packing and is_packed(batch) and (model := self.model()) is not None:
                self._watches_packing = True
                modules.watch_boundaries(model)
            self._shape = self.batches.feed_one(batch)
            self._size += math.prod(self._shape) if self._shape else 0

    def before_backward(self, losses: list[Any]) -> graphs.Walk | None:
        """Returns the walk over the pass's graph, if this pass is sampled."""
        began, walk = time.perf_counter(), None
        roots = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
        if self.passes.is_new(self._shape) or (self.samples_this_step and not self.passes.in_step):
            with guarded("graph"):
                walk = graphs.Walk()
                walk.add(roots)
        if self.steps < FIRST_STEPS:
            self.passes.weigh(roots, self.movement if self.steps else None)
        if self._dropouts:
            self._dropouts.count()
        self.passes.add(losses)
        self._own_seconds += time.perf_counter() - began
        return walk

    def before_update(self, optimizer: Any, has_gradients: bool) -> None:
        began = time.perf_counter()
        if self._optimizers.get(id(optimizer), lambda: None)() is not optimizer:
            self._meet(optimizer)
        rates = self._steppings[id(optimizer)].rates(optimizer)
        self.rates = self.rates or rates
        if has_gradients:
            self._look_at_gradients(optimizer)
        self._own_seconds += time.perf_counter() - began

    def _meet(self, optimizer: Any) -> None:
        first = not self._steppings
        if not self.started:
            self.asks += optimizers.constructor_asks(optimizer)
            if restored := optimizers.steps_in_state(optimizer):
                self.log.resume(restored)
            self.start(owner_of(optimizers.parameters_of(optimizer)))
        self._optimizers[id(optimizer)] = weakref.ref(optimizer)
        self._steppings[id(optimizer)] = optimizers.Stepping(optimizer, self._wanted_rate)
        if first:
            emit(
                Seed(torch.initial_seed(), bool(randomness.drew_before_seeding), loaders.sampler_seed),
                "the first step",
            )
        if first and (model := self.model()) is not None:
            with guarded("in_force adapter dropout"):
                self._dropouts = modules.Dropouts(model)
                self._dropouts.count()
                modules.report_state(model)

    def _look_at_gradients(self, optimizer: Any) -> None:
        if self.samples_this_step or not self._steppings[id(optimizer)].described:
            with guarded("gradient"):
                optimizers.report_gradient(optimizer)
            if self.movement:
                with guarded("weights"):
                    self.movement.note(optimizers.parameters_of(optimizer), self.steps < 64)

    def after_update(self, optimizer: Any, had_gradients: bool) -> None:
        began, stepping = time.perf_counter(), self._steppings[id(optimizer)]
        if not had_gradients:
            self._look_at_gradients(optimizer)
        if not stepping.described:
            with guarded("optimizer"):
                stepping.describe(optimizer)
        stepping.schedulers.look()
        self._own_seconds += time.perf_counter() - began

    def is_first(self, optimizer: Any) -> bool:
        """Whether no optimizer that stepped before this one is still in use."""
        for key, reference in self._optimizers.items():
            if reference() is optimizer:
                return True
            if reference() is not None and self._steppings[key].idle < _IDLE_STEPS:
                self._steppings[key].idle += 1
                return False
        return False

    def end_step(self, timed_by_hand: bool = False) -> None:
        if not timed_by_hand:
            columns = ["passes", *(f"lr.{index}" for index in range(len(self.rates)))]
            if len(columns) > len(self._columns):
                self._columns = columns
                self.log.write(Columns(columns))
            figures: list[Figure] = [
                self.passes.in_step,
                *(rate if math.isfinite(rate) else None for rate in self.rates),
            ]
            seconds = max(0.0, time.perf_counter() - self.began - self._own_seconds)
            self.log.end_step(seconds, self._size or None, figures)
        self.steps += 1
        self.passes.end_step(self.smoothed)
        if self.steps <= EARLY_VERDICT or self.steps % REPORT_EVERY == 0:
            self.report()
        elif len(self.batches.waiting) >= MOST_WAITING or len(self.passes.waiting) >= MOST_WAITING:
            self._look()
        if self.steps == 1:
            templates.report_request(
                asked.value_of("chat_template", self.asks), self.tokenizer, self.batches.first_rows
            )
            imports.WATCHER.sweep()
        self._reset_step()

    def _look(self) -> None:
        with guarded("tokens samples"):
            self.batches.look()
        self.passes.look()

    def report(self, last: bool = False, rates: bool = False) -> None:
        """Write what has been counted. It is stamped with the last step, so that a replay can be cut off."""
        inside, self.log.step = self.log.step, self.log.steps_done or None
        with guarded("tokens samples loader evaluation"):
            self.batches.report(last)
        self.passes.report()
        if self._dropouts:
            self._dropouts.report()
        if last or rates or self.steps <= EARLY_VERDICT or self.steps % (10 * REPORT_EVERY) == 0:
            optimizers.report_rates(list(self._steppings.values()))
        self.log.step = inside

    def publishes(self) -> bool:
        """At the first checkpoint and then once a minute at most, however often a loop saves."""
        due = time.monotonic() - self._published > 60
        self._published = time.monotonic() if due else self._published
        return due

    def pause(self) -> None:
        """A notebook's loop may go on in the next cell."""
        self.report(last=True)
        if self.movement:
            self.movement.report()

    def between_steps(self) -> None:
        """Outside any guard, because it may stop the run when the user asked for that."""
        early.after_step(self.steps, self.steps == EARLY_VERDICT)

    def end(self, ending: Ending | None) -> None:
        """`ending` is None when the training did not come to its end."""
        if self.ended:
            return
        self.ended, self.log.step = True, None
        templates.STATE.paused = loaders.keeps_batches = True
        with guarded("weights"):
            self.pause()
        if ending:
            for stepping in self._steppings.values():
                stepping.schedulers.look()
            stepped = [stepping.schedulers.stepped for stepping in self._steppings.values()]
            ending.schedulers_stepped = [each for each in stepped if each is not None]
            ending.optimizers, ending.evaluated = len(self._steppings), loaders.evaluated
            emit(ending)
        imports.WATCHER.sweep()
        record_peak(self.log)


_ALWAYS_CHECKED = (
    "tokenizer",
    "eos_token",
    "bos_token",
    "pad_token",
    "dropout",
    "gradient_accumulation_steps",
    "lr_scheduler_type",
)
_IDLE_STEPS = 20
current: Training | None = None


def begin(framework: str) -> Training:
    global current
    if current:
        current.end(Ending())
        if current.movement:
            current.movement.close()
    current = Training(framework)
    loaders.keeps_batches = framework == "plain"
    return current


def active() -> Training | None:
    return current if current and not current.ended and current.log is journal.opened() else None


def begin_journal() -> None:
    """A second training in one process is a launch of its own."""
    if current and current.steps and current.log is log():
        log().end()
        journal.forget()
        log()
