"""Tells a training's own backward passes from the others that a process makes beside them.

A library may try a kernel on scratch tensors, a fused loss may differentiate its chunks while it runs, and a
loss that caches gradients first differentiates itself alone. None of those is the pass of a micro-batch.
"""

import sys
import weakref
from typing import TYPE_CHECKING, Any

from asrun.instrument.modules import model_among_modules
from asrun.instrument.session import Watcher
from asrun.probes.compute.nodes import is_function, name_of, nodes_under, roots_of
from asrun.recorder.exits import stack

if TYPE_CHECKING:
    from asrun.instrument.probe import TrainingState


class TrainedParameters(Watcher):
    """Knows the parameters that the process may be training: the model's, and those of its optimizers."""

    def __init__(self) -> None:
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._ids: set[int] = set()
        self._has_stand_ins: bool | None = None

    def note_optimizer(self, optimizer: Any) -> None:
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
            self._ids, self._has_stand_ins = set(), None

    def count(self, training: "TrainingState") -> int:
        """Count those that are to get a gradient."""
        model = training.model()
        return sum(p.requires_grad for p in (self._held() if model is None else model.parameters()))

    def are_reached(self, losses: list[Any], training: "TrainingState") -> bool:
        """Tell whether the gradient of these losses gets to one of them, or to a layer that is run again."""
        leaves = [loss for loss in losses if loss.grad_fn is None]
        for node in nodes_under(roots_of(losses)):
            if name_of(node) == "AccumulateGrad":
                if id(node.variable) in self._ids:
                    return True
                leaves.append(node.variable)
            elif is_function(node) and _holds_a_layer(node):
                return True
        model = training.model()
        self._ids = {*map(id, self._held()), *map(id, () if model is None else model.parameters())}
        if not self._ids or not self._ids.isdisjoint(map(id, leaves)):
            return True
        parameter = sys.modules["torch"].nn.Parameter
        return any(isinstance(leaf, parameter) for leaf in leaves) and self._may_have_stand_ins(model)

    def are_cleared(self) -> bool:
        """Tell whether the optimizers' parameters have no gradients, or zeros. It may wait for the device."""
        gradients = [p.grad for p in self._held()]
        tensor = sys.modules["torch"].Tensor
        # Reading a sharded gradient would take a collective, so one that is there counts as kept.
        return bool(gradients) and all(
            each is None or (type(each) is tensor and not each.is_sparse and not each.any())
            for each in gradients
        )

    def _held(self) -> list[Any]:
        groups = (group for each in self._optimizers.values() for group in getattr(each, "param_groups", ()))
        return [p for group in groups for p in group["params"]]

    def _may_have_stand_ins(self, model: Any) -> bool:
        """Tell whether the forward pass may use other parameters than those that are known.

        FSDP gathers its shards into new ones, and an optimizer may hold only master copies of no model.
        """
        if self._has_stand_ins is None:
            model = model_among_modules(self._held())[0] if model is None else model
            self._has_stand_ins = model is None or is_under_fsdp(model)
        return self._has_stand_ins


def is_under_fsdp(model: Any) -> bool:
    return any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules())


def _holds_a_layer(node: Any) -> bool:
    """Tell whether an autograd function has kept something to call, as reentrant checkpointing does."""
    return any(map(callable, vars(node).values()))


def is_inside_a_function() -> bool:
    """Tell whether the forward pass of an autograd function is running."""
    applying = sys.modules["torch"].autograd.Function.apply.__code__
    return any(frame.f_code is applying for frame in stack())
