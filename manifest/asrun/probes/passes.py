"""A training's backward passes: their graphs, their losses, and the weight that each loss was given."""

import math
from collections import Counter
from typing import Any

import torch

from asrun.probes import graphs
from asrun.probes.patching import emit, guarded
from asrun.probes.weights import Movement
from asrun_schema.probe_evidence import Losses, LossScale

MOST_SHAPES = 256
_MOST_WEIGHED = 256


class Passes:
    def __init__(self) -> None:
        self.in_step = 0
        self.met_not_finite = False
        self.waiting: list[Any] = []
        """Losses that are still on their device."""
        self._counts = Losses(0, 0, 0)
        self._shapes: set[tuple[int, ...]] = set()
        self._graphs: Counter[str] = Counter()
        self._weighings: list[graphs.Weighing] = []
        self._had_gradients: list[Any] = []

    def is_new(self, shape: tuple[int, ...]) -> bool:
        """Old shapes stay compiled past the recompile limit, so each new shape is worth a look."""
        new = shape not in self._shapes and len(self._shapes) < MOST_SHAPES
        self._shapes.update([shape] * new)
        return new

    def add(self, losses: list[Any]) -> None:
        self.waiting += [loss.detach().reshape(1).float().clone() for loss in losses if loss.numel() == 1]
        self.in_step += 1

    def weigh(self, roots: list[Any], movement: Movement | None) -> None:
        """Call it before the pass. With `movement`, it also notes whether gradients are in place."""
        if self.in_step < _MOST_WEIGHED:
            with guarded("loss_scale"):
                self._weighings.append(graphs.Weighing(roots))
                self._had_gradients += [movement.has_gradients()] if movement else []

    def walked(self, walk: graphs.Walk) -> None:
        graph = walk.result()
        self._graphs[repr(graph)] += 1
        if self._graphs[repr(graph)] <= MOST_SHAPES and len(self._graphs) <= MOST_SHAPES:
            emit(graph, "the autograd graph")

    def end_step(self, smoothed_elsewhere: bool) -> None:
        weighings, held = self._weighings, self._had_gradients
        self._weighings, self._had_gradients, self.in_step = [], [], 0
        if weighings:
            with guarded("loss_scale"):
                weighings[0].report_factors(smoothed_elsewhere)
                known = weighings if all(w.total is not None for w in weighings) else []
                per_item = [float(w.per_item) for w in known if w.per_item is not None]
                emit(
                    LossScale([float(w.total) for w in known], per_item, list(map(bool, held))),
                    "the autograd graph",
                )

    def look(self) -> None:
        losses, self.waiting = self.waiting, []
        with guarded("losses"):
            for value in torch.cat([loss.to(losses[0].device) for loss in losses]).tolist() if losses else ():
                self._counts.count += 1
                self._counts.not_finite += not math.isfinite(value)
                self._counts.zero += value == 0
        self.met_not_finite |= bool(self._counts.not_finite)

    def report(self) -> None:
        self.look()
        if self._counts.count:
            emit(self._counts, "each backward pass")
            self._counts = Losses(0, 0, 0)
