"""Reads the autograd graph of a backward pass, which shows the kernels that really ran."""

import math
import sys
from collections import Counter
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from asrun.instrument.patch import wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.compute.compiled import CompiledRegions
from asrun.probes.compute.nodes import (
    PRODUCTS,
    dtype_of,
    head_of,
    inputs_of,
    is_function,
    name_of,
    nodes_under,
    roots_of,
    shape_of,
    under_rescaling,
)
from asrun_schema.probe_evidence.compute import Graph, Region

_ATTENTION = ("sdpa", "sdpa_math", "eager", "flash", "flex", "compiled")
_REARRANGING = ("ToCopyBackward", "TBackward", "TransposeBackward", "PermuteBackward", "ViewBackward")


class Recomputations(Watcher):
    """Counts how often non-reentrant checkpointing runs a region again."""

    def __init__(self) -> None:
        self.count = 0

    def hooks(self) -> list[Hook]:
        return [Hook("torch.utils.checkpoint", self._install, [Graph])]

    def _install(self, module: ModuleType) -> None:
        """Wrap the constructor of a hook that torch builds once for each recomputation."""
        wrap(module._recomputation_hook, "__init__", self._recomputing, Graph)

    def _recomputing(self, *_: Any, **__: Any) -> None:
        self.count += 1


def _kind(node: Any, name: str) -> str | None:
    """Name the kind of kernel that a node stands for, if it is one that checks look for."""
    if name.startswith("CompiledFunction"):
        return "compiled"
    if name.startswith("ScaledDotProduct"):
        return "sdpa"
    if name.startswith("SafeSoftmax"):
        return "sdpa_math"
    if name.startswith("SoftmaxBackward"):
        return "eager" if len(shape_of(node)) >= 4 else "softmax"
    if name.startswith("CheckpointFunction"):
        return "reentrant"
    lowered = name.lower()
    return "flex" if "flexattention" in lowered else "flash" if "flash" in lowered else None


def leaves_under(losses: list[Any]) -> Iterator[Any]:
    """Yield the tensors that will get a gradient from these losses."""
    return (node.variable for node in nodes_under(roots_of(losses)) if name_of(node) == "AccumulateGrad")


def _is_parameter(node: Any) -> bool:
    return name_of(node) == "AccumulateGrad" and isinstance(node.variable, sys.modules["torch"].nn.Parameter)


def _matrices_applied_by(function: Any) -> int:
    """Count the weight matrices that an autograd function applies to its input, as a fused layer does.

    One whose result is a number is a loss, and one whose result is shaped like the matrix only rewrites it.
    """
    result, count = shape_of(function), 0
    for node in inputs_of(function):
        while name_of(node).startswith(_REARRANGING):
            node = inputs_of(node)[0]
        count += _is_parameter(node) and len(shape_of(node)) > 1 and shape_of(node) != result
    return count if len(result) > 1 else 0


def _precision_inside(function: Any) -> str | None:
    """Name the dtype of an autograd function's matrix products, if it can be told.

    `torch.amp.custom_fwd` notes on the node whether autocast was on. Without it, a float32 result may have
    been cast back from half precision.
    """
    under_autocast = vars(function).get("_fwd_used_autocast")
    if under_autocast:
        return str(function._dtype).removeprefix("torch.")
    return None if under_autocast is None and dtype_of(function) == "float32" else dtype_of(function)


def described_head(roots: list[Any]) -> list[str]:
    """Name the kinds of node nearest to the loss.

    If the loss sums negated log-probabilities, a marker says whether it weights them item by item first.
    """
    kinds = set(map(name_of, head_of(roots)))
    node, weighted = under_rescaling(roots[0] if roots else None)
    if name_of(node).startswith(("Neg", "NllLoss")):
        kinds.add("WeightedItems" if weighted else "EvenItems")
    return sorted(kinds)


class GraphWalk:
    """Counts the kernels that one batch's gradient goes through, in one backward pass or in several."""

    def __init__(self, head: list[str]) -> None:
        self._graph = Graph({}, {}, head)
        self._kernels: Counter[str] = Counter()
        self._matmuls: Counter[str] = Counter()
        self.parameters: dict[int, tuple[str, int]] = {}
        """By id, the dtype and the size of each parameter as the forward pass used it."""
        self.cuts = 0
        """The activations at which the graph ends, and from which another pass may go on."""
        self._regions: list[Region | None] = []
        self._recomputations = SESSION.watcher(Recomputations)
        self._recomputed_before = self._recomputations.count

    def add_nested(self, roots: list[Any]) -> None:
        """Count a backward pass that runs inside another.

        An autograd function that runs attention layers again, from their saved input, is reentrant
        checkpointing, whatever it is called. A hook that runs the model is not.
        """
        attention, cuts = self._attention(), self.cuts
        self.add(roots)
        in_function = is_function(sys.modules["torch"]._C._current_autograd_node())
        if roots and in_function and not self._kernels["reentrant"]:
            self._kernels["reentrant" if self._attention() > attention and self.cuts > cuts else "rerun"] += 1

    def _attention(self) -> int:
        return sum(self._kernels[kind] for kind in _ATTENTION)

    def add(self, roots: list[Any]) -> None:
        """Count the kernels under these nodes."""
        for node in nodes_under(roots):
            name = name_of(node)
            if name.startswith(PRODUCTS):
                self._matmuls[dtype_of(node)] += 1
            elif _is_parameter(node):
                self.parameters[id(node.variable)] = dtype_of(node), math.prod(shape_of(node))
            elif name == "AccumulateGrad":
                self.cuts += 1
            elif kind := _kind(node, name):
                self._kernels[kind] += 1
                if kind == "compiled":
                    self._regions.append(SESSION.watcher(CompiledRegions).region_of(node))
            elif is_function(node):
                self._add_products_inside(node)
            if is_function(node):
                self._graph.modules[name.removesuffix("Backward")] = str(node._forward_cls.__module__)

    def _add_products_inside(self, function: Any) -> None:
        if matrices := _matrices_applied_by(function):
            if dtype := _precision_inside(function):
                self._matmuls[dtype] += matrices
            else:
                self._graph.hidden_matmuls += matrices

    def result(self) -> Graph:
        graph = self._graph
        if recomputed := self._recomputations.count - self._recomputed_before:
            self._kernels["recomputed"] = recomputed
        known = list(filter(None, self._regions))
        if known and len(known) == len(self._regions):
            kernels = sum((Counter(each.kernels) for each in known), Counter[str]())
            matmuls = sum((Counter(each.matmuls) for each in known), Counter[str]())
            graph.inside = Region(dict(kernels), dict(matmuls))
        graph.kernels, graph.matmuls = dict(self._kernels), dict(self._matmuls)
        graph.functions = sorted(graph.modules)
        return graph
