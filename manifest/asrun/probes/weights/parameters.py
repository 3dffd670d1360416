"""Follows the parameters from before the first step to the last: which moved, and their final values."""

import hashlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from asrun.instrument.evidence import emit, guarded
from asrun.instrument.probe import EARLY_STEPS, Probe, TrainingState
from asrun.instrument.tensors import EngineOptimizer, checksum, is_whole, parameters_of, sampled
from asrun_schema.probe_evidence.evaluation import Metrics
from asrun_schema.probe_evidence.weights import Parameter, Weights
from asrun_verify.artifacts import fingerprint

_MOST_TENSORS = 20_000
_MOST_METRICS = 1000


class WeightTracker:
    """Samples a model's parameters, and notes whether each is trained, optimized and given a gradient.

    It holds them only for as long as the script holds the model.
    """

    def __init__(self, model: Any, step: Callable[[], int], is_sound: Callable[[], bool]) -> None:
        named = list(model.named_parameters())[:_MOST_TENSORS]
        self.parameters = {name: p for name, p in named if is_whole(p) and p.numel()}
        self.partial = any(not is_whole(p) and p.requires_grad for _, p in named)
        if self.partial:  # Each rank then reports its part.
            self.parameters = {}
        self.sees_gradients = not self.partial
        self._step, self._is_sound = step, is_sound
        self._before = dict(zip(self.parameters, sampled(self.parameters.values()), strict=True))
        self._sums = {name: checksum(p) for name, p in self.parameters.items()}
        self._roles: dict[str, set[str]] = {name: set() for name in self.parameters}
        self._mark_frozen(model)
        self._frozen_at: dict[str, int] = {}
        """These are the checksums of frozen parameters that an optimizer held with a gradient."""
        self._reported_at = -1
        self._own, self._has_others = set(map(id, model.parameters())), False
        self.on_release: list[Callable[[], None]] = []
        """Other probes that hold some of the parameters add a call here that lets go of them."""
        self.release = weakref.finalize(model, self._last_look)
        self.release.atexit = False

    def _mark_frozen(self, model: Any) -> None:
        """Mark the parameters that the script meant to freeze in a way that does nothing.

        Those ways are `module.requires_grad = False`, and a typo in the attribute's name.
        """
        marked = {
            id(p) for m in model.modules() if vars(m).get("requires_grad") is False for p in m.parameters()
        }
        for name, p in self.parameters.items():
            if id(p) in marked or any(
                vars(p).get(typo) is False for typo in ("require_grad", "requires_grads")
            ):
                self._roles[name].add("f")

    def rewind(self, initial: dict[int, tuple[Any, int]]) -> None:
        """Start from these samples and checksums, for parameters that were already updated by hand."""
        for name, p in self.parameters.items():
            if id(p) in initial:
                self._before[name], self._sums[name] = initial[id(p)]

    def initial(self) -> dict[int, str]:
        """Return each parameter's sample from before the first step, by its id."""
        return {id(p): fingerprint.sample(self._before[name]) for name, p in self.parameters.items()}

    def note(self, optimized: list[Any], gradients: bool, by_engine: bool = False) -> None:
        """Note which parameters are trainable, are optimized and have a gradient. Call it inside a step.

        With `gradients` it also looks at their values, which waits for the device. An engine takes the
        gradients away from the parameters that it holds, so with `by_engine` those all count as having one.
        """
        members, unknown = set(map(id, optimized)), []
        self.sees_gradients = not (self.partial or by_engine)
        self._has_others |= any(p.ndim > 1 and id(p) not in self._own for p in optimized)
        for name, p in self.parameters.items():
            role = self._roles[name]
            role.update("t" * p.requires_grad + "o" * (id(p) in members) + "g" * (p.grad is not None))
            role.update("g" * (by_engine and id(p) in members))
            if not p.requires_grad and p.grad is not None and id(p) in members:
                self._frozen_at.setdefault(name, checksum(p))
            elif p.requires_grad:
                self._frozen_at.pop(name, None)
            if gradients and p.grad is not None and not p.grad.is_sparse and "n" not in role:
                unknown.append((role, p.grad.detach().any()))
        for role, any_gradient in unknown:
            role.update("n" * bool(any_gradient))

    def trained(self) -> list[Any]:
        return [p for name, p in self.parameters.items() if "t" in self._roles[name] and is_whole(p)]

    def has_gradients(self) -> Any:
        """Tell whether the last few optimized parameters hold a gradient, in a tensor to be read later."""
        held = [p for name, p in self.parameters.items() if {"o", "n"} <= self._roles[name]][-4:]
        found = [p.grad.detach().any().to(held[0].device) for p in held if p.grad is not None]
        return torch.stack(found).any() if found else False

    def digest(self) -> str:
        """Return a short digest of the trained parameters' present values."""
        samples = b"".join(values.tobytes() for values in sampled(self.trained()))
        return hashlib.sha256(samples).hexdigest()[:16]

    def report(self) -> None:
        """Record how each parameter has changed.

        It does so at most once a step, because what is done to the model after its last step is not training.
        """
        if not self.parameters or self._reported_at == self._step():
            return
        self._reported_at = self._step()
        current = {
            n: p
            for n, p in self.parameters.items()
            if is_whole(p) and len(fingerprint.positions(p.numel())) == len(self._before[n])
        }
        tensors = list(map(self._compared, current, sampled(current.values())))
        emit(Weights(self._step(), tensors, self.digest(), self._has_others), "the model's parameters")

    def _compared(self, name: str, now: Any) -> Parameter:
        import numpy as np

        p, before = self.parameters[name], self._before[name]
        moved = float((before.view(np.int32) != now.view(np.int32)).mean())
        if not moved and checksum(p) != self._sums[name]:
            moved = 1e-4
        if name in self._frozen_at and not p.requires_grad and checksum(p) != self._frozen_at[name]:
            self._roles[name].add("s")
        dtype, role = str(p.dtype).removeprefix("torch."), "".join(sorted(self._roles[name]))
        samples = fingerprint.sample(before), fingerprint.sample(now)
        return Parameter(
            name, list(p.shape), dtype, role, round(moved, 4), *samples, bool(np.isfinite(now).all())
        )

    def _last_look(self) -> None:
        """Report as the model is freed, unless the probe has failed, and so has missed steps."""
        with guarded(Weights):
            if self._is_sound():
                self.report()
        self.close()

    def close(self) -> None:
        self.release.detach()
        self.parameters = {}
        for release in self.on_release:
            release()


