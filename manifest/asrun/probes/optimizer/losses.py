"""Watches a training's backward passes: their losses, and the graphs of a sample of them."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from asrun.instrument.evidence import emit, evidence_missing, record_effective
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun.instrument.session import SESSION
from asrun.instrument.tensors import is_whole, sampled
from asrun.probes.compute.graphs import GraphWalk, described_head
from asrun.probes.compute.nodes import hands_on_a_gradient, roots_of
from asrun.probes.compute.passes import TrainedParameters, is_under_fsdp
from asrun_schema.probe_evidence.base import effective
from asrun_schema.probe_evidence.compute import Graph, Losses

_MOST_GRAPHS = 256
"""So many different graphs are recorded, and each of them so many times."""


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
            counts.nan_weights = not math.isfinite(values[-1]) and self._has_nan_weights()
            emit(counts, "each backward pass")

    def _has_nan_weights(self) -> bool:
        model = self.training.model()
        held = () if model is None else model.parameters()
        whole = [p for p in held if p.requires_grad and p.numel() and is_whole(p)]
        return any(math.isnan(values.max()) for values in sampled(whole))


class GraphProbe(Probe):
    """Describes the autograd graph that a batch's gradient goes through, in each sampled backward pass."""

    evidence = (Graph, *effective("dtype"))

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._walk: GraphWalk | None = None
        self._side_head: list[str] = []
        """The head of a side pass in this step, which may have been that of the loss itself."""
        self._graphs: Counter[str] = Counter()
        self._has_reported_gathered = False

    def on_side_backward(self, losses: list[Any]) -> None:
        if roots := roots_of(losses):
            self._side_head = described_head(roots)

    def on_sampled_backward(self, losses: list[Any]) -> None:
        roots = roots_of(losses)
        if self._walk is None:
            # Where the loss is differentiated out of sight, the head stays empty.
            is_elsewhere = (self._side_head or not roots) and hands_on_a_gradient(roots)
            self._walk = GraphWalk(self._side_head if is_elsewhere else described_head(roots))
        self._side_head = []
        self._walk.add(roots)

    def on_nested_backward(self, losses: list[Any]) -> None:
        """Add an inner pass's graph, which holds the attention nodes under reentrant checkpointing."""
        if self._walk:
            self._walk.add_nested(roots_of(losses))

    def after_backward(self) -> None:
        """Report the graph, unless it ends before most of the model, as a chunked loss's first pass does."""
        training, walk = self.training, self._walk
        if (
            walk
            and walk.cuts
            and 2 * len(walk.parameters) < SESSION.watcher(TrainedParameters).count(training)
        ):
            training.samples_next_pass = True
            training.send_again(self.on_step)
        else:
            self._report()

    def on_step(self) -> None:
        self.training.stop_sending(self.on_step)
        if self._walk:
            self.training.samples_next_pass = False
            self._report()

    def _report(self) -> None:
        walk, self._walk = self._walk, None
        if walk is None:
            return
        graph = walk.result()
        if (key := repr(graph)) not in self._graphs and len(self._graphs) >= _MOST_GRAPHS:
            evidence_missing([Graph], f"only the first {_MOST_GRAPHS} different graphs were recorded")
            return
        self._graphs[key] += 1
        if self._graphs[key] <= _MOST_GRAPHS:
            emit(graph, "the autograd graph")
        if graph.matmuls and not self.training.runs_loop:
            # A plain loop's `dtype` is as often that of autocast as that of the parameters.
            record_effective("dtype", max(graph.matmuls, key=graph.matmuls.__getitem__), "the autograd graph")
        elif not self._has_reported_gathered:
            self._has_reported_gathered = True
            self._report_gathered(walk)

    def _report_gathered(self, walk: GraphWalk) -> None:
        """Record the dtype in which FSDP gathered the weights for use. Its shards may be float32 masters."""
        if walk.parameters and (model := self.training.model()) is not None and is_under_fsdp(model):
            sizes: Counter[str] = Counter()
            for dtype, size in walk.parameters.values():
                sizes[dtype] += size
            if (dtype := sizes.most_common(1)[0][0]) != "float32":
                record_effective("dtype", dtype, "the weights that FSDP gathered")
