"""Finds the dropout in an autograd graph that no call of torch's dropout shows.

A fused kernel, as of attention or a recurrent layer, keeps its probability on its node. Any other dropout
multiplies by a mask, which the gradient shows: on its way back, some elements become zero and the others grow
by 1 / (1 - p). Saved tensors are never read, because that would set off a checkpoint's recomputation.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from asrun.instrument.evidence import guarded
from asrun.probes.compute.nodes import inputs_of, name_of, nodes_under
from asrun_schema.probe_evidence.compute import DropoutApplied

_MAY_APPLY_A_MASK = ("MulBackward", "DivBackward", "MaskedFillBackward", "WhereBackward")
_ELEMENTS = 4096
"""So many elements of a gradient are compared. A mask that is missed by chance leaves its rate unsure."""
_PRIME = 1_000_003


class _Factor(NamedTuple):
    """Describes a node that multiplies each element by zero, or else by one and the same number."""

    scale: float
    drops: bool
    tolerance: float


class DropoutNodes:
    """Holds what the graphs of one step's backward passes show of dropout."""

    def __init__(self) -> None:
        self.fused: set[float] = set()
        self.hidden = False
        self._ratios: dict[int, tuple[Any, float]] = {}
        """By a node's number: its gradient's elements after it over those before it, and their precision."""
        self._neighbours: dict[int, list[int]] = defaultdict(list)
        self._numbered = 0

    def add(self, losses: list[Any], looks_for_masks: bool) -> None:
        """Look at the graph of a backward pass that is about to run."""
        numbers: dict[Any, int] = {}
        for node in nodes_under([loss.grad_fn for loss in losses if loss.grad_fn is not None]):
            if rate := _own_rate(node):
                self.fused.add(rate)
            elif _is_opaque(node):
                self.hidden = True
            elif (
                looks_for_masks and name_of(node).startswith(_MAY_APPLY_A_MASK) and len(inputs_of(node)) == 1
            ):
                numbers[node] = self._numbered = self._numbered + 1
                node.register_hook(partial(self._compare, numbers[node]))
        for node, number in numbers.items():
            if inner := numbers.get(inputs_of(node)[0]):
                self._neighbours[number].append(inner)
                self._neighbours[inner].append(number)

    def masks(self, stated: Collection[float]) -> tuple[set[float], set[float]]:
        """Return the stated rates whose mask was seen, and those whose scaling was seen with nothing dropped.

        This waits for the device.
        """
        factors = {number: found for number, each in self._ratios.items() if (found := _factor(*each))}
        dropped, only_scaled = set[float](), set[float]()
        for number, factor in factors.items():
            beside = [factors[other] for other in self._neighbours[number] if other in factors]
            scales = [factor.scale, *(factor.scale * other.scale for other in beside if not other.drops)]
            (dropped if factor.drops else only_scaled).update(_rates(scales, stated, factor.tolerance))
        return dropped, only_scaled

    def _compare(self, number: int, after: tuple[Any, ...], before: tuple[Any, ...]) -> None:
        """Keep the ratio of some elements of a node's two gradients, on their device."""
        with guarded(DropoutApplied), torch.no_grad():
            inner, outer = next((each for each in after if each is not None), None), before[0]
            if _is_plain(inner) and _is_plain(outer) and inner.shape == outer.shape:  # type: ignore[union-attr]
                size = outer.numel()
                places = torch.arange(min(size, _ELEMENTS), device=outer.device) * _PRIME % size
                limits = torch.finfo(outer.dtype)
                below = outer.take(places).float()
                below = below.masked_fill(below.abs() < limits.tiny, torch.nan)
                self._ratios[number] = inner.take(places).float() / below, limits.eps  # type: ignore[union-attr]


def _is_plain(gradient: Any) -> bool:
    is_dense = type(gradient) is torch.Tensor and gradient.layout is torch.strided and not gradient.is_nested
    return is_dense and gradient.is_floating_point() and gradient.element_size() > 1 and gradient.numel() > 0


def _factor(ratios: Any, precision: float) -> _Factor | None:
    ratios = ratios.cpu()
    ratios = ratios[ratios.isfinite()]
    kept, tolerance = ratios[ratios != 0], max(precision, 1e-5)
    if not len(kept) or float(kept.max() - kept.min()) > 2 * tolerance * float(kept.abs().max()):
        return None
    return _Factor(float(kept.mean()), len(kept) < len(ratios), tolerance)


def _rates(scales: Iterable[float], stated: Collection[float], tolerance: float) -> Iterable[float]:
    """Yield the stated rates that these scales make up for."""
    for scale in scales:
        if scale > 1 + tolerance:
            yield from (rate for rate in stated if abs(1 - 1 / scale - rate) <= tolerance)


def _own_rate(node: Any) -> float:
    """Return the probability with which a fused kernel drops, or zero."""
    name = name_of(node)
    if name.startswith("NativeDropoutBackward"):
        rate = node._saved_p if node._saved_train is not False else 0.0
    elif hasattr(node, "_saved_dropout"):  # A recurrent layer drops only between its layers.
        rate = node._saved_dropout if node._saved_train and node._saved_num_layers > 1 else 0.0
    else:  # flash-attn's functions keep it under the name of their argument.
        rate = getattr(node, "_saved_dropout_p", None) or getattr(node, "dropout_p", None)
    return rate if isinstance(rate, float) else 0.0


def _is_opaque(node: Any) -> bool:
    """Tell whether a node stands for code that may drop without showing it.

    The functions that torch itself writes in Python, as for checkpointing and FSDP, only call other code.
    """
    name = name_of(node)
    if hasattr(node, "_forward_cls"):
        return name.startswith("Compiled") or not node._forward_cls.__module__.startswith("torch.")
    return name == "CppFunction" or name.startswith("FlexAttention")