class WeightProbe(Probe):
    """Tracks the model's parameters.

    It also names the weights that each evaluation measured, so that the best model can be recognised.
    """

    evidence = (Weights, Metrics)
    tracker: WeightTracker | None = None
    _metrics = 0

    def on_start(self, model: Any) -> None:
        if model is not None:
            training = self.training
            self.tracker = WeightTracker(
                model, lambda: training.log.steps_done, lambda: self in training.probes
            )
            self.tracker.rewind(training.initial_values)

    def on_gradients(self, optimizer: Any) -> None:
        if self.tracker:
            by_engine = isinstance(optimizer, EngineOptimizer)
            self.tracker.note(
                parameters_of(optimizer), self.training.steps < EARLY_STEPS and not by_engine, by_engine
            )

    def on_metrics(self, step: int, values: dict[str, float]) -> None:
        if self.tracker and self._metrics < _MOST_METRICS:
            self._metrics += 1
            emit(Metrics(step, values, self.tracker.digest()), "Trainer.evaluate")

    def on_final_weights(self) -> None:
        if self.tracker:
            self.tracker.report()

    def on_close(self) -> None:
        if self.tracker:
            self.tracker.close()


def tracker_of(training: TrainingState) -> WeightTracker | None:
    probe = training.find(WeightProbe)
    return probe.tracker if probe else None
