"""Watches optimizers as they step: their groups, learning rates, gradients and schedulers."""

import math
import re
import weakref
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from asrun.capture.requests import value_of
from asrun.instrument.evidence import emit
from asrun.instrument.probe import EARLY_VERDICT, Moment, Probe, TrainingState
from asrun.instrument.session import SESSION
from asrun.instrument.tensors import EngineOptimizer, is_whole, parameters_of
from asrun.probes.data.loaders import Loaders
from asrun.probes.optimizer.schedulers import Optimizers, Schedulers
from asrun_schema.probe_evidence.base import STEPS
from asrun_schema.probe_evidence.optimizer import Gradient, LossScaler, Optimizer, ParameterGroup, Rates
from asrun_schema.probe_evidence.training import Ending
from asrun_verify.values.numbers import number
from asrun_verify.values.plain_data import plain_data

MOST_GROUPS = 64
_REPORT_RATES_EVERY = 1000
_SMALLEST_QUANTISED = 4096
_OPTIONS = (bool, int, float, tuple)
_Span = tuple[list[float], float, float]


@dataclass(slots=True, eq=False)
class _Group:
    """Holds a parameter group's latest, lowest and highest learning rate."""

    index: int
    now: float | None = None
    low: float = math.inf
    high: float = -math.inf


class _LearningRates:
    """Follows the learning rates of one optimizer's groups."""

    def __init__(self, optimizer: Any, configured: float | None) -> None:
        self.optimizer, self._configured = weakref.ref(optimizer), configured
        self.count = 0
        """The number of the optimizer's groups when `live` was chosen."""
        self.live: list[_Group] = []
        """The groups whose rate is read in every step."""
        self.now: list[float | None] = []
        """The learning rates of at most three representative groups."""
        self._seen: dict[int, _Group] = {}
        self._tracked: list[_Group] = []
        self._bases: dict[int, list[float]] = {}
        self._defaults = _rate(optimizer.defaults.get("lr"))

    def note(self, group: _Group, rate: float) -> None:
        group.now = rate if math.isfinite(rate) else None
        if rate < group.low:
            group.low = rate
        if rate > group.high:
            group.high = rate
        if group in self._tracked:
            self.now = [each.now for each in self._tracked]

    def choose(self, groups: list[dict[str, Any]]) -> None:
        """Choose the groups to read, and the first time also the representative ones."""
        self.count = len(groups)
        names = ("max_lr", "initial_lr")
        self._bases = {i: [_rate(g[name]) for name in names if name in g] for i, g in enumerate(groups)}
        live = [i for i, group in enumerate(groups) if any(p.requires_grad for p in group["params"])]
        live = live[:MOST_GROUPS] + live[MOST_GROUPS:][-8:]
        self.live = [self._seen.setdefault(index, _Group(index)) for index in live]
        base = {i: (self._bases[i] or [_rate(groups[i].get("lr"))])[0] for i in live}
        # Under timm's layer-wise decay all groups have one base, and each runs at its `lr_scale` of it.
        ranked = sorted(
            base, key=lambda i: (number(groups[i].get("lr_scale")) or 1, _rate(groups[i].get("lr")), -i)
        )
        by_base = {base[index]: self._seen[index] for index in ranked if not math.isnan(base[index])}
        if by_base and not self._tracked:
            nearest = min(by_base, key=lambda rate: abs(rate - (self._configured or max(by_base))))
            self._tracked = [by_base[rate] for rate in dict.fromkeys([nearest, max(by_base), min(by_base)])]
            self.now = [group.now for group in self._tracked]

    def spans(self) -> list[_Span]:
        """List each group's base rates, with the lowest and the highest rate that it ran at."""
        known = [group for group in self._seen.values() if group.low <= group.high]
        return [(self._bases[group.index] or [self._defaults], group.low, group.high) for group in known]


def _rate(value: Any) -> float:
    """Read a learning rate. One on an accelerator gives NaN, because reading it would wait for the device."""
    if value is None or getattr(getattr(value, "device", None), "type", "cpu") != "cpu":
        return math.nan
    return float(value)


