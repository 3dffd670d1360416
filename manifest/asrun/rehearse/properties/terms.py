"""Tests that every term of the loss trains something.

It applies where the loss is a sum. It changes nothing, and follows the second step's values: a term that was
computed from the trained weights must have a way back to one of them.
"""

import math
import os
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from asrun.instrument.session import SESSION
from asrun.probes.compute.nodes import RESCALING, inputs_of, name_of, roots_of
from asrun.probes.compute.passes import TrainedParameters
from asrun.recorder.exits import stack
from asrun.recorder.user_code import is_users_file
from asrun.rehearse.results import DoesNotApply
from asrun.rehearse.trial.run import Run, Watch
from asrun.rehearse.trial.tensors import is_plain, tensors_in
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed

ID = "terms_train"
_MARK = "asrun terms"
_SUMS = ("AddBackward", "SubBackward", "RsubBackward", "StackBackward")
_PASSED_THROUGH = (*_SUMS, *RESCALING, "NegBackward", "SqueezeBackward")


class _Term(NamedTuple):
    value: float
    node: Any
    """The node that made the term, if it has a graph."""
    is_from_weights: bool


class _Sum(NamedTuple):
    terms: list[_Term]
    line: str | None


class _Following(TorchFunctionMode):  # type: ignore[misc]
    """Remembers which values without a gradient come from the trained weights, and notes the terms of
    sums."""

    def __init__(self) -> None:
        super().__init__()
        self.is_on = True
        self._detached: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numbers: set[float] = set()

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_on or not any(map(self._is_from_weights, operands := _operands(args))):
            return function(*args, **(kwargs or {}))
        is_scalar = all(not isinstance(each, torch.Tensor) or each.numel() == 1 for each in operands)
        before = (
            [(each, getattr(each, "grad_fn", None), _value(each)) for each in operands] if is_scalar else []
        )
        result = function(*args, **(kwargs or {}))
        if type(result) is float and is_scalar and _has_many_digits(result):
            self._numbers.add(result)
        for tensor in tensors_in(result, 1):
            if not tensor.requires_grad and not getattr(function, "__name__", "").endswith("_like"):
                self._detached[id(tensor)] = tensor
            elif before and tensor.grad_fn and name_of(tensor.grad_fn).startswith(_SUMS):
                terms = [_Term(value, node, self._is_from_weights(each)) for each, node, value in before]
                tensor.grad_fn.metadata[_MARK] = _Sum(terms, _users_line())
        return result

    def _is_from_weights(self, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            is_trained = value.requires_grad and (
                value.grad_fn is not None or isinstance(value, torch.nn.Parameter)
            )
            return is_trained or self._detached.get(id(value)) is value
        # A number that left torch may have been multiplied by a coefficient, which has only a few digits.
        factors = (value / number for number in self._numbers)
        return _has_many_digits(value) and not all(map(_has_many_digits, factors))


def _has_many_digits(number: float) -> bool:
    return math.isfinite(number) and not math.isclose(number, float(f"{number:.4g}"), rel_tol=1e-12)


def _operands(args: Any) -> list[Any]:
    flat = [item for each in args for item in (each if type(each) in (list, tuple) else [each])]
    return [each for each in flat if is_plain(each) or type(each) is float]


def _value(operand: Any) -> float:
    is_readable = type(operand) is float or not operand.is_complex()
    return float(operand.detach() if isinstance(operand, torch.Tensor) else operand) if is_readable else 0.0


def _users_line() -> str | None:
    frames = (frame for frame in stack() if is_users_file(frame.f_code.co_filename))
    return next((f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" for frame in frames), None)


class _Root(NamedTuple):
    """Stands for a tensor that this node made."""

    grad_fn: Any


class Terms(Watch):
    """Follows the values of the second step, and looks at the sums that its losses are made of."""

    def __init__(self) -> None:
        self._following: _Following | None = None
        self.live = 0
        self.dead: list[tuple[float, float, str | None]] = []
        """Each term that trains nothing: its value, that of its sum, and where that was taken."""

    def after_step(self, run: Run) -> None:
        if run.training.steps == 1:
            self._following = _Following().__enter__()
        elif self._following:
            # Whatever the script has entered since would be left in its place.
            self._following.is_on = False
            if torch.overrides._get_current_function_mode() is self._following:
                self._following.__exit__(None, None, None)
            self._following = None

    def before_backward(self, run: Run, losses: list[Any]) -> None:
        trained = SESSION.watcher(TrainedParameters)
        for found in _sums_in(roots_of(losses)) if self._following else ():
            is_live = [
                bool(t.node) and trained.are_reached([_Root(t.node)], run.training) for t in found.terms
            ]
            live = {abs(term.value) for term, lives in zip(found.terms, is_live, strict=True) if lives}
            self.live += sum(is_live)
            total = sum(abs(term.value) for term in found.terms)
            for term, lives in zip(found.terms, is_live, strict=True):
                # `x - x.detach()` has a gradient and no value, by design.
                if term.is_from_weights and not lives and term.value and abs(term.value) not in live:
                    self.dead.append((abs(term.value), total, found.line))


def _sums_in(roots: list[Any]) -> Iterator[_Sum]:
    """Yield the sums from which the loss is reached by nothing but adding and scaling."""
    nodes, seen = list(roots), set(roots)
    for node in nodes:
        if name_of(node).startswith(_PASSED_THROUGH):
            yield from [node.metadata[_MARK]] if _MARK in node.metadata else []
            nodes += [inner for inner in inputs_of(node) if inner not in seen]
            seen.update(inputs_of(node))


def run(run: Run) -> Rehearsed:
    watch = run.watch(Terms)
    if not watch.dead and watch.live < 2:
        raise DoesNotApply("the loss of the second step is no sum of several terms")
    broken = ""
    if watch.dead:
        value, _, line = watch.dead[0]
        place = f", which is added at {line}," if line else ""
        broken = (
            f"a term of {value:.3g}{place} is computed from the trained weights, and passes "
            "no gradient to any"
        )
    held = "every term of the loss passes a gradient to the trained weights"
    # Each live term would count as dead if it were detached.
    return Rehearsed(ID, [Measure(held, broken, len(watch.dead), 0, watch.live)])
