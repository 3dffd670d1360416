"""The autograd graph of a backward pass: the kernels that really ran.

Saved tensors are never read, because that would set off a checkpoint's recomputation.
"""

from collections import Counter
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from asrun.instrument.patch import wrap
from asrun.instrument.registry import Hook
from asrun.probes.compute import compiled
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
_recomputations = 0


def _install(module: ModuleType) -> None:
    """The hook is built each time that a region without re-entry is run again."""
    wrap(module._recomputation_hook, "__init__", _recomputing, Graph)


def _recomputing(*_: Any, **__: Any) -> None:
    global _recomputations
    _recomputations += 1


def _kind(node: Any, name: str) -> str | None:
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
    """Nearest to the loss first."""
    nodes, seen = list(roots), set(roots)
    for node in nodes:
        yield node
        for inner, _ in node.next_functions:
            if inner is not None and inner not in seen:
                seen.add(inner)
                nodes.append(inner)


def leaves_under(losses: list[Any]) -> Iterator[Any]:
    """The tensors that will get a gradient."""
    nodes = nodes_under([loss.grad_fn for loss in losses if loss.grad_fn is not None])
    return (node.variable for node in nodes if name_of(node) == "AccumulateGrad")


def follows(node: Any, *kinds: str) -> bool:
    """Whether the node's one input is of the first kind, whose one input is of the second, and so on."""
    for kind in kinds:
        inner = inputs_of(node)
        if len(inner) != 1 or not name_of(node := inner[0]).startswith(kind):
            return False
    return True


class GraphWalk:
    """One sampled backward pass, with those that reentrant checkpointing nests in it."""

    def __init__(self) -> None:
        self.kernels: Counter[str] = Counter()
        self.matmuls: Counter[str] = Counter()
        self.head: list[str] = []
        self.functions: set[str] = set()
        self._regions: list[Region | None] = []
        self._recomputed_before = _recomputations

    def add_nested(self, roots: list[Any]) -> None:
        """Whatever its function is called, a backward pass through layers that were run again is
        checkpointing."""
        before = sum(self.kernels[kind] for kind in _ATTENTION)
        self.add(roots)
        if roots and not self.kernels["reentrant"]:
            self.kernels[
                "reentrant" if sum(self.kernels[kind] for kind in _ATTENTION) > before else "rerun"
            ] += 1

    def add(self, roots: list[Any]) -> None:
        for node in nodes_under(roots):
            name = name_of(node)
            if name.startswith(_PRODUCTS):
                self.matmuls[str(node._input_metadata[0].dtype).removeprefix("torch.")] += 1
            elif kind := _kind(node, name):
                self.kernels[kind] += 1
                self._regions += [compiled.region_of(node)] if kind == "compiled" else []
            if hasattr(node, "_forward_cls") and len(self.functions) < _HEAD_NODES:
                self.functions.add(name.removesuffix("Backward"))
        self.head = self.head or sorted({*map(name_of, head_of(roots)), *_item_weights(roots)})

    def result(self) -> Graph:
        if recomputed := _recomputations - self._recomputed_before:
            self.kernels["recomputed"] = recomputed
        known, inside = list(filter(None, self._regions)), None
        if known and len(known) == len(self._regions):
            kernels = sum((Counter(each.kernels) for each in known), Counter[str]())
            inside = Region(
                dict(kernels), dict(sum((Counter(each.matmuls) for each in known), Counter[str]()))
            )
        return Graph(dict(self.kernels), dict(self.matmuls), self.head, sorted(self.functions), inside)


def head_of(roots: list[Any]) -> list[Any]:
    """The nodes between the loss and the model's last layer."""
    nodes = list(roots)
    for node in nodes:
        if len(nodes) < _HEAD_NODES and not name_of(node).startswith(
            (*_PRODUCTS, "LogSoftmax", "CompiledFunction")
        ):
            nodes += [inner for inner in inputs_of(node) if inner not in nodes]
    return nodes


def _item_weights(roots: list[Any]) -> list[str]:
    """Whether negated log-probabilities are multiplied, item by item, on their way to the sum."""
    node: Any = roots[0] if roots else None
    weighted = False
    while name_of(node).startswith(RESCALING) and len(inputs_of(node)) == 1:
        weighted |= name_of(node).startswith("MulBackward") and len(node._input_metadata[0].shape) > 0
        node = inputs_of(node)[0]
    return (
        ["WeightedItems" if weighted else "EvenItems"] if name_of(node).startswith(("Neg", "NllLoss")) else []
    )


HOOKS = [Hook("torch.utils.checkpoint", _install, [Graph])]
