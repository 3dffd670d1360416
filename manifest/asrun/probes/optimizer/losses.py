"""Watches a training's backward passes: their losses, and the graphs of a sample of them."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from asrun.instrument.evidence import emit, record_effective
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun.probes.compute.graphs import GraphWalk
from asrun_schema.probe_evidence.base import effective
from asrun_schema.probe_evidence.compute import Graph, Losses

_MOST_GRAPHS = 256


def _from_ln2(loss: float, most_passes: int) -> float:
    """Measure how far a loss is from ln 2. One that is not between 0 and 1 counts as 1 away.

    Accumulation may have divided the loss by any number up to that of a step's backward passes.
    """
    if not 0 < loss < 1:
        return 1.0
    return abs(loss * max(1, round(min(most_passes, math.log(2) / loss))) - math.log(2))


class LossProbe(Probe):
    """Counts the losses, and those that are zero or not finite."""

    evidence = (Losses,)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._waiting: list[Any] = []
        """Losses that are still on their device."""
        self._values: list[float] = []
        self._most_passes = 1

    def on_backward(self, losses: list[Any]) -> None:
        if self.training.backward_passes >= self._most_passes:
            self._most_passes = self.training.backward_passes + 1
        for loss in losses:
            if loss.numel() != 1:
                continue
            if type(loss) is Tensor and loss.is_cpu:
                self._values.append(loss.item())
            else:
                self._waiting.append(loss.detach().clone())

    def on_report(self, moment: Moment) -> None:
        losses, values, self._waiting, self._values = self._waiting, self._values, [], []
        if len({(loss.device, loss.shape) for loss in losses}) > 1:
            losses = [loss.to(losses[0].device).reshape(()) for loss in losses]
        if losses:
            values += torch.stack(losses).float().flatten().tolist()
        if values:
            counts = Losses(len(values), len(values) - sum(map(math.isfinite, values)), values.count(0))
            counts.from_ln2 = max(_from_ln2(value, self._most_passes) for value in values)
            self.training.had_non_finite_loss |= bool(counts.not_finite)
            emit(counts, "each backward pass")


class GraphProbe(Probe):
    """Describes the autograd graph of each sampled backward pass."""

    evidence = (Graph, *effective("dtype"))

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._walk: GraphWalk | None = None
        self._graphs: Counter[str] = Counter()

    def on_sampled_backward(self, losses: list[Any]) -> None:
        self._walk = GraphWalk()
        self._walk.add([loss.grad_fn for loss in losses if loss.grad_fn is not None])

    def on_nested_backward(self, losses: list[Any]) -> None:
        """Add an inner pass's graph, which holds the attention nodes under reentrant checkpointing."""
        if self._walk:
            self._walk.add_nested([loss.grad_fn for loss in losses if loss.grad_fn is not None])

    def after_backward(self) -> None:
        if self._walk:
            graph, self._walk = self._walk.result(), None
            self._graphs[key := repr(graph)] += 1
            if self._graphs[key] <= _MOST_GRAPHS and len(self._graphs) <= _MOST_GRAPHS:
                emit(graph, "the autograd graph")
            if graph.matmuls and not self.training.runs_loop:
                # A plain loop's `dtype` is as often that of autocast as that of the parameters.
                record_effective(
                    "dtype", max(graph.matmuls, key=graph.matmuls.__getitem__), "the autograd graph"
                )
