"""Tests that checkpointing recomputes what the forward pass computed.

It applies where modules or checkpointed functions run again in the backward pass. It changes nothing, and
compares each output of the second step with the one that the same inputs gave in its forward pass.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from asrun.rehearse.results import DoesNotApply, differs
from asrun.rehearse.trial.module_calls import ModuleCall
from asrun.rehearse.trial.run import Run, Watch
from asrun.rehearse.trial.tensors import distance, rounding_of, sketch, tensors_in
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed

ID = "same_recomputed"
_SAME_INPUT = 1e-6
_DROPPED = 10
"""To break the property on purpose, one element in this many is dropped."""


class _Sketches(NamedTuple):
    """The tensors of a call's arguments or result, and its plain options."""

    layout: tuple[object, ...]
    sums: Any

    @classmethod
    def of(cls, value: Any, options: tuple[object, ...] = ()) -> "_Sketches":
        tensors = list(tensors_in(value))
        sums = torch.stack([sketch(each).cpu() for each in tensors]) if tensors else torch.zeros(0, 1)
        return cls((*(each.shape for each in tensors), *options), sums)

    def distance_to(self, other: "_Sketches") -> float:
        if self.layout != other.layout:
            return 1.0
        return max(map(distance, self.sums, other.sums), default=0.0)


class _Compared(NamedTuple):
    what: Any
    measure: Measure


class Recomputations(Watch):
    """Keeps a sketch of what each module gave in the forward pass, and compares it in the backward pass."""

    def __init__(self) -> None:
        self.is_used = self._is_comparing = self._has_gradients = False
        self.compared: list[_Compared] = []
        self.cut_off: Any = None
        """A trained layer inside a checkpoint whose result has no gradient."""
        self._first: dict[Any, list[tuple[_Sketches, _Sketches]]] = {}
        self._trained_layer: Any = None
        self._rounding = 0.0
        """The rounding error of the coarsest type that the forward pass computed in."""

    def install(self, folder: str) -> None:
        checkpoint = torch.utils.checkpoint.checkpoint

        @functools.wraps(checkpoint)
        def checkpointing(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled() or self.failure:
                return checkpoint(function, *args, **kwargs)
            self.is_used, self._trained_layer = True, None
            # A recomputation would otherwise stop at the last tensor that the backward pass needs.
            with torch.utils.checkpoint.set_checkpoint_early_stop(False):
                result = checkpoint(
                    self._watched(function) if self._is_comparing else function, *args, **kwargs
                )
            outputs = [each for each in tensors_in(result) if each.is_floating_point()]
            if self._is_comparing and outputs and not any(each.requires_grad for each in outputs):
                self.cut_off = self.cut_off or self._trained_layer
            return result

        torch.utils.checkpoint.checkpoint = checkpointing

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        first: list[_Sketches] = []

        def watched(*args: Any, **kwargs: Any) -> Any:
            output = function(*args, **kwargs)
            if first:
                self._compare(function, first, output)
            else:
                first.append(_Sketches.of(output))
            return output

        return watched

    def entering(self, call: ModuleCall) -> None:
        self.is_used |= call.in_backward
        if call.is_outermost:
            self._has_gradients = torch.is_grad_enabled()
        if self._is_comparing and (call.in_backward or self._has_gradients):
            given = (*call.args, *call.kwargs.values())
            options = tuple(each for each in given if type(each) in (bool, int, float, str))
            call.notes[self] = _Sketches.of(given, options)

    def leaving(self, call: ModuleCall) -> None:
        if (inputs := call.notes.get(self)) is None:
            return
        if not call.in_backward:
            self._rounding = max(self._rounding, rounding_of(*tensors_in(call.output)))
            self._first.setdefault(call.module, []).append((inputs, _Sketches.of(call.output)))
            if call.is_layer and any(parameter.requires_grad for parameter in call.module.parameters()):
                self._trained_layer = self._trained_layer or call.module
        # A module may be run on other inputs by design, as when an ODE is solved backwards.
        elif earlier := [
            output
            for given, output in self._first.get(call.module, ())
            if given.distance_to(inputs) <= _SAME_INPUT
        ]:
            self._compare(call.module, earlier, call.output)

    def _compare(self, what: Any, earlier: list[_Sketches], output: Any) -> None:
        tensors, again = (
            [each for each in tensors_in(output) if each.is_floating_point()],
            _Sketches.of(output),
        )
        alike = [each for each in earlier if each.layout == again.layout]
        if tensors and alike:
            dropped = tensors[0].detach().flatten().clone()
            dropped[::_DROPPED] = 0
            control = distance(sketch(tensors[0]), sketch(dropped))
            noise = max(self._rounding, rounding_of(*tensors))
            difference = min(again.distance_to(each) for each in alike)
            self.compared.append(_Compared(what, Measure("", "", difference, noise, control)))

    def after_step(self, run: Run) -> None:
        self._is_comparing = self.is_used and run.training.steps == 1

    def after_backward(self, run: Run) -> None:
        if self.compared or self.cut_off:
            self._is_comparing, self._first = False, {}


def run(run: Run) -> Rehearsed:
    watch, model = run.watch(Recomputations), run.training.model()
    held = (
        f"{len(watch.compared):,} outputs that the backward pass computed again were those of "
        "the forward pass"
    )
    if watch.cut_off:
        broken = "a checkpoint's result has no gradient, so the trained layers inside it get none"
        return Rehearsed(ID, [Measure(held, broken, 1, 0, 1)], module=run.name_of(watch.cut_off, model))
    if not watch.compared:
        raise DoesNotApply("nothing was computed again in the backward pass of the second step")
    differing = [each for each in watch.compared if differs(ID, each.measure)]
    what, measure = differing[0] if differing else max(watch.compared, key=lambda each: each.measure.control)
    measure.held = held
    measure.broken = "computing it again in the backward pass, from the same input, changed an output"
    if not differing:
        return Rehearsed(ID, [measure])
    if isinstance(module := getattr(getattr(what, "func", what), "__self__", what), torch.nn.Module):
        return Rehearsed(ID, [measure], module=run.name_of(module, module if model is None else model))
    return Rehearsed(
        ID, [measure], module=f"the checkpointed function {getattr(what, '__name__', '')}".strip()
    )
