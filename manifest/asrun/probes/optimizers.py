"""Optimizers at the moment that they step: their groups, rates and gradients."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import torch

from asrun.probes import schedulers
from asrun.probes.asked import Ask, ask
from asrun.probes.patching import emit, trouble
from asrun.probes.weights import is_whole
from asrun_schema.probe_evidence import Gradient, Optimizer, ParameterGroup, Rates
from asrun_verify.values.plain_data import plain_data

MOST_GROUPS = 64
as_built: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
"""The constructor's options that some group kept."""


def note_built(optimizer: Any) -> None:
    plain = {
        key: value for key, value in optimizer.defaults.items() if isinstance(value, (float, int, tuple))
    }
    groups = optimizer.param_groups
    as_built[optimizer] = {
        key: value for key, value in plain.items() if any(g.get(key) is value for g in groups)
    }


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def steps_in_state(optimizer: Any) -> int:
    """The steps that a restored optimizer had taken."""
    return max((int(state["step"]) for state in optimizer.state.values() if "step" in state), default=0)


class Stepping:
    """One optimizer's steps."""

    def __init__(self, optimizer: Any, wanted_rate: float | None) -> None:
        self.has_state = any(bool(state) for state in optimizer.state.values())
        self.described = False
        self.idle = 0
        """The steps that later optimizers have taken since this one's last."""
        self.schedulers = schedulers.of(optimizer)
        self._wanted = wanted_rate
        self._live: list[int] = []
        self._tracked: list[int] = []
        self._bases: dict[int, list[float]] = {}
        self._spans: dict[int, tuple[float, float]] = {}
        self._defaults = _rate(optimizer.defaults.get("lr"))

    def rates(self, optimizer: Any) -> list[float]:
        """Call it before the step: the rates of at most three groups that stand for the rest."""
        groups, self.idle = optimizer.param_groups, 0
        if len(self._bases) != len(groups):
            self._choose(groups)
        rates = {index: _rate(groups[index].get("lr")) for index in self._live}
        for index, rate in rates.items():
            low, high = self._spans.get(index, (rate, rate))
            self._spans[index] = min(low, rate), max(high, rate)
        return [rates[index] for index in self._tracked]

    def _choose(self, groups: list[dict[str, Any]]) -> None:
        names = ("max_lr", "initial_lr")
        self._bases = {i: [_rate(g[name]) for name in names if name in g] for i, g in enumerate(groups)}
        live = [i for i, group in enumerate(groups) if any(p.requires_grad for p in group["params"])]
        self._live = live[:MOST_GROUPS] + live[MOST_GROUPS:][-8:]
        base = {i: (self._bases[i] or [_rate(groups[i].get("lr"))])[0] for i in self._live}
        by_base = {rate: index for index, rate in reversed(base.items()) if not math.isnan(rate)}
        if by_base and not self._tracked:
            nearest = min(by_base, key=lambda rate: abs(rate - (self._wanted or max(by_base))))
            self._tracked = [by_base[rate] for rate in dict.fromkeys([nearest, max(by_base), min(by_base)])]

    def spans(self) -> list[tuple[list[float], float, float]]:
        known = {i: span for i, span in self._spans.items() if not math.isnan(span[0])}
        return [(self._bases[i] or [self._defaults], *span) for i, span in known.items()]

    def describe(self, optimizer: Any) -> None:
        """Call it after the first step, while the gradients are still there."""
        groups, self.described = [], True
        for group in optimizer.param_groups[: MOST_GROUPS * 4]:
            active = [p for p in group["params"] if p.grad is not None]
            options = {k: plain_data(v) for k, v in group.items() if isinstance(v, (bool, int, float, tuple))}
            if active:
                groups.append(
                    ParameterGroup(options, sum(p.ndim > 1 for p in active), sum(p.ndim <= 1 for p in active))
                )
        classes = [kind.__name__ for kind in type(optimizer).__mro__[:-2]]
        keeps_state = any(bool(state) for state in optimizer.state.values())
        emit(Optimizer(classes, groups, self.has_state, keeps_state), "optimizer.step")


def _rate(value: Any) -> float:
    """A rate that lives on an accelerator is not read, because that would wait for the device."""
    if value is None or getattr(getattr(value, "device", None), "type", "cpu") != "cpu":
        return math.nan
    return float(value)


def report_rates(steppings: list[Stepping]) -> None:
    distinct = {repr(span): span for stepping in steppings for span in stepping.spans()}
    if distinct:
        emit(Rates(list(distinct.values())), "optimizer.step")


def report_gradient(optimizer: Any) -> None:
    """Waits for the device, so it is for sampled steps only."""
    parameters = [p for p in parameters_of(optimizer) if p.grad is not None and not p.grad.is_sparse]
    if not all(map(is_whole, parameters)):
        trouble("gradient", "the parameters are sharded or quantised, so no process holds the whole gradient")
    elif parameters and getattr(optimizer, "grad_scale", None) is None:
        with torch.no_grad():
            gradients = [p.grad for p in parameters if p.grad.numel()]
            norms, peaks = (torch._foreach_norm(gradients, order) for order in (2, math.inf))
            norm, largest = (
                torch.stack([n.to(norms[0].device, torch.float32) for n in found]) for found in (norms, peaks)
            )
            low_precision = any(gradient.element_size() < 4 for gradient in gradients)
            emit(Gradient(float(norm.norm()), float(largest.max()), low_precision), "optimizer.step")


def constructor_asks(optimizer: Any) -> list[Ask]:
    """A plain loop asks through its optimizer's constructor. A default that no group kept asks nothing."""
    names = {
        "lr": "learning_rate",
        "weight_decay": "weight_decay",
        "betas": "adam_betas",
        "momentum": "momentum",
    }
    built, where = as_built.get(optimizer, {}), f"{type(optimizer).__name__}(...)"
    return [ask(key, built[key], where, "default", setting) for key, setting in names.items() if key in built]
