"""Describes the first step of a trial, so that two ways to take it can be compared."""

from collections import Counter
from itertools import chain
from typing import Any

import torch

from asrun.ablate.messages import Drawn, FirstStep
from asrun.instrument.batches import Batch
from asrun.instrument.tensors import parameters_of
from asrun.probes.compute.nodes import name_of, nodes_under, roots_of
from asrun.rehearse.trial import generators, ranks
from asrun.rehearse.trial.loading import Round
from asrun.rehearse.trial.module_calls import ModuleCall, Observer
from asrun.rehearse.trial.replays import name_in
from asrun.rehearse.trial.tensors import is_plain, mapped, rounded_otherwise, sketch, tensors_in

_TF32_ROUNDING = 2.0**-11


class FirstStepWatch(Observer):
    """Collects what `FirstStep` holds."""

    def __init__(self) -> None:
        self.row = FirstStep()
        self._outputs: dict[Any, Any] = {}
        self._before_drawing = ""

    def leaving(self, call: ModuleCall) -> None:
        output = next(tensors_in(call.output), None)
        is_first = torch.is_grad_enabled() and not self.row.passes and call.module not in self._outputs
        if is_first and output is not None and output.is_floating_point():
            self._outputs[call.module] = sketch(output)
        if call.is_outermost and not self.row.has_backends:
            self.row.has_backends = any(
                _backend_of(each) not in (None, "eager") for each in call.module.modules()
            )

    def note_fetch(self) -> None:
        """Leave the draws that made a batch out of those of its forward pass."""
        self._before_drawing = generators.digest_of(*generators.shared())

    def note_batch(self, batch: Batch) -> None:
        self.row.examples += batch.digests()

    def note_backward(self, losses: list[Any]) -> None:
        if not self.row.passes:
            self.row.operations = dict(Counter(map(name_of, nodes_under(roots_of(losses)))))
        self.row.passes += 1
        if (state := generators.digest_of(*generators.shared())) != self._before_drawing:
            self.row.draws.append(state)
        self._before_drawing = state

    def note_parameters(self, optimizer: Any, into: dict[str, list[float]], of_gradients: bool) -> None:
        """Sketch an optimizer's parameters or their gradients, under their numbers."""
        for parameter in parameters_of(optimizer):
            tensor = parameter.grad if of_gradients else parameter
            tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            tensor = tensor.to_dense() if tensor is not None and tensor.is_sparse else tensor
            into[str(len(into))] = sketch(tensor).tolist() if is_plain(tensor) else []

    def completed(self, model: Any, first_round: Round | None) -> FirstStep:
        """Finish the row. All ranks must call it."""
        size = max(first_round.use.sizes, default=0) if first_round else 0
        by_rank = ranks.of_all(first_round.indices[: size * self.row.passes] if first_round else [])
        if first_round and all(by_rank):
            self.row.drawn = Drawn([*chain(*zip(*by_rank, strict=False))], first_round.use.examples)
        self.row.examples = sorted(each for examples in ranks.of_all(self.row.examples) for each in examples)
        self.row.ranks = ranks.count()
        paths = {module: path for path, module in model.named_modules()} if model is not None else {}
        for module, sums in self._outputs.items():
            name = (
                f"{paths[module]} ({type(module).__name__})" if paths.get(module) else name_in(module, module)
            )
            self.row.outputs.setdefault(str(name), sums.tolist())
        return self.row


def _backend_of(module: Any) -> str | None:
    """Name the attention of a model of transformers that can change it."""
    return module.config._attn_implementation if hasattr(type(module), "set_attn_implementation") else None


class EagerAttention(Observer):
    """Switches each model of transformers to eager attention, just before it first runs."""

    def entering(self, call: ModuleCall) -> None:
        for module in call.module.modules() if call.is_outermost else ():
            if _backend_of(module) not in (None, "eager"):
                module.set_attn_implementation("eager")


class OtherRounding(Observer):
    """Gives the output of every layer other rounding errors, as another kernel would."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}

    def leaving(self, call: ModuleCall) -> None:
        if call.is_layer:
            # A recomputation must get the same errors.
            seed = self._numbers.setdefault(call.module, len(self._numbers))
            call.output = mapped(call.output, lambda each: _rounded(each, seed), depth=2)


def _rounded(tensor: Any, seed: int) -> Any:
    if not tensor.is_floating_point():
        return tensor
    # On a GPU, float32 products and convolutions may keep only 10 bits.
    return rounded_otherwise(tensor, seed, _TF32_ROUNDING if tensor.is_cuda else 0.0)
