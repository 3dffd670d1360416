"""The hooks in torch that every training goes through: the backward pass and the optimizer's step."""

import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from asrun.capture import optimizer_arguments
from asrun.frameworks.plain.trainings import PlainTrainings, ending_of
from asrun.instrument import compiling
from asrun.instrument.evidence import emit, guarded, record_failure
from asrun.instrument.modules import model_among_modules
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.compute.passes import TrainedParameters, is_inside_a_function
from asrun.probes.data.loaders import Loaders
from asrun.probes.optimizer.schedulers import unwrapped
from asrun.recorder.exits import Calls, running_calls
from asrun_schema.probe_evidence.base import STEPS
from asrun_schema.probe_evidence.compute import Graph
from asrun_schema.probe_evidence.deaths import Finished
from asrun_schema.probe_evidence.optimizer import LossScaler
from asrun_schema.probe_evidence.training import Captured

if TYPE_CHECKING:
    from asrun.frameworks.plain.by_hand import UpdatesByHand
    from asrun.instrument.training import Training

EngineListener = Callable[[Any, dict[str, Any]], None]
"""Is given the optimizer and the keyword arguments of its `step`."""


class _AwaitsBackward(Protocol):
    def after_backward(self) -> None: ...


class _SidePass:
    """Holds back a backward pass that reaches nothing that trains, in case a hook of it runs the model."""

    def __init__(self, training: "Training", losses: list[Any]) -> None:
        self.training, self.losses = training, losses

    def after_backward(self) -> None:
        self.losses = []
        self.training.after_backward()


