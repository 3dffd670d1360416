"""The hooks in torch that every training goes through: backward, and the optimizer's step."""

import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from asrun.capture import optimizer_arguments
from asrun.frameworks.plain import trainings
from asrun.instrument import compiling
from asrun.instrument.evidence import emit, record_failure
from asrun.instrument.modules import model_among_modules
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.session import SESSION
from asrun.probes.data import loaders
from asrun.probes.optimizer.schedulers import unwrapped
from asrun_schema.probe_evidence.base import STEPS
from asrun_schema.probe_evidence.compute import Graph
from asrun_schema.probe_evidence.optimizer import LossScaler
from asrun_schema.probe_evidence.training import Captured

if TYPE_CHECKING:
    from asrun.frameworks.plain.short_steps import ShortSteps
    from asrun.instrument.training import Training

_hooked = False
_backward_depth = 0
_updating: list[tuple[Any, bool]] = []
_updates = 0
_inside_engine: list[Callable[[Any, dict[str, Any]], None]] = []
_short_cut: "ShortSteps | None" = None
_by_hand: Any = None
"""The module, once a backward pass has come before any optimizer. It imports torch."""


def install(module: ModuleType) -> None:
    wrap(module.Optimizer, "__init__", _building, STEPS)


def watch_backward(torch: ModuleType) -> None:
    """Written out, because `wrap` would build a generator and two guards in every step."""
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        global _backward_depth
        watcher = None
        try:
            if _backward_depth or not (_short_cut and _short_cut.before_backward(tensors)):
                watcher = _backward(tensors)
        except Exception as error:
            record_failure([Graph], error)
        _backward_depth += 1
        try:
            result = original(tensors, *args, **kwargs)
        finally:
            _backward_depth -= 1
        try:
            if watcher:
                watcher.after_backward()
        except Exception as error:
            record_failure([Graph], error)
        return result

    torch.autograd.backward = backward
    compiling.hide(vars(torch.autograd), "backward")


def watch_scaler(module: ModuleType) -> None:
    wrap(module.GradScaler, "step", _scaled_step, LossScaler)


def _building(optimizer: Any, *_: Any, **__: Any) -> Watch:
    global _short_cut
    yield
    _short_cut = None
    hook()
    optimizer_arguments.note_built(optimizer)
    trainings.note_built(optimizer)


def hook() -> None:
    """Not before there is an optimizer. Until then, steps are looked for as updates by hand."""
    global _hooked
    if not _hooked:
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        _hooked = True
        _finish_by_hand()
        SESSION.load()
        before = register_optimizer_step_pre_hook(_before_step)
        for handle in before, register_optimizer_step_post_hook(_after_step):
            compiling.hide(handle.hooks_dict_ref(), handle.id)


def _finish_by_hand() -> None:
    if _by_hand:
        _by_hand.finish()


def _is_hidden() -> bool:
    """Once the loop is captured as a CUDA graph, the probes wait: they could only see it through the
    device."""
    global _short_cut
    cuda, current = sys.modules["torch.cuda"], SESSION.latest
    capturing = cuda.is_initialized() and cuda.is_current_stream_capturing()
    if not capturing:
        return current is not None and current.captured and not current.ended
    if (current := SESSION.active()) and not current.captured:
        current.captured, _short_cut = True, None
        emit(Captured(current.log.steps_done))
    return True


def _training() -> "Training | None":
    """Steps after a framework's training has ended, as of a calibration, are not the run's."""
    return SESSION.active() if SESSION.latest else SESSION.begin("plain")


def _backward(tensors: Any) -> Any:
    """Returns what to tell when the pass has succeeded."""
    if _is_hidden():
        return None
    if hasattr(tensors, "grad_fn"):
        losses = [tensors]
    else:
        losses = [t for t in tensors if hasattr(t, "grad_fn")] if isinstance(tensors, (list, tuple)) else []
    if not _backward_depth:
        return _before_backward(losses) if _hooked else _before_backward_by_hand(losses)
    if outer := SESSION.active():
        outer.nested_backward(losses)
    return None


def _before_backward(losses: list[Any]) -> "Training | None":
    if current := _training():
        if (optimizer := trainings.beginning_anew(current, losses)) is not None:
            current = trainings.begin_next(current) or current
            if not current.started and _is_updating(optimizer):  # This pass runs in its step's closure.
                _start(current, optimizer)
                current.before_update(optimizer, has_gradients=False)
        if not current.runs_loop:
            trainings.feed(current, loaders.take())
        current.before_backward(losses)
    return current


