"""Records the model's dropout probabilities, whether dropout was switched on, and whether it acted."""

import re
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from asrun.instrument.evidence import emit
from asrun.instrument.probe import FIRST_STEPS, Moment, Probe
from asrun.instrument.session import SESSION
from asrun.probes.compute.dropout_calls import DropoutCalls
from asrun.probes.compute.dropout_nodes import DropoutNodes
from asrun.probes.compute.kept_rates import KeptRates
from asrun_schema.probe_evidence.compute import Dropout, DropoutApplied

_LAYER = torch.nn.modules.dropout._DropoutNd
_RATE_ATTRIBUTES = ("attention_dropout", "dropout", "dropout_prob", "dropout_p", "dropout_rate", "drop_rate")


class _DropoutRate(NamedTuple):
    """Holds one module's dropout probability, and the key of `Dropout.rates` under which it goes."""

    kind: str
    rate: float


class _Dropouts:
    """Finds the dropout in the parts of a model that train. A frozen part may rightly stay in eval mode."""

    def __init__(self, model: Any) -> None:
        found: dict[str, dict[Any, float]] = {"lora": {}, "model": {}, "path": {}, "stated": {}}
        trained = [module for module in model.modules() if any(p.requires_grad for p in module.parameters())]
        for parent in trained:
            for child in _of_adapters(parent):
                found["lora"][child] = getattr(child, "p", 0.0)
            for module in (parent, *_held_by(parent)):
                if module not in found["lora"] and (known := _dropout_of(module)):
                    found[known.kind][module] = known.rate
        self.rates = {part: sorted(set(rates.values())) for part, rates in found.items() if rates}
        used = [weakref.ref(m) for rates in found.values() for m, rate in rates.items() if rate]
        self.watched = used[:: max(1, len(used) // 4)]
        """The mode of these is read at every backward pass."""
        self.of_lora = set(map(id, found["lora"]))
        self.unseen = {(part == "lora", rate) for part, rates in self.rates.items() for rate in rates if rate}
        """The rates that have not been seen to act yet, each with whether it is LoRA's."""
        self.numbers = {rate for rates in found.values() for m, rate in rates.items() if not _is_torchs(m)}
        """The rates that other code than torch's layers may apply in its own way."""
        self.trained = [*map(weakref.ref, trained)]
        # Where layers have dropout, a config's numbers are those that the layers were to be built with.
        self.kept = KeptRates(trained, trusts_configs=not used)


def _held_by(parent: Any) -> Iterator[Any]:
    """Yield a module's children, and those that it keeps in a dict, as PEFT does for each adapter."""
    for child in parent.children():
        yield from child.values() if type(child) is torch.nn.ModuleDict else [child]


def _is_torchs(module: Any) -> bool:
    return isinstance(module, _LAYER) and type(module).forward.__module__ == _LAYER.__module__


def _of_adapters(layer: Any) -> list[Any]:
    """List the dropout modules of a LoRA layer.

    PEFT keeps one for each adapter. Other LoRA layers keep a single module, or a function.
    """
    dropout = getattr(layer, "lora_dropout", None) if hasattr(layer, "lora_A") else None
    if isinstance(dropout, torch.nn.ModuleDict):
        return list(dropout.values())
    return [dropout] if isinstance(dropout, (_LAYER, torch.nn.Identity)) else []


def _dropout_of(module: Any) -> _DropoutRate | None:
    """Return a module's dropout probability, if it has one.

    A number that a module keeps beside a dropout layer may never have reached that layer, so its kind is only
    `stated`.
    """
    if isinstance(module, _LAYER):
        return _DropoutRate("model", float(module.p))
    drops_paths = re.search("DropPath|StochasticDepth", type(module).__name__)
    is_a_layer = drops_paths or re.search("Dropout(Layer)?$", type(module).__name__)
    names = ("drop_prob", "p", *_RATE_ATTRIBUTES) if is_a_layer else _RATE_ATTRIBUTES
    rate = next((rate for name in names if isinstance(rate := vars(module).get(name), float)), None)
    if rate is None:
        return None
    has_layer = any(isinstance(child, _LAYER) for child in module.children())
    return _DropoutRate("path" if drops_paths else "stated" if has_layer else "model", float(rate))


class _WatchedStep:
    """Follows the dropout of one step: the calls of torch's own, and what the backward passes show."""

    def __init__(self, dropouts: _Dropouts, steps_before: int) -> None:
        self.steps_before, self._dropouts = steps_before, dropouts
        self._sought = {rate for _, rate in dropouts.unseen}
        self._nodes, self._passes = DropoutNodes(), 0
        self.calls = DropoutCalls()
        self._in_eval_mode, self._switched_on = False, set[float]()

    def before_backward(self, losses: list[Any]) -> None:
        if not self._passes:
            self._in_eval_mode = not all(getattr(each(), "training", True) for each in self._dropouts.trained)
            self._switched_on = self._dropouts.kept.in_training_mode()
        self._passes += 1
        self.calls.before_backward()
        # The generators of other devices are not watched.
        self.calls.drew_elsewhere |= any(loss.device.type not in ("cpu", "cuda") for loss in losses)
        called = {rate for rate, _ in self.calls.differentiable}
        self._nodes.add(losses, looks_for_masks=bool(self._sought - called))

    def result(self) -> DropoutApplied | None:
        """Say what became of each rate, if a backward pass ran, and stop seeking those that acted."""
        if not self._passes:
            return None
        calls, dropouts = self.calls, self._dropouts
        masked, only_scaled = self._nodes.masks(self._sought)
        called = {rate for rate, _ in calls.differentiable}
        lora = {rate for rate, layer in calls.reached_loss if layer in dropouts.of_lora}
        model = {rate for rate, layer in calls.reached_loss if layer not in dropouts.of_lora}
        model |= (masked | self._nodes.fused) - (lora - model)
        dropouts.unseen -= {(True, rate) for rate in lora} | {(False, rate) for rate in model}
        by_hand = (self._sought & dropouts.numbers) | self._switched_on
        return DropoutApplied(
            sorted(model),
            sorted(lora),
            discarded=sorted(called - model - lora),
            unsure=sorted(({rate for rate, _ in calls.untraced} | only_scaled) - model - lora),
            by_hand=sorted(by_hand) if calls.drew_elsewhere else [],
            drew=calls.drew_elsewhere or calls.loader_drew,
            in_eval_mode=self._in_eval_mode,
            hidden=self._nodes.hidden,
        )


class DropoutProbe(Probe):
    """Counts the backward passes in which dropout was switched on, and follows it through some steps.

    Those are the first steps, and later the step after each report, until every rate has been seen to act.
    """

    evidence = (Dropout, DropoutApplied)
    _dropouts: _Dropouts | None = None
    _step: _WatchedStep | None = None
    _reported = _active = 0

    def on_optimizer(self, optimizer: Any) -> None:
        """Find the model's dropout before the first update. The backward passes so far count as one."""
        if self._dropouts is None and (model := self.training.model()) is not None:
            self._dropouts, self._reported = _Dropouts(model), self.training.all_passes - 1
            self.on_backward([])

    def on_backward(self, losses: list[Any]) -> None:
        if self._step:
            self.on_nested_backward(losses)
        for module in self._dropouts.watched if self._dropouts else ():
            if getattr(module(), "training", True):
                self._active += 1
                break

    def on_nested_backward(self, losses: list[Any]) -> None:
        if self._step and (training := SESSION.active()):
            with training.untimed():
                self._step.before_backward(losses)

    def on_step(self) -> None:
        if self._step and self._step.steps_before < self.training.steps:
            self._stop_watching()
        if not self._step:
            self.training.stop_sending(self.on_step)
            if self._dropouts and not self._dropouts.watched:
                self.training.stop_sending(self.on_backward)

    def on_report(self, moment: Moment) -> None:
        training, dropouts = self.training, self._dropouts
        if dropouts is None:
            return
        if passes := training.all_passes - self._reported:
            names, dropouts.kept.names = dropouts.kept.names, []
            emit(Dropout(dropouts.rates, passes, self._active, names), "the modules at each backward pass")
            self._reported, self._active = training.all_passes, 0
        if moment is not Moment.CHECKPOINT:
            self._stop_watching()
        if moment is Moment.STEP and (dropouts.unseen or training.steps < FIRST_STEPS):
            self._step = _WatchedStep(dropouts, training.steps)
            training.send_again(self.on_step)
            training.send_again(self.on_backward)

    def _stop_watching(self) -> None:
        step, self._step = self._step, None
        if step:
            step.calls.close()
            if applied := step.result():
                emit(applied, "the dropout of the watched steps")