class StepHooks(Watcher):
    """Tells the training under way of each backward pass and update, and begins a plain loop's training.

    The shortest steps feel every Python call. So the hooks test for the rare cases in place, and call a
    function only to handle one.
    """

    def __init__(self) -> None:
        self._loaders, self._trainings = SESSION.watcher(Loaders), SESSION.watcher(PlainTrainings)
        self._cuda: Any = None
        """`torch.cuda`. Until its `_initialized` is set, no CUDA graph can be under capture."""
        self._watches_optimizers = False
        self._by_hand: UpdatesByHand | None = None
        """Set once a backward pass has come before any optimizer. Its module imports torch."""
        self._backward_depth = 0
        self._trained = SESSION.watcher(TrainedParameters)
        self._side_pass: _SidePass | None = None
        self._expects_side_passes = False
        """Whether they outlasted the first step. Until then, only sampled steps are searched for them."""
        self._updating: list[tuple[Any, bool]] = []
        """Each optimizer that is inside its `step`, outermost first, and whether it had gradients before."""
        self._step_calls = 0
        self.at_optimizer: Calls = {}
        """The calls that were running when the latest optimizer was built."""
        self.engine_listeners: list[EngineListener] = []

    def hooks(self) -> list[Hook]:
        return [
            Hook("torch", self._wrap_backward, [Graph]),
            Hook("torch.amp.grad_scaler", self._wrap_scaler, [LossScaler]),
            Hook("torch.optim.optimizer", self._wrap_optimizer, [STEPS]),
        ]

    def _wrap_backward(self, torch: ModuleType) -> None:
        """Wrap `backward` without `wrap`, which would build a generator and two guards in every step."""
        original, tensor_type, self._cuda = torch.autograd.backward, torch.Tensor, torch.cuda

        @functools.wraps(original)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            waiting = None
            try:
                waiting = self._before_backward(
                    [tensors] if type(tensors) is tensor_type else _losses(tensors)
                )
            except Exception as error:
                record_failure([Graph], error)
            self._backward_depth += 1
            try:
                result = original(tensors, *args, **kwargs)
            finally:
                self._backward_depth -= 1
            try:
                if waiting:
                    waiting.after_backward()
            except Exception as error:
                record_failure([Graph], error)
            return result

        torch.autograd.backward = backward
        compiling.hide(vars(torch.autograd), "backward")

    def _wrap_scaler(self, module: ModuleType) -> None:
        wrap(module.GradScaler, "step", self._scaled_step, LossScaler)

    def _wrap_optimizer(self, module: ModuleType) -> None:
        wrap(module.Optimizer, "__init__", self._building, STEPS)

    def _building(self, optimizer: Any, /, *_: Any, **__: Any) -> Watch:
        yield
        self.watch_optimizers()
        self.at_optimizer = running_calls()
        optimizer_arguments.note_built(optimizer)
        self._trained.note_optimizer(optimizer)
        self._trainings.note_built(optimizer)

    def watch_optimizers(self) -> None:
        """Begin to take steps from optimizers. Until then, steps are looked for as updates by hand."""
        if self._watches_optimizers:
            return
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        self._watches_optimizers = True
        if self._by_hand:
            self._by_hand.finish()
        SESSION.load()
        before = register_optimizer_step_pre_hook(self.before_step)
        for handle in before, register_optimizer_step_post_hook(self.after_step):
            compiling.hide(handle.hooks_dict_ref(), handle.id)

    def _before_backward(self, losses: list[Any]) -> _AwaitsBackward | None:
        """Report a backward pass, and return what must be told if it succeeds."""
        if self._backward_depth:
            if not _is_hidden() and (outer := SESSION.active()):
                self._before_nested_backward(outer, losses)
            return None
        if not self._watches_optimizers and not ((active := SESSION.active()) and active.runs_loop):
            return None if _is_hidden() else self._before_backward_by_hand(losses)
        training = SESSION.latest
        if training is None or training.ended or not training.log.is_open or self._cuda._initialized:
            training = _followed_training()
        if training is None:
            return None
        if self._trainings.candidate:
            training = self._training_of(losses, training)
        if training.samples_this_step or self._expects_side_passes:
            self._side_pass = None
            if (is_inner := is_inside_a_function()) or not self._trained.are_reached(losses, training):
                self._expects_side_passes |= training.steps > 0
                if is_inner:
                    return None
                if training.samples_this_step:
                    training.send("on_side_backward", losses)
                self._side_pass = _SidePass(training, losses)
                return self._side_pass
        if not training.runs_loop and (loader := self._loaders.with_next_batch()):
            loader.feed(training, loader.pending.popleft())
        training.before_backward(losses)
        return training if training.samples_this_pass else None

    def _before_nested_backward(self, training: "Training", losses: list[Any]) -> None:
        """Report a pass inside another. If the outer one was held back and this one trains, both count."""
        outer = self._side_pass
        if outer and outer.losses and self._trained.are_reached(losses, training):
            self._side_pass = None
            if not training.runs_loop and (loader := self._loaders.with_next_batch()):
                loader.feed(training, loader.pending.popleft())
            training.before_backward(outer.losses)
        training.nested_backward(losses)

    def _training_of(self, losses: list[Any], current: "Training") -> "Training":
        """Return the next training if these losses train a new optimizer's model, or else the current."""
        if (optimizer := self._trainings.replacing_optimizer(current, losses)) is None:
            return current
        training = self._trainings.begin_next(current) or current
        if not training.started and self._is_updating(optimizer):  # This pass runs in its step's closure.
            _start(training, optimizer)
            training.before_update(optimizer, has_gradients=False)
        return training

    def _before_backward_by_hand(self, losses: list[Any]) -> _AwaitsBackward | None:
        """Look for a step as a change of the weights between two backward passes.

        Once there is an optimizer, such a change is not a step: SAM and MAML make them.
        """
        from asrun.frameworks.plain.by_hand import UpdatesByHand

        by_hand = self._by_hand = SESSION.watcher(UpdatesByHand)
        SESSION.settle = by_hand.settle
        waiting = by_hand.before_backward(losses)
        by_hand.between_steps()
        return waiting

    def before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Report an update that is about to happen.

        A subclass that calls `super().step()`, or a wrapper, fires the hooks again inside its own step.
        """
        try:
            self._step_calls += 1
            if self.engine_listeners:
                self.engine_listeners[-1](optimizer, kwargs)
                return
            if self._updating and not _is_nested():
                self._updating.clear()
            training = SESSION.latest
            if training is None or training.ended or not training.log.is_open or self._cuda._initialized:
                training = _followed_training()
            if training is None:
                return
            # Lightning and L-BFGS run the backward pass inside the step's closure.
            may_have_closure = kwargs or len(args) > 2 or (len(args) == 2 and args[1] is not None)
            has_gradients = not (may_have_closure and any(map(callable, (*args[1:], *kwargs.values()))))
            is_repeated = self._is_updating(optimizer) if self._updating else False
            self._updating.append((optimizer, has_gradients))
            if not is_repeated:
                if training.samples_this_step:  # An optimizer that was unpickled or copied was never built.
                    self._trained.note_optimizer(optimizer)
                if not training.started:
                    _start(training, optimizer)
                training.before_update(optimizer, has_gradients)
        except Exception as error:
            record_failure([STEPS], error)

    def after_step(self, optimizer: Any, _args: tuple[Any, ...], _kwargs: dict[str, Any]) -> None:
        """Report the update, and end the step unless a framework or an earlier optimizer counts the steps."""
        if self.engine_listeners or not self._updating:
            return
        try:
            _, had_gradients = self._updating.pop()
            training = SESSION.latest  # The step's closure may have begun another.
            if training is None or training.ended or training.captured:
                return
            if self._updating and self._is_updating(optimizer):
                return
            training.after_update(optimizer, had_gradients)
            if self._updating or training.counts_steps:
                return
            if training.has_several_optimizers and not training.is_first(optimizer):
                return
            training.end_step(timed_by_hand=training.log.step is not None)
        except Exception as error:
            record_failure([STEPS], error)
            return
        if training.may_stop:
            training.between_steps()

    def _is_updating(self, optimizer: Any) -> bool:
        return any(outer is optimizer for outer, _ in self._updating)

    def _scaled_step(self, scaler: Any, /, optimizer: Any, *_: Any, **__: Any) -> Watch:
        """Count a loss scaler's overflows, and the step that it skips on one.

        On an overflow it never calls an unfused optimizer, but the loop still counts that step.
        """
        step_calls = self._step_calls
        yield
        if not scaler.is_enabled() or self.engine_listeners or (training := _followed_training()) is None:
            return
        found = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
        training.scaled_step(next(iter(found.values())) > 0)
        if self._step_calls == step_calls:
            with as_one_step(unwrapped(optimizer)):
                pass

    def end_at_exit(self) -> None:
        """End a plain loop with its process. A framework's training that is still open was cut short."""
        if self._by_hand:
            self._by_hand.finish()
        if training := SESSION.active():
            is_whole = not training.runs_loop and not hasattr(sys, "last_value")
            training.end(ending_of(training) if is_whole else None)


