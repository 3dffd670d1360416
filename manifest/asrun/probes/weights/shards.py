"""Records this rank's part of the values and gradients of a model whose parameters are spread over ranks."""

import math
import weakref
from typing import Any

import torch

from asrun.instrument.evidence import emit, evidence_missing, guarded
from asrun.instrument.probe import Probe, TrainingState
from asrun.instrument.shards import Piece, holders_of, is_distributed, pieces_of
from asrun.instrument.tensors import EngineOptimizer, checksum, is_whole, on_host, parameters_of
from asrun_schema.probe_evidence.optimizer import Gradient
from asrun_schema.probe_evidence.shards import GradientPart, Shard, Shards
from asrun_schema.probe_evidence.weights import Weights
from asrun_verify.artifacts import fingerprint

_MOST_TENSORS = 20_000
_UNKNOWN = "the trained parameters are quantised, or sharded in a way that asrun does not know"


def is_sharded(model: Any) -> bool:
    return any(p.requires_grad and not is_whole(p) for p in model.parameters())


class ShardProbe(Probe):
    """Samples this rank's shards. It holds the parameters only for as long as the script holds the model."""

    evidence = (Shards, GradientPart)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._pieces: dict[str, Piece] = {}
        self._roles: dict[str, set[str]] = {}
        self._reported_at = -1

    def on_start(self, model: Any) -> None:
        if model is None or not is_sharded(model):
            return
        pieces = pieces_of(model)
        if pieces is None or len(pieces) > _MOST_TENSORS:
            evidence_missing([Weights, Gradient], _UNKNOWN)
            return
        self._pieces, self._roles = pieces, {name: set() for name in pieces}
        self._places = {n: p.locate(fingerprint.positions(math.prod(p.shape))) for n, p in pieces.items()}
        self._first_step, self._before = self.training.log.steps_done, self._now()
        self._release = weakref.finalize(model, self._last_look)
        self._release.atexit = False

    def _now(self) -> dict[str, tuple[str, int]]:
        """Return each shard's sampled values and a checksum of all its values, by name."""
        local = {name: piece.local().detach() for name, piece in self._pieces.items()}
        picked = [t.reshape(-1)[self._places[name][1].tolist()].float() for name, t in local.items()]
        values = (each.astype("<f4").tobytes().hex() for each in on_host(picked))
        return {name: (each, checksum(t)) for (name, t), each in zip(local.items(), values, strict=True)}

    def on_gradients(self, optimizer: Any) -> None:
        members, by_engine = set(map(id, parameters_of(optimizer))), isinstance(optimizer, EngineOptimizer)
        for name, piece in self._pieces.items():
            p = piece.parameter
            has_gradient = id(p) in members if by_engine else p.grad is not None
            self._roles[name].update("t" * p.requires_grad + "o" * (id(p) in members) + "g" * has_gradient)
        if self._pieces and not by_engine and getattr(optimizer, "grad_scale", None) is None:
            self._report_gradient(members)

    def _report_gradient(self, members: set[int]) -> None:
        """Record this rank's part of the gradient's norm.

        Each parameter counts once, since several pieces may be parts of one flat parameter.
        """
        holders = {
            id(piece.parameter): piece for piece in self._pieces.values() if id(piece.parameter) in members
        }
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

    def on_final_weights(self) -> None:
        step = self.training.log.steps_done
        if not self._pieces or self._reported_at == step:
            return
        self._reported_at, now = step, self._now()
        tensors = [
            Shard(
                name,
                list(piece.shape),
                str(piece.parameter.dtype).removeprefix("torch."),
                "".join(sorted(self._roles[name])),
                bytes(self._places[name][0].tolist()).hex(),
                self._before[name][0],
                "" if now[name] == self._before[name] else now[name][0],
            )
            for name, piece in self._pieces.items()
        ]
        emit(Shards(self._first_step, step, tensors), "each rank's part of the parameters")

    def _last_look(self) -> None:
        with guarded(Shards):
            if self in self.training.probes:
                self.on_final_weights()
        self._pieces = {}

    def on_close(self) -> None:
        if self._pieces:
            self._release.detach()
        self._pieces = {}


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
