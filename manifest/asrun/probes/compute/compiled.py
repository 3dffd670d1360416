"""What each compiled region holds, from the graph that Dynamo hands to the compiler.

Afterwards a region is one node of the autograd graph, of a class that was made while it was compiled.
"""

import sys
from collections import Counter
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun_schema.probe_evidence.base import COMPILED_REGIONS
from asrun_schema.probe_evidence.compute import Region

_PRODUCTS = ("linear", "matmul", "mm", "addmm", "conv1d", "conv2d", "conv3d")
_regions: WeakKeyDictionary[type, Region] = WeakKeyDictionary()


def region_of(node: Any) -> Region | None:
    return _regions.get(node._forward_cls)


def _install(module: ModuleType) -> None:
    wrap(module.OutputGraph, "call_user_compiler", _compiling, COMPILED_REGIONS)


def _compiling(_output: Any, gm: Any, *_: Any, **__: Any) -> Watch:
    function = sys.modules["torch.autograd"].Function
    kernels, matmuls, earlier = Counter[str](), Counter[str](), set(function.__subclasses__())
    _count(gm, kernels, matmuls)
    yield
    for kind in set(function.__subclasses__()) - earlier:
        if kind.__name__ == "CompiledFunction":
            _regions[kind] = Region(dict(kernels), dict(matmuls))


def _count(gm: Any, kernels: Counter[str], matmuls: Counter[str]) -> None:
    """As in an autograd graph, only what a gradient passes through counts."""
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


HOOKS = [Hook("torch._dynamo.output_graph", _install, [COMPILED_REGIONS])]