def _followed_training() -> "Training | None":
    """Return the training that a backward pass or an update belongs to. The first one begins it.

    Steps after a framework's training has ended, as in a calibration, belong to none.
    """
    if _is_hidden():
        return None
    return SESSION.active() if SESSION.latest else SESSION.begin("plain")


def _is_hidden() -> bool:
    """Tell whether the loop is captured as a CUDA graph, and record when that begins.

    The probes get no more of its events, because they could only see it by waiting for the device.
    """
    cuda, latest = sys.modules["torch.cuda"], SESSION.latest
    if not (cuda.is_initialized() and cuda.is_current_stream_capturing()):
        return latest is not None and latest.captured and not latest.ended
    if (training := SESSION.active()) and not training.captured:
        training.captured = True
        emit(Captured(training.log.steps_done))
    return True


def _losses(tensors: Any) -> list[Any]:
    """List the tensors in the first argument of `backward`, which is one of them or a sequence."""
    given = tensors if isinstance(tensors, (list, tuple)) else [tensors]
    return [tensor for tensor in given if hasattr(tensor, "grad_fn")]


def _start(training: "Training", optimizer: Any) -> None:
    """Start a plain loop, whose first optimizer reveals the model, the settings and whether it resumed."""
    from asrun.frameworks.plain.finish import FinishProbe, may_be_killed_unseen
    from asrun.instrument.tensors import parameters_of, steps_in_state

    began = time.perf_counter()
    training.requests += optimizer_arguments.constructor_requests(getattr(optimizer, "optimizer", optimizer))
    if restored := steps_in_state(optimizer):
        training.log.resume(restored)
    training.start(*model_among_modules(parameters_of(optimizer)))
    if may_be_killed_unseen():
        with guarded(Finished):
            training.add_probe(FinishProbe(training, SESSION.watcher(StepHooks).at_optimizer))
    training.leave_out(time.perf_counter() - began)


def _is_nested() -> bool:
    """Tell from the stack whether a step runs inside another. One that raised never fired its second hook."""
    steps = (
        frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return sum(steps) > 1


def hook() -> None:
    """Watch the optimizers from now on. An adapter calls this as its framework begins to train."""
    SESSION.watcher(StepHooks).watch_optimizers()


@contextmanager
def inside_engine(on_step: EngineListener) -> Iterator[None]:
    """Give `on_step` each part of an engine's update, and count none of them as a step of the training."""
    listeners = SESSION.watcher(StepHooks).engine_listeners
    listeners.append(on_step)
    try:
        yield
    finally:
        listeners.pop()


@contextmanager
def as_one_step(optimizer: Any) -> Iterator[None]:
    """Count the block as one update of the optimizer, where torch's hooks do not see it as one."""
    hooks = SESSION.watcher(StepHooks)
    hooks.before_step(optimizer, (optimizer,), {})
    yield
    hooks.after_step(optimizer, (), {})
