"""Tests that the loss gives a gradient to the trained layers that ran.

It applies where the optimizer's gradients can be read. It changes nothing, and looks at them before each
update.
"""

from typing import Any

import torch

from asrun.instrument.tensors import parameters_of
from asrun.rehearse.results import DoesNotApply
from asrun.rehearse.trial.module_calls import ModuleCall
from asrun.rehearse.trial.replays import is_sharded
from asrun.rehearse.trial.run import Run, Watch
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed
from asrun_verify.values.wording import counted, listed

ID = "gradients_arrive"


class Gradients(Watch):
    """Notes the trained layers that ran, and the parameters that had a gradient."""

    def __init__(self) -> None:
        self.ran: dict[Any, None] = {}
        self.optimized: set[int] = set()
        self.reached: set[int] = set()
        self.has_signal = False

    def leaving(self, call: ModuleCall) -> None:
        if call.module not in self.ran and torch.is_grad_enabled() and call.is_layer:
            self.ran[call.module] = None

    def before_update(self, run: Run, optimizer: Any) -> None:
        parameters = [p for p in parameters_of(optimizer) if p.requires_grad]
        self.optimized.update(map(id, parameters))
        self.reached.update(id(p) for p in parameters if p.grad is not None)
        if not self.has_signal and not (run.training.model() is None or is_sharded(run.training.model())):
            self.has_signal = any(bool(p.grad.abs().sum() != 0) for p in parameters if p.grad is not None)


def run(run: Run) -> Rehearsed:
    watch, model = run.watch(Gradients), run.training.model()
    trained = {layer: {id(p) for p in layer.parameters()} & watch.optimized for layer in watch.ran}
    trained = {layer: own for layer, own in trained.items() if own}
    if model is None or is_sharded(model) or not trained or not watch.reached:
        raise DoesNotApply("the optimizer does not hold the gradients of whole layers")
    steps, held = (
        counted(run.training.steps, "step"),
        f"all {len(trained):,} trained layers that ran got a gradient",
    )
    # Each layer would count if its output were detached.
    if not watch.has_signal:
        broken = f"every gradient was zero in the first {steps}"
        return Rehearsed(ID, [Measure(held, broken, len(trained), 0, len(trained))])
    idle = [layer for layer, own in trained.items() if own.isdisjoint(watch.reached)]
    names = listed(str(run.name_of(layer, model)) for layer in idle)
    broken = f"{names} ran in the first {steps}, and got no gradient in spite of being in the optimizer"
    return Rehearsed(ID, [Measure(held, broken, len(idle), 0, len(trained))])
