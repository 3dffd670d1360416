"""The autograd graph of a backward pass: the kernels that really ran, and the weight of the loss.

Saved tensors are never read, because that would set off a checkpoint's recomputation. Weights are
learnt from hooks, which see gradients go by.
"""

from collections import Counter
from types import ModuleType
from typing import Any

from asrun.probes.patching import guarded, in_force, wrap
from asrun_schema.probe_evidence import Graph

_HEAD_NODES = 40
_PRODUCTS = ("MmBackward", "AddmmBackward", "LinearBackward", "ConvolutionBackward")
_RESCALING = (
    "MulBackward",
    "DivBackward",
    "ToCopyBackward",
    "MeanBackward",
    "SumBackward",
    "ViewBackward",
    "CloneBackward",
)
_MEAN_LOSSES = ("MseLossBackward", "BinaryCrossEntropy", "SmoothL1Loss", "HuberLoss")
recomputations = 0


def install_checkpoint(module: ModuleType) -> None:
    """The hook is built each time that a region without re-entry is run again."""
    wrap(module._recomputation_hook, "__init__", _recomputing, "graph")


def _recomputing(*_: Any, **__: Any) -> None:
    global recomputations
    recomputations += 1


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


def _inputs(node: Any) -> list[Any]:
    return [inner for inner, _ in node.next_functions if inner is not None]


def _name(node: Any) -> str:
    return type(node).__name__


def _follows(node: Any, *kinds: str) -> bool:
    """Whether the node's one input is of the first kind, whose one input is of the second, and so on."""
    for kind in kinds:
        inner = _inputs(node)
        if len(inner) != 1 or not _name(node := inner[0]).startswith(kind):
            return False
    return True


class Walk:
    """One sampled backward pass, with those that reentrant checkpointing nests in it."""

    def __init__(self) -> None:
        self.kernels: Counter[str] = Counter()
        self.matmuls: Counter[str] = Counter()
        self.head: list[str] = []
        self._recomputed_before = recomputations

    def add(self, roots: list[Any]) -> None:
        nodes, seen = list(roots), set(roots)
        for node in nodes:
            name = _name(node)
            if name.startswith(_PRODUCTS):
                self.matmuls[str(node._input_metadata[0].dtype).removeprefix("torch.")] += 1
            elif kind := _kind(node, name):
                self.kernels[kind] += 1
            for inner, _ in node.next_functions:
                if inner is not None and inner not in seen:
                    seen.add(inner)
                    nodes.append(inner)
        self.head = self.head or sorted({*map(_name, _head(roots)), *_item_weights(roots)})

    def result(self) -> Graph:
        if recomputed := recomputations - self._recomputed_before:
            self.kernels["recomputed"] = recomputed
        return Graph(dict(self.kernels), dict(self.matmuls), self.head)


def _head(roots: list[Any]) -> list[Any]:
    """The nodes between the loss and the model's last layer."""
    nodes = list(roots)
    for node in nodes:
        if len(nodes) < _HEAD_NODES and not _name(node).startswith(
            (*_PRODUCTS, "LogSoftmax", "CompiledFunction")
        ):
            nodes += [inner for inner in _inputs(node) if inner not in nodes]
    return nodes


def _item_weights(roots: list[Any]) -> list[str]:
    """Whether negated log-probabilities are multiplied, item by item, on their way to the sum."""
    node: Any = roots[0] if roots else None
    weighted = False
    while _name(node).startswith(_RESCALING) and len(_inputs(node)) == 1:
        weighted |= _name(node).startswith("MulBackward") and len(node._input_metadata[0].shape) > 0
        node = _inputs(node)[0]
    return (
        ["WeightedItems" if weighted else "EvenItems"] if _name(node).startswith(("Neg", "NllLoss")) else []
    )


class Weighing:
    """Hooks near the loss of one backward pass. Their tensors are read after the step."""

    def __init__(self, roots: list[Any]) -> None:
        head = _head(roots)
        self.total: Any = None
        self.per_item: Any = None
        self.factors: dict[str, Any] = {}
        if len(roots) == 1:
            self._hook_criterion(roots[0])
        for node in head:
            self._hook_factor(node, head)

    def _hook_criterion(self, node: Any) -> None:
        """Only a loss that is one criterion, rescaled, has a weight that can be told."""
        while _name(node).startswith(_RESCALING) and len(_inputs(node)) == 1:
            node = _inputs(node)[0]
        if _name(node).startswith("NllLoss"):
            node.register_hook(self._after_nll)
        elif _name(node).startswith(_MEAN_LOSSES) and node._saved_reduction == 1:
            node.register_hook(self._after_mean)

    def _after_nll(self, inputs: Any, _outputs: Any) -> None:
        with guarded("loss_scale"):
            self.total, self.per_item = -inputs[0].detach().sum(), -inputs[0].detach().min()

    def _after_mean(self, _inputs: Any, outputs: Any) -> None:
        with guarded("loss_scale"):
            self.total = outputs[0].detach().clone()

    def _hook_factor(self, node: Any, head: list[Any]) -> None:
        """Cross-entropy's smoothing multiplies the NLL by 1 − ε, and DPO's β multiplies the margin. A
        temperature divides the logits, and the centring of rewards multiplies a mean of squares."""
        inner = _inputs(node)
        if _name(node).startswith("LogSoftmax") and _follows(node, "DivBackward"):
            if len(_inputs(inner[0])) == 1:
                inner[0].register_hook(self._ratio("sharpness"))
        elif _name(node).startswith("MulBackward") and _follows(node, "MeanBackward", "PowBackward"):
            node.register_hook(self._ratio("center_rewards_coefficient"))
        elif _name(node).startswith("NllLoss"):
            shared = sum(inner[0] in _inputs(other) for other in head) > 1
            scaling = [
                other for other in head if _name(other).startswith("MulBackward") and _inputs(other) == [node]
            ]
            if not shared:
                self.factors["smoothing"] = 1.0
            elif scaling:
                scaling[0].register_hook(self._ratio("smoothing"))
        elif _name(node).startswith(("LogSigmoid", "Rsub")) and _name(inner[0]).startswith("MulBackward"):
            inner[0].register_hook(self._ratio("beta"))

    def _ratio(self, name: str) -> Any:
        def hook(inputs: Any, outputs: Any) -> None:
            with guarded("loss_scale"):
                (gradient,) = (each for each in inputs if each is not None)
                self.factors[name] = (
                    gradient.detach().float().abs().sum() / outputs[0].detach().float().abs().sum()
                )

        return hook

    def report_factors(self, smoothed_elsewhere: bool) -> None:
        factors = {name: float(f"{float(value):.4g}") for name, value in self.factors.items()}
        for name in ("beta", "center_rewards_coefficient"):
            if factors.get(name, 0) > 0:
                in_force(name, factors[name], "the autograd graph")
        if factors.get("sharpness", 0) > 0:
            in_force("temperature", float(f"{1 / factors['sharpness']:.3g}"), "the autograd graph")
        if factors.get("smoothing", 0) > 0 and not smoothed_elsewhere:
            in_force("label_smoothing_factor", round(1 - factors["smoothing"], 4), "the autograd graph")
