"""Follows the parameters from before the first step to the last: which moved, and their final values."""

import hashlib
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from asrun.instrument.evidence import emit, evidence_missing, guarded
from asrun.instrument.probe import EARLY_STEPS, Probe, TrainingState
from asrun.instrument.shards import Piece, pieces_of
from asrun.instrument.tensors import EngineOptimizer, checksum, is_whole, on_host, parameters_of, sampled
from asrun_schema.probe_evidence.evaluation import Metrics
from asrun_schema.probe_evidence.optimizer import Gradient
from asrun_schema.probe_evidence.shards import Shard, Shards
from asrun_schema.probe_evidence.weights import Parameter, Weights
from asrun_verify.artifacts import fingerprint

_MOST_METRICS = 1000
_UNKNOWN = "the trained parameters are quantised, or sharded in a way that asrun does not know"


class WeightTracker:
    """Samples a model's parameters, and notes whether each is trained, optimized and given a gradient.

    It follows this rank's piece of each, which is all of it unless the model is sharded. It holds them only
    for as long as the script holds the model.
    """

    def __init__(self, model: Any, step: Callable[[], int], is_sound: Callable[[], bool]) -> None:
        if (pieces := pieces_of(model)) is None:
            evidence_missing([Weights, Gradient], _UNKNOWN)
        self.pieces = pieces or {}
        self.partial = any(not is_whole(p) and p.requires_grad for p in model.parameters())
        """Whether the trained parameters are sharded, so that each rank reports its part."""
        self._watched = {name: each for name, each in self.pieces.items() if self.partial or not each.holders}
        self.parameters = {} if self.partial else {name: e.parameter for name, e in self._watched.items()}
        """The parameters of a model that this rank holds whole."""
        self.sees_gradients = not self.partial
        self._step, self._first_step, self._is_sound = step, step(), is_sound
        self._before = self._samples(self._watched)
        self._after: dict[str, Any] = {}
        self._sums = {name: checksum(piece.local()) for name, piece in self._watched.items()}
        self._dtypes = {name: p.dtype for name, p in self.parameters.items()}
        self._roles: dict[str, set[str]] = {name: set() for name in self._watched}
        self._mark_frozen(model)
        self._frozen_at: dict[str, int] = {}
        """These are the checksums of frozen parameters that an optimizer held with a gradient."""
        self._reported_at = -1
        self._own, self._has_others = set(map(id, model.parameters())), False
        self.on_release: list[Callable[[], None]] = []
        """Other probes that hold some of the parameters add a call here that lets go of them."""
        self.release = weakref.finalize(model, self._last_look)
        self.release.atexit = False

    def _samples(self, pieces: dict[str, Piece]) -> dict[str, Any]:
        """Return, by name, those of a parameter's sampled values that lie in each piece."""
        if not self.partial:
            return dict(zip(pieces, sampled(piece.local() for piece in pieces.values()), strict=True))
        picked = [
            each.local().detach().reshape(-1)[_places(each)[1].tolist()].float() for each in pieces.values()
        ]
        return dict(zip(pieces, on_host(picked), strict=True))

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

    def samples_of(self, name: str) -> tuple[Any, Any]:
        """Return a parameter's sampled values from before the first step and from its last report, if any."""
        return self._before.get(name), self._after.get(name)

    def trains(self, name: str) -> bool:
        piece = self.pieces.get(name)
        return "t" in self._roles.get(name, ()) or bool(piece and piece.parameter.requires_grad)

    def has_changed(self, name: str, now: Any) -> bool:
        """Tell whether a whole parameter's values are no longer its first, unless it was cast since."""
        return is_whole(now) and now.dtype == self._dtypes.get(name) and checksum(now) != self._sums[name]

    def note(self, optimized: list[Any], gradients: bool, by_engine: bool = False) -> None:
        """Note which parameters are trainable, are optimized and have a gradient. Call it inside a step.

        With `gradients` it also looks at their values, which waits for the device. An engine takes the
        gradients away from the parameters that it holds, so with `by_engine` those all count as having one.
        """
        members, unknown = set(map(id, optimized)), []
        self.sees_gradients = not (self.partial or by_engine)
        self._has_others |= any(p.ndim > 1 and id(p) not in self._own for p in optimized)
        for name, piece in self._watched.items():
            role, p = self._roles[name], piece.parameter
            role.update("t" * p.requires_grad + "o" * (id(p) in members) + "g" * (p.grad is not None))
            role.update("g" * (by_engine and id(p) in members))
            if self.partial:  # Reading a sharded gradient would call on the other ranks.
                continue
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
        if not self._watched or self._reported_at == self._step():
            return
        self._reported_at = self._step()
        if self.partial:
            shards = [self._shard(name, now) for name, now in self._samples(self._watched).items()]
            emit(Shards(self._first_step, self._step(), shards), "each rank's part of the parameters")
            return
        current = {
            name: self._watched[name]
            for name, p in self.parameters.items()
            if is_whole(p) and len(fingerprint.positions(p.numel())) == len(self._before[name])
        }
        self._after = self._samples(current)
        tensors = [self._compared(name, now) for name, now in self._after.items()]
        emit(Weights(self._step(), tensors, self.digest(), self._has_others), "the model's parameters")

    def _shard(self, name: str, now: Any) -> Shard:
        piece = self._watched[name]
        before, after = (values.astype("<f4").tobytes().hex() for values in (self._before[name], now))
        is_unchanged = before == after and checksum(piece.local()) == self._sums[name]
        return Shard(
            name,
            list(piece.shape),
            str(piece.parameter.dtype).removeprefix("torch."),
            "".join(sorted(self._roles[name])),
            bytes(_places(piece)[0].tolist()).hex(),
            before,
            "" if is_unchanged else after,
        )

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
        with guarded(Weights, Shards):
            if self._is_sound():
                self.report()
        self.close()

    def close(self) -> None:
        self.release.detach()
        for release in self.on_release:
            release()
        self.pieces, self._watched, self.parameters = {}, {}, {}


def _places(piece: Piece) -> tuple[Any, Any]:
    """Return which of a parameter's sampled positions lie in this piece, and where they are in it."""
    return piece.locate(fingerprint.positions(math.prod(piece.shape)))


class WeightProbe(Probe):
    """Tracks the model's parameters.

    It also names the weights that each evaluation measured, so that the best model can be recognised.
    """

    evidence = (Weights, Shards, Metrics)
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
