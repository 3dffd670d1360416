"""Parameters, from before the first step to the last: which moved, and their final values."""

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
    """Holds the model's parameters only for as long as the script holds the model."""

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
        """The checksums of frozen parameters that an optimizer was seen to hold with a gradient."""
        self._reported_at = -1
        self._own, self._has_others = set(map(id, model.parameters())), False
        self.on_release: list[Callable[[], None]] = []
        """For other probes that hold some of the parameters."""
        self.release = weakref.finalize(model, self._last_look)
        self.release.atexit = False

    def _mark_frozen(self, model: Any) -> None:
        """`module.requires_grad = False` and a misspelt attribute are meant to freeze, and do nothing."""
        marked = {
            id(p) for m in model.modules() if vars(m).get("requires_grad") is False for p in m.parameters()
        }
        for name, p in self.parameters.items():
            if id(p) in marked or any(
                vars(p).get(typo) is False for typo in ("require_grad", "requires_grads")
            ):
                self._roles[name].add("f")

    def rewind(self, initial: dict[int, tuple[Any, int]]) -> None:
        for name, p in self.parameters.items():
            if id(p) in initial:
                self._before[name], self._sums[name] = initial[id(p)]

    def initial(self) -> dict[int, str]:
        return {id(p): fingerprint.sample(self._before[name]) for name, p in self.parameters.items()}

    def note(self, optimized: list[Any], gradients: bool, by_engine: bool = False) -> None:
        """Call it inside a step. Looking at the `gradients`' values waits for the device.

        An engine takes the gradients away from the parameters that it holds.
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
        """Whether the last few optimized parameters hold a gradient, as a tensor that can be read later."""
        held = [p for name, p in self.parameters.items() if {"o", "n"} <= self._roles[name]][-4:]
        found = [p.grad.detach().any().to(held[0].device) for p in held if p.grad is not None]
        return torch.stack(found).any() if found else False

    def digest(self) -> str:
        return hashlib.sha256(b"".join(values.tobytes() for values in sampled(self.trained()))).hexdigest()[
            :16
        ]

    def report(self) -> None:
        """Once a step: what is done to the model after its last step is not training."""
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
        """The model is being freed. A probe that was dropped has missed steps, and reports nothing."""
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
    """Also names the weights that each evaluation measured, so that the best model can be recognised."""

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
