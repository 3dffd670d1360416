"""Records this rank's part of the gradients of a model whose parameters are spread over ranks."""

import math
from typing import Any

import torch

from asrun.instrument.evidence import emit, evidence_missing
from asrun.instrument.probe import Probe
from asrun.instrument.shards import Piece, holders_of, is_distributed
from asrun.instrument.tensors import EngineOptimizer, on_host, parameters_of
from asrun.probes.weights.parameters import tracker_of
from asrun_schema.probe_evidence.optimizer import Gradient
from asrun_schema.probe_evidence.shards import GradientPart


class GradientPartProbe(Probe):
    """Measures the gradients of this rank's shards, unless an engine or a loss scaler has them."""

    evidence = (GradientPart,)

    def on_gradients(self, optimizer: Any) -> None:
        tracker = tracker_of(self.training)
        is_plain = (
            not isinstance(optimizer, EngineOptimizer) and getattr(optimizer, "grad_scale", None) is None
        )
        if tracker and tracker.partial and tracker.pieces and is_plain:
            self._report_gradient(tracker.pieces, set(map(id, parameters_of(optimizer))))

    def _report_gradient(self, pieces: dict[str, Piece], members: set[int]) -> None:
        """Record this rank's part of the gradient's norm.

        Each parameter counts once, since several pieces may be parts of one flat parameter.
        """
        holders = {id(piece.parameter): piece for piece in pieces.values() if id(piece.parameter) in members}
        world_size, parts = self.training.log.stamp.world_size, []
        for piece in holders.values():
            gradient = piece.parameter.grad
            if is_distributed(gradient):
                if any(each.is_partial() for each in gradient.placements):
                    evidence_missing([Gradient], "some gradients are sums that no rank holds whole")
                    return
                parts.append((gradient._local_tensor, holders_of(gradient)))
            elif gradient is not None:
                parts.append((gradient, piece.holders or world_size))
        measured = GradientSum()
        for gradient, count in parts:
            measured.add(gradient, count)
        measured.report(self.training.steps)


class GradientSum:
    """Adds up a rank's gradients on their device."""

    def __init__(self) -> None:
        self._squares: list[Any] = []
        self._peaks: list[Any] = []
        self._low_precision = False

    def add(self, gradient: Any, holders: float, scale: float = 1.0) -> None:
        """Add a gradient of which `holders` ranks have a copy, so that the ranks' sum counts it once."""
        if gradient.numel() and not gradient.is_sparse:
            norm, peak = (torch.linalg.vector_norm(gradient.detach(), order) for order in (2, math.inf))
            self._squares.append((norm.float() * scale).square().reshape(1) / holders)
            self._peaks.append(peak.float().reshape(1) * scale)
            self._low_precision |= gradient.element_size() < 4

    def report(self, step: int) -> None:
        squares, peaks = (
            [float(each[0]) for each in on_host(found)] for found in (self._squares, self._peaks)
        )
        part = GradientPart(step, math.fsum(squares), max(peaks, default=0.0), self._low_precision)
        emit(part, "each rank's optimizer.step")
