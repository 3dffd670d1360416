"""Measures what an update by hand did to a few parameters: whether they moved, and at what rate."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from asrun.instrument.batches import Array
from asrun.instrument.evidence import emit
from asrun.instrument.tensors import sampled
from asrun_schema.probe_evidence.optimizer import Gradient
from asrun_schema.probe_evidence.updates import AppliedRates

_MOST_WATCHED = 8
_SMALL = 1 << 20
"""Parameters of at most so many elements are watched, as their gradients are kept until the next pass."""
_FEWEST_TO_FIT = 8
_SAME_RATE = 0.002
_ADAM_EPSILON = 1e-8


def few_of(parameters: list[Any]) -> list[Any]:
    """Choose a few small parameters to watch, spread over the model."""
    small = [p for p in parameters if p.numel() <= _SMALL] or parameters[:1]
    places = np.linspace(0, len(small) - 1, min(len(small), _MOST_WATCHED))
    return [small[round(place)] for place in places]


class Move(NamedTuple):
    """Holds how one parameter's sampled elements moved in an update."""

    parameter: Any
    values: Array
    change: Array
    gradient: Array
    """The gradient as the update found it, after any clipping in place."""
    unedited: Array
    """The gradient as the backward pass left it."""

    @property
    def rounding(self) -> float:
        return _precision(self.parameter) * _size(self.values)

    def follows_gradient(self) -> bool:
        """Tell whether the change follows the gradient beyond chance. A pruning or a loading does not."""
        by_chance = min(0.99, max(0.3, 4 / math.sqrt(len(self.change))))
        return bool(abs(self.change @ self.gradient) > by_chance * _size(self.change) * _size(self.gradient))

    def rate_along(self, *directions: Array) -> float | None:
        """Return the factor of the first direction, if the change is made of these and nothing else."""
        columns = np.stack([direction / (_size(direction) or 1) for direction in directions], axis=1)
        factors = np.linalg.lstsq(columns, self.change, rcond=None)[0]
        fits = _size(columns @ factors - self.change) <= self.rounding + 1e-3 * abs(factors[0])
        return abs(float(factors[0])) / _size(directions[0]) if fits else None

    def rate(self, gradient: Array) -> float | None:
        """Return the learning rate if the change is gradient descent, with or without weight decay."""
        may_decay = len(gradient) >= _FEWEST_TO_FIT
        return self.rate_along(gradient) or (self.rate_along(gradient, self.values) if may_decay else None)

    def first_rate(self) -> float | None:
        """Return the rate of a first step, which may be Adam's: that moves each element by the rate."""
        signs = self.gradient / (abs(self.gradient) + _ADAM_EPSILON)
        return self.rate(self.gradient) or (self.rate(signs) if len(signs) >= _FEWEST_TO_FIT else None)


def _size(values: Array) -> float:
    return float(np.linalg.norm(values))


def _doubles(tensors: list[Any]) -> list[Array]:
    return [values.astype(np.float64) for values in sampled(tensors)]


class PendingUpdate:
    """Holds the watched parameters as a backward pass left them, to compare with later."""

    def __init__(self, watched: list[Any], measured: list[Any]) -> None:
        """Sample the `watched` parameters, and size the whole gradient of the `measured` ones, if any."""
        self._watched = [p for p in watched if p.grad is not None]
        self._gradients = [p.grad for p in self._watched]
        self._values, self._unedited = _doubles(self._watched), _doubles(self._dense())
        self.gradient = _whole_gradient(measured)

    def _dense(self) -> list[Any]:
        return [gradient.to_dense() for gradient in self._gradients]

    def moves(self) -> list[Move]:
        """List the moves, if anything has moved. A gradient that was cleared in place counts as it was."""
        now = _doubles(self._watched)
        if all(a.tobytes() == b.tobytes() for a, b in zip(now, self._values, strict=True)):
            return []
        parts = zip(self._watched, self._values, now, _doubles(self._dense()), self._unedited, strict=True)
        return [
            Move(p, then, values - then, edited if edited.any() else unedited, unedited)
            for p, then, values, edited, unedited in parts
        ]