class LearningRateProbe(Probe):
    """Reads the learning rates before every update."""

    evidence = (Rates, STEPS)  # Each step's learning rates are columns of its record.

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._by_optimizer: dict[int, _LearningRates] = {}
        self._first: _LearningRates | None = None
        self._of_dropped: dict[str, _Span] = {}
        """The learning rates of dropped optimizers whose ids went to later ones."""

    def on_optimizer(self, optimizer: Any) -> None:
        if dropped := self._by_optimizer.get(id(optimizer)):
            kept = self._of_dropped
            kept |= {repr(span): span for span in dropped.spans()}
            # A loop may build an optimizer in every step. The lowest rates go first, so that the peak stays.
            while len(kept) > MOST_GROUPS * 4:
                del kept[min(kept, key=lambda key: kept[key][2])]
        configured = number(value_of("learning_rate", self.training.requests))
        self._latest = self._by_optimizer[id(optimizer)] = _LearningRates(optimizer, configured)
        self._first = self._first or self._latest

    def on_update(self, optimizer: Any) -> None:
        if (own := self._latest).optimizer() is not optimizer:
            own = self._latest = self._by_optimizer[id(optimizer)]
        groups = optimizer.param_groups
        if len(groups) != own.count:
            own.choose(groups)
        for group in own.live:
            if type(rate := groups[group.index].get("lr")) is not float or rate != group.now:
                own.note(group, rate if type(rate) is float else _rate(rate))
        # A second optimizer, as in a GAN, may update after the step has ended, and so before the next one.
        if own is self._first or not self.training.learning_rates:
            self.training.learning_rates = own.now

    def on_report(self, moment: Moment) -> None:
        steps = self.training.steps
        if moment is not Moment.STEP or steps <= EARLY_VERDICT or steps % _REPORT_RATES_EVERY == 0:
            distinct = {repr(span): span for each in self._by_optimizer.values() for span in each.spans()}
            if distinct := self._of_dropped | distinct:
                complete = steps == EARLY_VERDICT and self._trains_everything()
                emit(Rates(list(distinct.values()), complete), "optimizer.step")

    def _trains_everything(self) -> bool:
        optimizers, model = list(SESSION.watcher(Optimizers).built), self.training.model()
        stepped = [each.optimizer() for each in self._by_optimizer.values()]
        held = {id(p) for optimizer in optimizers for p in parameters_of(optimizer) if p.requires_grad}
        all_stepped = {*map(id, optimizers)} <= {*map(id, stepped)}
        return all_stepped and (model is None or held.issuperset(map(id, model.parameters())))


def _has_state(optimizer: Any) -> bool:
    return any(bool(state) for state in optimizer.state.values())


class OptimizerProbe(Probe):
    """Describes each optimizer after its first update, while the gradients are still there."""

    evidence = (Optimizer,)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._had_state: dict[int, bool] = {}

    def on_optimizer(self, optimizer: Any) -> None:
        self._had_state[id(optimizer)] = _has_state(optimizer)

    def after_sampled_update(self, optimizer: Any) -> None:
        if (had_state := self._had_state.pop(id(optimizer), None)) is None:
            return
        groups, by_engine = [], isinstance(optimizer, EngineOptimizer)
        inner = optimizer.optimizer if by_engine else optimizer
        # DeepSpeed's and apex's Adam keep the kind of their decay outside the groups.
        mode = vars(inner).get("adam_w_mode", vars(inner).get("adamw_mode"))
        decay = {} if mode is None else {"decoupled_weight_decay": bool(mode)}
        for group in optimizer.param_groups[: MOST_GROUPS * 4]:
            active = [p for p in group["params"] if by_engine or p.grad is not None]
            options = {k: plain_data(v) for k, v in group.items() if k == "betas" or isinstance(v, _OPTIONS)}
            if active:
                matrices = sum(len(getattr(p, "ds_shape", p.shape)) > 1 for p in active)
                groups.append(ParameterGroup(options | decay, matrices, len(active) - matrices))
        classes = [kind.__name__ for kind in type(inner).__mro__[:-2]]
        emit(
            Optimizer(classes, groups, had_state, _has_state(optimizer), *_state_form(inner)),
            "optimizer.step",
        )


