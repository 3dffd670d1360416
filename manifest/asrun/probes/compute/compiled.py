"""Records what each compiled region holds, from the graph that Dynamo hands to the compiler.

Afterwards a region is a single node of the autograd graph, of a class that was made while it was compiled.
"""

import sys
from collections import Counter
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import Watcher
from asrun_schema.probe_evidence.base import COMPILED_REGIONS
from asrun_schema.probe_evidence.compute import Region

_PRODUCTS = ("linear", "matmul", "mm", "addmm", "conv1d", "conv2d", "conv3d")


class CompiledRegions(Watcher):
    """Counts the kernels of each region as it is compiled, and finds them again by its autograd node."""

    def __init__(self) -> None:
        self._by_class: WeakKeyDictionary[type, Region] = WeakKeyDictionary()

    def hooks(self) -> list[Hook]:
        return [Hook("torch._dynamo.output_graph", self._install, [COMPILED_REGIONS])]

    def region_of(self, node: Any) -> Region | None:
        return self._by_class.get(node._forward_cls)

    def _install(self, module: ModuleType) -> None:
        wrap(module.OutputGraph, "call_user_compiler", self._compiling, COMPILED_REGIONS)

    def _compiling(self, _output: Any, gm: Any, *_: Any, **__: Any) -> Watch:
        function = sys.modules["torch.autograd"].Function
        region, earlier = _count(gm), set(function.__subclasses__())
        yield
        for kind in set(function.__subclasses__()) - earlier:
            if kind.__name__ == "CompiledFunction":
                self._by_class[kind] = region


def _count(gm: Any) -> Region:
    """Count the kernels and matrix products of an FX graph.

    As in an autograd graph, only what a gradient passes through counts.
    """
    kernels, matmuls = Counter[str](), Counter[str]()
    for node in (node for module in gm.modules() if hasattr(module, "graph") for node in module.graph.nodes):
        value = node.meta.get("example_value")
        value = value[0] if isinstance(value, (tuple, list)) and value else value
        name = str(getattr(node.target, "__name__", node.target))
        if not node.op.startswith("call"):
            continue
        if name == "tag_activation_checkpoint":
            kernels["recomputed"] += 1
        elif name == "flex_attention":
            kernels["flex_compiled"] += 1
        elif not getattr(value, "requires_grad", False):
            continue
        elif name in _PRODUCTS:
            matmuls[str(value.dtype).removeprefix("torch.")] += 1
        elif name == "scaled_dot_product_attention":
            kernels["sdpa"] += 1
        elif name == "softmax":
            kernels["eager" if value.ndim >= 4 else "softmax"] += 1
        elif "flash" in name.lower():
            kernels["flash"] += 1
    return Region(dict(kernels), dict(matmuls))
