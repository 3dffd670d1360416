"""Finds the way through an autograd graph.

Saved tensors are never read, because that would set off a checkpoint's recomputation.
"""

from collections.abc import Iterator
from typing import Any

_HEAD_NODES = 40
PRODUCTS = (
    *("MmBackward", "AddmmBackward", "LinearBackward", "ConvolutionBackward"),
    *("LinearFunctionForZeroStage3", "MatMul4Bit", "MatMul8bit"),
)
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


def roots_of(losses: list[Any]) -> list[Any]:
    return [loss.grad_fn for loss in losses if loss.grad_fn is not None]


def inputs_of(node: Any) -> list[Any]:
    return [inner for inner, _ in node.next_functions if inner is not None]


def name_of(node: Any) -> str:
    return type(node).__name__


def shape_of(node: Any, output: int = 0) -> tuple[int, ...]:
    """Return the shape of the node's result in the forward pass."""
    return tuple(node._input_metadata[output].shape)


def dtype_of(node: Any) -> str:
    """Name the dtype of the node's result in the forward pass."""
    return str(node._input_metadata[0].dtype).removeprefix("torch.")


def is_function(node: Any) -> bool:
    """Tell whether the node is of an autograd function that is written in Python, as fused kernels are."""
    return hasattr(node, "_forward_cls")


def nodes_under(roots: list[Any]) -> Iterator[Any]:
    """Yield each node of the graph once, those nearest to the loss first."""
    nodes, seen = list(roots), set(roots)
    for node in nodes:
        yield node
        for inner, _ in node.next_functions:
            if inner is not None and inner not in seen:
                seen.add(inner)
                nodes.append(inner)


def follows(node: Any, *kinds: str) -> bool:
    """Tell whether the node's only input is of the first kind, that one's of the second, and so on."""
    for kind in kinds:
        inner = inputs_of(node)
        if len(inner) != 1 or not name_of(node := inner[0]).startswith(kind):
            return False
    return True


def head_of(roots: list[Any]) -> list[Any]:
    """List the nodes between the loss and the model's last layer."""
    nodes = list(roots)
    for node in nodes:
        if len(nodes) < _HEAD_NODES and not name_of(node).startswith(
            (*PRODUCTS, "LogSoftmax", "CompiledFunction")
        ):
            nodes += [inner for inner in inputs_of(node) if inner not in nodes]
    return nodes


def under_rescaling(node: Any) -> tuple[Any, bool]:
    """Return the node that a loss is a rescaling of, and whether its items are weighted one by one."""
    weighted = False
    while name_of(node).startswith(RESCALING) and len(inputs_of(node)) == 1:
        weighted |= name_of(node).startswith("MulBackward") and len(shape_of(node)) > 0
        node = inputs_of(node)[0]
    return node, weighted


def hands_on_a_gradient(roots: list[Any]) -> bool:
    """Tell whether a pass only carries into the model a gradient that an earlier pass took of the loss.

    It then starts from the model's output itself, or from that output's product with the gradient.
    """
    if not roots or any(shape_of(root) not in ((), (1,)) for root in roots):
        return True
    node, weighted = under_rescaling(roots[0])
    return name_of(node).startswith("Dot") or (weighted and not name_of(node).startswith(("Neg", "NllLoss")))