def _precision(parameter: Any) -> float:
    return float(max(torch.finfo(parameter.dtype).eps, torch.finfo(torch.float32).eps))


def _whole_gradient(parameters: list[Any]) -> Gradient | None:
    gradients = [p.grad.detach() for p in parameters if p.grad is not None and p.grad.numel()]
    if not gradients or any(gradient.is_sparse for gradient in gradients):
        return None
    norms, peaks = (
        torch.stack([each.to(gradients[0].device, torch.float32) for each in found])
        for found in (torch._foreach_norm(gradients, order) for order in (2, math.inf))
    )
    return Gradient(float(norms.norm()), float(peaks.max()), any(g.element_size() < 4 for g in gradients))


class _Step(NamedTuple):
    rates: list[float]
    unedited: list[float]
    gradient_size: float

    def keeps_rate_of(self, other: "_Step | None") -> bool:
        """Tell whether the rate stayed while the gradient's size changed.

        Clipping that is folded into the update would have changed the rate too.
        """
        return (
            other is not None
            and math.isclose(self.rates[-1], other.rates[-1], rel_tol=_SAME_RATE)
            and not math.isclose(self.gradient_size, other.gradient_size, rel_tol=10 * _SAME_RATE)
        )


def _distinct(rates: list[float | None]) -> list[float]:
    found: list[float] = []
    for rate in sorted(filter(None, rates)):
        if not found or rate > found[-1] * 1.01:
            found.append(float(f"{rate:.4g}"))
    return found


class RateMeter:
    """Reads the rate from each update, until one is not plain gradient descent."""

    def __init__(self) -> None:
        self._highest: _Step | None = None
        self._last: _Step | None = None
        self._seen, self._reported = AppliedRates([]), AppliedRates([])

    def add(self, moves: list[Move], gradient: Gradient | None) -> None:
        readable = [
            move
            for move in moves
            if math.inf > _size(move.change) > 20 * move.rounding and 0 < _size(move.gradient) < math.inf
        ]
        readable = [move for move in readable if len(move.change) >= _FEWEST_TO_FIT] or readable
        if not readable or not self._seen.plain:
            return
        rates = [move.rate(move.gradient) if self._last else move.first_rate() for move in readable]
        if not all(rates):
            self._seen.plain = False
            return
        edited = [move for move in readable if move.gradient.tobytes() != move.unedited.tobytes()]
        unedited = [move.rate(move.unedited) for move in edited if move.unedited.any()]
        size = math.hypot(*(_size(move.unedited) for move in readable))
        step = _Step(_distinct(rates), _distinct(unedited), size)
        if gradient and (edited or step.keeps_rate_of(self._last)):
            _report_applied(gradient, readable)
        self._note(step)

    def _note(self, step: _Step) -> None:
        self._last = step
        if self._highest is None or step.rates[-1] > self._highest.rates[-1] * (1 + _SAME_RATE):
            self._highest, self._seen = step, AppliedRates(step.rates, step.unedited)
        elif step.keeps_rate_of(self._highest):
            self._seen.held = True

    def report(self) -> None:
        seen = self._seen
        if seen != self._reported:
            self._reported = AppliedRates(seen.rates, seen.unedited, seen.held, seen.plain)
            emit(seen, "the parameters' changes")


def _report_applied(gradient: Gradient, moves: list[Move]) -> None:
    """Record the size of the gradient that was applied, if it is the one from before clipping, scaled.

    The whole gradient was sized before any clipping, and clipping by norm scales every element alike.
    """
    applied, unedited = (
        np.concatenate(each) for each in zip(*((m.gradient, m.unedited) for m in moves), strict=True)
    )
    factor = _size(applied) / (_size(unedited) or math.nan)
    if _size(applied - factor * unedited) <= 1e-4 * _size(applied):
        scaled = Gradient(gradient.norm * factor, gradient.largest * factor, gradient.low_precision)
        emit(scaled, "the parameters' changes")
