"""Reads the autograd graph of a backward pass, which shows the kernels that really ran.

Saved tensors are never read, because that would set off a checkpoint's recomputation.
"""

from collections import Counter
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from asrun.instrument.patch import wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.compute.compiled import CompiledRegions
from asrun_schema.probe_evidence.compute import Graph, Region

_HEAD_NODES = 40
_PRODUCTS = (
    *("MmBackward", "AddmmBackward", "LinearBackward", "ConvolutionBackward"),
    *("LinearFunctionForZeroStage3", "MatMul4Bit", "MatMul8bit"),
)
_ATTENTION = ("sdpa", "sdpa_math", "eager", "flash", "flex", "compiled")
RESCALING = (
    "MulBackward",
    "DivBackward",
    "ToCopyBackward",
    "MeanBackward",
    "SumBackward",
    "ViewBackward",
    "CloneBackward",
)
"""The nodes that only scale, reduce, cast or reshape a loss have names that begin with one of these."""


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
        return "eager" if len(node._input_metadata[0].shape) >= 4 else "softmax"
    if name.startswith("CheckpointFunction"):
        return "reentrant"
    lowered = name.lower()
    return "flex" if "flexattention" in lowered else "flash" if "flash" in lowered else None


def inputs_of(node: Any) -> list[Any]:
    return [inner for inner, _ in node.next_functions if inner is not None]


def name_of(node: Any) -> str:
    return type(node).__name__


def nodes_under(roots: list[Any]) -> Iterator[Any]:
    """Yield each node of the graph once, those nearest to the loss first."""
    nodes, seen = list(roots), set(roots)
    for node in nodes:
        yield node
        for inner, _ in node.next_functions:
            if inner is not None and inner not in seen:
                seen.add(inner)
                nodes.append(inner)


def leaves_under(losses: list[Any]) -> Iterator[Any]:
    """Yield the tensors that will get a gradient from these losses."""
    nodes = nodes_under([loss.grad_fn for loss in losses if loss.grad_fn is not None])
    return (node.variable for node in nodes if name_of(node) == "AccumulateGrad")


def follows(node: Any, *kinds: str) -> bool:
    """Tell whether the node's only input is of the first kind, that one's of the second, and so on."""
    for kind in kinds:
        inner = inputs_of(node)
        if len(inner) != 1 or not name_of(node := inner[0]).startswith(kind):
            return False
    return True


class GraphWalk:
    """Counts the kernels of a sampled backward pass, and of the passes that checkpointing nests in it."""

    def __init__(self) -> None:
        self.kernels: Counter[str] = Counter()
        self.matmuls: Counter[str] = Counter()
        self.head: list[str] = []
        self.functions: set[str] = set()
        self._regions: list[Region | None] = []
        self._recomputations = SESSION.watcher(Recomputations)
        self._recomputed_before = self._recomputations.count

    def add_nested(self, roots: list[Any]) -> None:
        """Count a backward pass that runs inside another.

        If it goes through attention layers that were run again, it is reentrant checkpointing, whatever its
        function is called.
        """
        before = sum(self.kernels[kind] for kind in _ATTENTION)
        self.add(roots)
        if roots and not self.kernels["reentrant"]:
            has_attention = sum(self.kernels[kind] for kind in _ATTENTION) > before
            self.kernels["reentrant" if has_attention else "rerun"] += 1

    def add(self, roots: list[Any]) -> None:
        """Count the kernels under these nodes."""
        for node in nodes_under(roots):
            name = name_of(node)
            if name.startswith(_PRODUCTS):
                self.matmuls[str(node._input_metadata[0].dtype).removeprefix("torch.")] += 1
            elif kind := _kind(node, name):
                self.kernels[kind] += 1
                if kind == "compiled":
                    self._regions.append(SESSION.watcher(CompiledRegions).region_of(node))
            if hasattr(node, "_forward_cls") and len(self.functions) < _HEAD_NODES:
                self.functions.add(name.removesuffix("Backward"))
        self.head = self.head or sorted({*map(name_of, head_of(roots)), *_item_weights(roots)})

    def result(self) -> Graph:
        if recomputed := self._recomputations.count - self._recomputed_before:
            self.kernels["recomputed"] = recomputed
        known, inside = list(filter(None, self._regions)), None
        if known and len(known) == len(self._regions):
            kernels = sum((Counter(each.kernels) for each in known), Counter[str]())
            matmuls = sum((Counter(each.matmuls) for each in known), Counter[str]())
            inside = Region(dict(kernels), dict(matmuls))
        return Graph(dict(self.kernels), dict(self.matmuls), self.head, sorted(self.functions), inside)


def head_of(roots: list[Any]) -> list[Any]:
    """List the nodes between the loss and the model's last layer."""
    nodes = list(roots)
    for node in nodes:
        if len(nodes) < _HEAD_NODES and not name_of(node).startswith(
            (*_PRODUCTS, "LogSoftmax", "CompiledFunction")
        ):
            nodes += [inner for inner in inputs_of(node) if inner not in nodes]
    return nodes


def _item_weights(roots: list[Any]) -> list[str]:
    """Say whether the loss weights its negated log-probabilities item by item before it sums them.

    The result is one marker for the head of the graph, or none for a loss of another form.
    """
    node: Any = roots[0] if roots else None
    weighted = False
    while name_of(node).startswith(RESCALING) and len(inputs_of(node)) == 1:
        weighted |= name_of(node).startswith("MulBackward") and len(node._input_metadata[0].shape) > 0
        node = inputs_of(node)[0]
    return (
        ["WeightedItems" if weighted else "EvenItems"] if name_of(node).startswith(("Neg", "NllLoss")) else []
    )
