"""A training's backward passes: their losses, and the graphs of a sample of them."""

import math
from collections import Counter
from typing import Any

import torch

from asrun.instrument.batches import MOST_WAITING
from asrun.instrument.evidence import effective, emit, record_effective
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun.probes.graphs import GraphWalk
from asrun_schema.probe_evidence.compute import Losses

_MOST_SHAPES = 256


def _from_ln2(loss: float, most_passes: int) -> float:
    """Accumulation divides each loss by up to the number of a step's backward passes. It stops at 1."""
    if not 0 < loss < 1:
        return 1.0
    return abs(loss * max(1, round(min(most_passes, math.log(2) / loss))) - math.log(2))


class LossProbe(Probe):
    evidence = ("losses",)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._waiting: list[Any] = []
        """Losses that are still on their device."""
        self._counts = Losses(0, 0, 0)
        self._most_passes = 1

    def on_backward(self, losses: list[Any]) -> None:
        self._most_passes = max(self._most_passes, self.training.backward_passes + 1)
        self._waiting += [loss.detach().clone() for loss in losses if loss.numel() == 1]

    def on_step(self) -> None:
        if len(self._waiting) >= MOST_WAITING:
            self._read()

    def _read(self) -> None:
        losses, self._waiting = self._waiting, []
        alike = [loss.to(losses[0].device, torch.float32).reshape(1) for loss in losses]
        for value in torch.cat(alike).tolist() if losses else ():
            self._counts.count += 1
            self._counts.not_finite += not math.isfinite(value)
            self._counts.zero += value == 0
            self._counts.from_ln2 = max(self._counts.from_ln2 or 0.0, _from_ln2(value, self._most_passes))
        self.training.had_non_finite_loss |= bool(self._counts.not_finite)

    def on_report(self, moment: Moment) -> None:
        self._read()
        if self._counts.count:
            emit(self._counts, "each backward pass")
            self._counts = Losses(0, 0, 0)


class GraphProbe(Probe):
    evidence = ("graph", *effective("dtype"))

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._walk: GraphWalk | None = None
        self._shapes: set[tuple[int, ...]] = set()
        self._graphs: Counter[str] = Counter()

    def _is_new(self, shape: tuple[int, ...]) -> bool:
        """Old shapes stay compiled past the recompile limit, so each new shape is worth a look."""
        new = shape not in self._shapes and len(self._shapes) < _MOST_SHAPES
        self._shapes.update([shape] * new)
        return new

    def on_backward(self, losses: list[Any]) -> None:
        training, self._walk = self.training, None
        if self._is_new(training.batch_shape) or (
            training.samples_this_step and not training.backward_passes
        ):
            self._walk = GraphWalk()
            self._walk.add([loss.grad_fn for loss in losses if loss.grad_fn is not None])

    def on_nested_backward(self, losses: list[Any]) -> None:
        """Under reentrant checkpointing, the inner backward passes hold the attention nodes."""
        if self._walk:
            self._walk.add_nested([loss.grad_fn for loss in losses if loss.grad_fn is not None])

    def after_backward(self) -> None:
        if self._walk:
            graph, self._walk = self._walk.result(), None
            self._graphs[repr(graph)] += 1
            if self._graphs[repr(graph)] <= _MOST_SHAPES and len(self._graphs) <= _MOST_SHAPES:
                emit(graph, "the autograd graph")
            if graph.matmuls and not self.training.runs_loop:
                # A plain loop's `dtype` is as often that of autocast as that of the parameters.
                record_effective(
                    "dtype", max(graph.matmuls, key=graph.matmuls.__getitem__), "the autograd graph"
                )