def _state_form(optimizer: Any) -> tuple[int | None, bool | None]:
    """Return the width in bits of an optimizer's state, and whether that state is paged.

    bitsandbytes neither quantises nor pages the state of small parameters, so they tell nothing.
    """
    states = [t for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t)]
    large = [t for t in states if t.numel() >= _SMALLEST_QUANTISED]
    named = (re.search(r"(\d+)bit|Fp(8)", type(t).__name__) for t in large)
    widths = [int(n[1] or n[2]) if n else 8 * t.element_size() for n, t in zip(named, large, strict=True)]
    paged = any(getattr(t, "is_paged", False) for t in states)
    return min(widths, default=None), paged or (None if getattr(optimizer, "is_paged", False) else False)


class GradientProbe(Probe):
    """Records the size of the gradients that a sampled update applies."""

    evidence = (Gradient,)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._unused_numbers = count()
        self._read_in_closure: set[int] = set()

    def after_closure(self, optimizer: Any) -> None:
        """Read the gradients now. An adapter calls this before an update that may change them in place."""
        if self.training.samples_gradients:
            self._read(optimizer)
            self._read_in_closure.add(id(optimizer))

    def on_gradients(self, optimizer: Any) -> None:
        if id(optimizer) not in self._read_in_closure:
            self._read(optimizer)
        self._read_in_closure.discard(id(optimizer))

    def _read(self, optimizer: Any) -> None:
        if (which := self._numbers.get(optimizer)) is None:
            which = self._numbers[optimizer] = next(self._unused_numbers)
        parameters = [p for p in parameters_of(optimizer) if p.grad is not None and not p.grad.is_sparse]
        # Where they are sharded, each rank reports its part.
        is_local = not isinstance(optimizer, EngineOptimizer) and all(
            is_whole(p) for p in parameters_of(optimizer) if p.requires_grad
        )
        if is_local and parameters and getattr(optimizer, "grad_scale", None) is None:
            gradients = [p.grad.detach() for p in parameters if p.grad.numel()]
            found = [*torch._foreach_norm(gradients, 2), *torch._foreach_norm(gradients, math.inf)]
            if len({gradient.device for gradient in gradients}) > 1:
                found = [each.to(found[0].device) for each in found]
            values = torch.stack(found).tolist()
            norms, peaks = values[: len(gradients)], values[len(gradients) :]
            low_precision = any(gradient.element_size() < 4 for gradient in gradients)
            seen = Gradient(math.hypot(*norms), _largest(peaks), low_precision, _largest(norms), which)
            emit(seen, "optimizer.step")


def _largest(values: list[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else max(values)


class LossScalerProbe(Probe):
    """Records how many steps a loss scaler skipped."""

    evidence = (LossScaler,)

    def on_report(self, moment: Moment) -> None:
        if self.training.skipped is not None:
            emit(LossScaler(int(self.training.skipped)), "the loss scaler")


class EndingProbe(Probe):
    """Records whether, by the end, each scheduler had been stepped and anything had been evaluated."""

    evidence = (Ending,)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._by_optimizer: dict[int, Schedulers] = {}
        self._of_dropped: list[Schedulers] = []
        """The schedulers of dropped optimizers whose ids went to later ones."""

    def on_optimizer(self, optimizer: Any) -> None:
        if (dropped := self._by_optimizer.get(id(optimizer))) and dropped.stepped is not None:
            self._of_dropped.append(dropped)
        self._by_optimizer[id(optimizer)] = SESSION.watcher(Optimizers).schedulers_of(optimizer)

    def after_sampled_update(self, optimizer: Any) -> None:
        self._by_optimizer[id(optimizer)].look()

    def on_end(self, ending: Ending | None) -> None:
        if ending:
            found = [*self._of_dropped, *self._by_optimizer.values()]
            for each in found:
                each.look()
            ending.schedulers_stepped = [each.stepped for each in found if each.stepped is not None]
            ending.evaluated = SESSION.watcher(Loaders).has_evaluated