def _before_backward_by_hand(losses: list[Any]) -> Any:
    """Beside an optimizer, a change between two backward passes is no step: SAM and MAML make such."""
    global _by_hand
    from asrun.frameworks.plain import by_hand

    if (current := SESSION.active()) and current.runs_loop:
        return _before_backward(losses)
    _by_hand, SESSION.settle = by_hand, by_hand.settle
    watcher = by_hand.before_backward(losses)
    by_hand.between_steps()
    return watcher


def _start(current: "Training", optimizer: Any) -> None:
    """The first optimizer to step reveals the model, the settings and whether the run has resumed."""
    from asrun.instrument.tensors import parameters_of, steps_in_state

    began = time.perf_counter()
    current.requests += optimizer_arguments.constructor_requests(getattr(optimizer, "optimizer", optimizer))
    if restored := steps_in_state(optimizer):
        current.log.resume(restored)
    current.start(*model_among_modules(parameters_of(optimizer)))
    current.leave_out(time.perf_counter() - began)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    """A subclass that calls `super().step()`, or a wrapper, fires the hooks again inside its own."""
    global _updates, _short_cut
    try:
        _updates += 1
        if _inside_engine:
            _inside_engine[-1](optimizer, kwargs)
            return
        is_plain = len(args) == 1 and not kwargs and not _updating
        if _short_cut and is_plain and _short_cut.before_update(optimizer):
            _updating.append((optimizer, True))
            return
        _short_cut = None
        if _is_hidden():
            return
        if _updating and not _is_nested():
            _updating.clear()
        # Lightning and L-BFGS run backward inside the step's closure.
        has_gradients = not ((kwargs or len(args) > 1) and any(map(callable, (*args[1:], *kwargs.values()))))
        is_repeated = bool(_updating) and _is_updating(optimizer)
        _updating.append((optimizer, has_gradients))
        if not is_repeated and (current := _training()):
            if not current.started:
                _start(current, optimizer)
            current.before_update(optimizer, has_gradients)
    except Exception as error:
        record_failure([STEPS], error)


def _is_updating(optimizer: Any) -> bool:
    return any(outer is optimizer for outer, _ in _updating)


def _is_nested() -> bool:
    """Tell from the stack whether a step runs inside another. One that raised never fired its second hook."""
    steps = (
        frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return sum(steps) > 1


def _after_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    global _short_cut
    current = None
    try:
        if _inside_engine:
            return
        if _short_cut and _short_cut.end_step(optimizer):
            _updating.clear()
            return
        _short_cut = None
        if _is_hidden():
            return
        _, had_gradients = _updating.pop()
        if not (_updating and _is_updating(optimizer)) and (found := _training()):
            found.after_update(optimizer, had_gradients)
            if not _updating and not found.counts_steps and found.is_first(optimizer):
                current = found
                found.end_step(timed_by_hand=found.log.step is not None)
                _short_cut = _short_cut_after(found, optimizer)
    except Exception as error:
        record_failure([STEPS], error)
    if current:
        current.between_steps()


def _short_cut_after(current: "Training", optimizer: Any) -> "ShortSteps | None":
    from asrun.frameworks.plain.short_steps import after_step  # It imports torch.

    return after_step(current, optimizer)


@contextmanager
def inside_engine(on_step: Callable[[Any, dict[str, Any]], None]) -> Iterator[None]:
    """An engine steps its optimizer in parts. Each goes to `on_step`, and is no step of the training."""
    _inside_engine.append(on_step)
    try:
        yield
    finally:
        _inside_engine.pop()


@contextmanager
def as_one_step(optimizer: Any) -> Iterator[None]:
    """For an update that torch's hooks do not see as one."""
    _before_step(optimizer, (optimizer,), {})
    yield
    _after_step(optimizer, (), {})


def _scaled_step(scaler: Any, optimizer: Any, *_: Any, **__: Any) -> Watch:
    """On an overflow the scaler never calls an unfused optimizer. The loop still counts that step."""
    updates = _updates
    yield
    if not scaler.is_enabled() or _inside_engine or _is_hidden() or (current := _training()) is None:
        return
    found = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
    current.scaled_step(next(iter(found.values())) > 0)
    if _updates == updates:
        with as_one_step(unwrapped(optimizer)):
            pass


def end_at_exit() -> None:
    """A plain loop ends with its process. A framework's training that is still open was cut short."""
    _finish_by_hand()
    if current := SESSION.active():
        whole = not current.runs_loop and not hasattr(sys, "last_value")
        current.end(trainings.ending_of(current) if whole else None)
